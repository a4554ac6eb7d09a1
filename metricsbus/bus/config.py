"""What a run's record says of how it was set up. It holds no secrets."""

import platform
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from metricsbus.adapters.generic import tokenizer_of
from metricsbus.bus.settings import Settings
from metricsbus.text.credentials import names_a_credential
from metricsbus.text.redaction import REDACTED, Redactor

_LIBRARIES = ("metricsbus", "torch", "transformers", "trl", "accelerate", "datasets", "peft", "deepspeed", "vllm")
_URL_PASSWORD = re.compile(r"(?<=://)[^/@\s]+(?=@)")
#: Their names say "token", and they hold one of the model's.
_SPECIAL_TOKENS = ("eos_token", "pad_token", "bos_token")


def config_of(trainer: Any, settings: Settings, method: str | None) -> dict[str, Any]:
    redact = Redactor(settings.redact)
    return {
        "method": method,
        "trainer": type(trainer).__name__,
        "model": _scrubbed(getattr(getattr(trainer.model, "config", None), "name_or_path", None), redact),
        "ranks": trainer.accelerator.num_processes,
        "args": _scrubbed(trainer.args.to_dict(), redact),
        "end_tokens": end_tokens(trainer),
        "slice_by": settings.slice_by,
        "redacts": settings.redact is not None,
        "keep": settings.kept(method),
        "versions": _versions(),
    }


def end_tokens(trainer: Any) -> dict[str, Any]:
    """The ids at which the tokenizer and the model's generation config each take a completion to end."""
    of_model = getattr(getattr(trainer.model, "generation_config", None), "eos_token_id", None)
    of_tokenizer = getattr(tokenizer_of(trainer), "eos_token_id", None)
    listed = of_model if isinstance(of_model, list | tuple) else [of_model]
    return {
        "tokenizer": of_tokenizer if isinstance(of_tokenizer, int) else None,
        "model": [token for token in listed if isinstance(token, int)],
    }


def _scrubbed(value: Any, redact: Callable[[str], str], name: str = "") -> Any:
    """As JSON. Of an object only its type is kept, since its repr may hold anything."""
    if value is None or isinstance(value, bool | int | float):
        return value
    if names_a_credential(name.replace("-", "_")) and name not in _SPECIAL_TOKENS:
        return REDACTED
    if isinstance(value, Mapping):
        return {str(key): _scrubbed(item, redact, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_scrubbed(item, redact) for item in value]
    if not isinstance(value, str):
        return f"<{type(value).__name__}>"
    try:
        return redact(_URL_PASSWORD.sub(REDACTED, value))
    except Exception:  # the user's function
        return REDACTED


@cache
def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found
