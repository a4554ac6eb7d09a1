"""Skips the gathers in stock DPO's loss. They serve only its metrics, which the bus joins over ranks itself."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from importlib.metadata import version
from typing import Any

from packaging.version import Version

from metricsbus.common.swapping import wrapped

#: The releases of TRL in which every gather of DPO's loss is known to serve only a metric.
_CHECKED_RELEASES = ((1, 9), (1, 20))
_GATHERS = ("gather", "gather_for_metrics")
_MODULE = "trl.trainer.dpo_trainer"


def can_skip(trainer: Any) -> bool:
    """Only for TRL's own code: anything that overrides it might read the gathered values. Ask before wrapping."""
    methods = (getattr(trainer, name, None) for name in ("compute_loss", "_compute_loss", "log"))
    functions = [getattr(method, "__func__", None) for method in methods]
    is_stock = all(getattr(function, "__globals__", {}).get("__name__") == _MODULE for function in functions)
    return is_stock and vars(trainer.accelerator).keys().isdisjoint(_GATHERS) and _release_is_checked()


def skipping(trainer: Any) -> AbstractContextManager[None]:
    """All ranks must enter this for the same microbatches, or their other gathers deadlock."""
    loss_code = type(trainer)._compute_loss.__code__  # noqa: SLF001

    def local(gather: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
        # A hook or a model that gathers for itself gets the real thing. Frame 1 is the wrapper.
        is_the_loss = sys._getframe(2).f_code is loss_code  # noqa: SLF001
        return value if is_the_loss else gather(value, *args, **kwargs)

    return wrapped(trainer.accelerator, **dict.fromkeys(_GATHERS, local))


@cache
def _release_is_checked() -> bool:
    return _CHECKED_RELEASES[0] <= Version(version("trl")).release[:2] <= _CHECKED_RELEASES[1]
