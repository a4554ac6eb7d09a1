"""Reads the lists of per-batch values that TRL's trainers keep. It never changes them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_RATIOS = ("sampling/importance_sampling_ratio", "sampling/raw_importance_sampling_ratio")
_LENGTHS = ("completions/{}_length", "completions/{}_terminated_length", "{}_reward", *(f"{x}/{{}}" for x in _RATIOS))
_EXPERIMENTAL = (
    *("completions/on_policy_{}_length", "completions/off_policy_{}_length"),
    *("iw_opd/{}_weight", "self_distillation/reward_{}"),
)
#: TRL's keys that are not means, although it averages them.
REDUCTIONS = {key.format(end): end for key in (*_LENGTHS, *_EXPERIMENTAL) for end in ("min", "max")} | {
    "clip_ratio/low_min": "min",
    "clip_ratio/high_max": "max",
    "num_tokens": "max",
    "sampling/sampling_logp_difference/max": "max",
}


class TrainersList(NamedTuple):
    #: The key without a prefix, and the one that the trainer logs it under.
    key: str
    logged: str
    evaluating: bool
    values: list[Any]


class Lists:
    def __init__(self, trainer: Any) -> None:
        self._attributes = vars(trainer)
        #: For each list, how much of it has been read.
        self._read: dict[str, tuple[list[Any], int]] = {}

    def exist(self) -> bool:
        return any(isinstance(self._attributes.get(name), Mapping) for name in ("_metrics", "_stored_metrics"))

    def new_values(self) -> list[tuple[str, list[Any]]]:
        """What has been added since the last call, whichever mode it was filed under."""
        found = []
        for key, logged, _, values in self._all():
            (known, count), size = self._read.get(logged, (None, 0)), len(values)
            start = count if known is values and count <= size else 0
            if start < size:
                found.append((key, values[start:]))
            self._read[logged] = (values, size)
        return found

    def copies(self) -> list[TrainersList]:
        """The lists that hold anything, as they are now."""
        return [TrainersList(key, logged, mode, list(values)) for key, logged, mode, values in self._all() if values]

    def _all(self) -> list[tuple[str, str, bool, list[Any]]]:
        found = []
        for name in ("_metrics", "_stored_metrics"):
            if isinstance(modes := self._attributes.get(name), Mapping):
                found += [(key, key, False, values) for key, values in _lists_in(modes.get("train"))]
                for key, values in _lists_in(modes.get("eval")):
                    # ORPO and CPO store the prefix with the key.
                    logged = f"eval_{key}" if name == "_metrics" else key
                    found.append((logged.removeprefix("eval_"), logged, True, values))
        # Online DPO has `stats`.
        return found + [(key, key, False, values) for key, values in _lists_in(self._attributes.get("stats"))]


def _lists_in(named: Any) -> list[tuple[str, list[Any]]]:
    items = list(named.items()) if isinstance(named, Mapping) else ()
    return [(key, values) for key, values in items if type(values) is list and type(key) is str]
