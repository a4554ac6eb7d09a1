"""Reads the lists of per-batch values that TRL's trainers keep. During a call they stay, for subclasses."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

#: TRL's keys that are not means. It averages these too.
_REDUCTIONS = {
    "min": (
        "clip_ratio/low_min",
        "completions/min_length",
        "completions/min_terminated_length",
        "min_reward",
        "sampling/importance_sampling_ratio/min",
        "sampling/raw_importance_sampling_ratio/min",
    ),
    "max": (
        "clip_ratio/high_max",
        "completions/max_length",
        "completions/max_terminated_length",
        "max_reward",
        "num_tokens",
        "sampling/importance_sampling_ratio/max",
        "sampling/raw_importance_sampling_ratio/max",
        "sampling/sampling_logp_difference/max",
    ),
}


class Store:
    def __init__(self, trainer: Any, stock: type | None) -> None:
        self._trainer, self._is_trl = trainer, stock is not None
        self._read: dict[str, tuple[list[Any], int]] = {}

    @staticmethod
    def reduction(key: str) -> str:
        return next((reduction for reduction, keys in _REDUCTIONS.items() if key in keys), "mean")

    def _lists(self) -> Iterator[tuple[str, str, list[Any]]]:
        """Each list, with its bare key and the key that the trainer would log it under."""
        attributes = vars(self._trainer) if self._is_trl else {}
        for name in ("_metrics", "_stored_metrics"):
            for mode in ("train", "eval") if isinstance(attributes.get(name), Mapping) else ():
                for key, values in attributes[name].get(mode, {}).items():
                    if mode == "train":
                        yield key, key, values
                    elif name == "_metrics":
                        yield key, f"eval_{key}", values
                    else:  # ORPO and CPO store the prefix
                        yield key.removeprefix("eval_"), key, values
        if isinstance(attributes.get("stats"), Mapping):  # Online DPO
            yield from ((key, key, values) for key, values in attributes["stats"].items())

    def drain(self) -> dict[str, list[float]]:
        """The values added since the last call, whichever mode they were filed under."""
        fresh: dict[str, list[float]] = {}
        for key, logged, values in self._lists():
            if isinstance(values, list):
                known, count = self._read.get(logged, (None, 0))
                start = count if known is values and count <= len(values) else 0
                self._read[logged] = (values, len(values))
                if start < len(values):
                    with suppress(TypeError, ValueError, RuntimeError):  # not numbers, so not ours to touch
                        numbers = [float(value) for value in values[start:]]
                        fresh.setdefault(key, []).extend(numbers)
        return fresh

    def keys_added_by_log(self) -> list[str]:
        return [logged for _, logged, values in self._lists() if values and _is_number(values[0])]

    def clear(self) -> None:
        """Forget what has been logged by us, and would otherwise turn up in the trainer's next log of its own."""
        for name in ("_metrics", "_stored_metrics") if self._is_trl else ():
            modes = vars(self._trainer).get(name)
            for mode in ("train", "eval") if isinstance(modes, Mapping) else ():
                modes.get(mode, {}).clear()


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not getattr(value, "ndim", 0)
