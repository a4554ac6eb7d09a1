"""A bus's arguments, checked."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from metricsbus.measures.context import DIAGNOSTICS, Correct
from metricsbus.recording.rows import RESERVED
from metricsbus.sinks.base import Sink


@dataclass(frozen=True)
class Settings:
    max_samples: int
    slice_by: str | None
    audit: bool
    columns: Sequence[str]
    redact: Callable[[str], str] | None
    max_chars: int
    console: bool
    sinks: Sequence[Sink]
    diagnostics: Collection[str]
    correct: Correct
    thresholds: Mapping[str, float]
    stop_on: Collection[str]
    resume: bool

    def __post_init__(self) -> None:
        if not isinstance(self.max_chars, int) or self.max_chars < 1:
            raise ValueError(f"max_chars is a whole number above 0; got {self.max_chars!r}.")
        if not (self.redact is None or callable(self.redact)):
            raise TypeError(f"redact is a function from text to text; got {self.redact!r}.")
        if not (isinstance(self.correct, str | None) or callable(self.correct)):
            raise TypeError(f"correct is a reward function's name, or a function of the rewards; got {self.correct!r}.")
        for name in self.columns:
            if name in RESERVED:
                raise ValueError(f"a sample row has its own {name!r}; rename that dataset column to show it.")
        for sink in self.sinks:
            if isinstance(sink, type) or not all(callable(getattr(sink, verb, None)) for verb in ("write", "close")):
                raise TypeError(f"a sink is an object with write(entry) and close(); got {sink!r}.")


def names(given: str | Collection[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def diagnostics_from(given: bool | Collection[str] | Mapping[str, bool]) -> frozenset[str]:
    """All, none, the groups listed, or all but those that a mapping sets to False."""
    if isinstance(given, bool):
        return frozenset(DIAGNOSTICS if given else ())
    if unknown := [name for name in names(given) if name not in DIAGNOSTICS]:
        raise ValueError(f"there are no diagnostics {unknown[0]!r}; the groups are {', '.join(DIAGNOSTICS)}.")
    if isinstance(given, Mapping):
        return frozenset(name for name in DIAGNOSTICS if given.get(name, True))
    return frozenset(names(given))
