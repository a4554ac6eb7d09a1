"""Adapters for TRL 0.22.2 to 0.24, which Unsloth's notebooks and LLaMA-Factory pin. Only this package knows them."""

import sys

from packaging.version import InvalidVersion, Version

from metricsbus.adapters.generic import Generic
from metricsbus.adapters.legacy.dpo import LegacyDPO
from metricsbus.adapters.legacy.grpo import LegacyGRPO, LegacyUnslothGRPO
from metricsbus.adapters.legacy.sft import LegacySFT
from metricsbus.adapters.unsloth import UnslothSFT

_ADAPTERS = (LegacyUnslothGRPO, LegacyGRPO, LegacyDPO, UnslothSFT, LegacySFT)
_FIRST_SUPPORTED, _FIRST_UNSUPPORTED, _FIRST_CURRENT = Version("0.22.2"), Version("0.25"), Version("1.9")
#: TRL rewrote its DPO in this release. Those before it are closer to 0.24 than to 1.9.
_REWRITE = Version("0.29")


def adapters() -> tuple[type[Generic], ...]:
    """Those to try before the current ones, for the release that is imported."""
    release = _imported_release()
    return _ADAPTERS if release is not None and release < _REWRITE else ()


def unsupported_release(trainer_name: str, has_adapter: bool) -> str | None:
    """The warning for one of TRL's trainers, if its release is not supported."""
    release = _imported_release()
    if release is None or release >= _FIRST_CURRENT or _FIRST_SUPPORTED <= release < _FIRST_UNSUPPORTED:
        return None
    if has_adapter:
        outcome = (
            f"{trainer_name} is followed as in a supported release, and the results are compared with its own. "
            "What differs or cannot be followed stays its own value, re-weighted by batch size, and examples may be "
            "missing"
        )
    else:
        outcome = f"{trainer_name}'s metrics are its own, re-weighted by batch size, and no examples are kept"
    return f"TRL {release} is not supported. {outcome}. The supported releases are 0.22.2 to 0.24, and 1.9 or later."


def _imported_release() -> Version | None:
    try:
        return Version(Version(getattr(sys.modules.get("trl"), "__version__", "")).base_version)
    except InvalidVersion:
        return None
