"""A bus's arguments, checked."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from metricsbus.adapters.protocol import Adapter
from metricsbus.collecting.collector import Setup
from metricsbus.collecting.recorder import check_table_arguments
from metricsbus.common.notices import Notices
from metricsbus.measures.declared import DIAGNOSTICS
from metricsbus.observations.correct import Correct
from metricsbus.recording.exchange import Ranks
from metricsbus.recording.rows import RESERVED
from metricsbus.sinks.base import Sink
from metricsbus.text.labels import Labeler


@dataclass(frozen=True, kw_only=True)
class Settings:
    max_samples: int
    slice_by: str | None
    audit: bool
    columns: Sequence[str]
    redact: Callable[[str], str] | None
    max_chars: int
    console: bool
    sinks: Sequence[Sink]
    diagnostics: frozenset[str]
    correct: Correct
    thresholds: Mapping[str, float]
    stop_on: Collection[str]
    resume: bool
    keep: str | None
    disk_budget_gb: float
    adapter: Adapter | None
    #: An absolute path.
    directory: str | None

    def __post_init__(self) -> None:
        check_table_arguments(self.max_samples, self.slice_by)
        for name in ("audit", "console", "resume"):
            _require(name, getattr(self, name), getattr(self, name) in (True, False, None), "True or False")
        _require("max_chars", self.max_chars, _is_number(self.max_chars, int), "a whole number above 0")
        _require(
            "disk_budget_gb", self.disk_budget_gb, _is_number(self.disk_budget_gb, int | float), "a number above 0"
        )
        _require("keep", self.keep, self.keep in ("auto", "text", "numbers", None), '"text", "numbers" or None')
        _require("redact", self.redact, self.redact is None or callable(self.redact), "a function from text to text")
        is_rule = isinstance(self.correct, str | None) or callable(self.correct)
        _require("correct", self.correct, is_rule, "a reward function's name, or a function of the rewards")
        is_adapter = self.adapter is None or _has_methods(self.adapter, "wrappers")
        _require("adapter", self.adapter, is_adapter, "an object with wrappers(trainer, observe)")
        for sink in self.sinks:
            _require(
                "each of sinks", sink, _has_methods(sink, "write", "close"), "an object with write(entry) and close()"
            )
        if taken := [name for name in self.columns if name in RESERVED]:
            raise ValueError(f"columns: a sample row has its own {taken[0]!r}; rename that dataset column to show it.")

    def setup(self, ranks: Ranks, notices: Notices) -> Setup:
        return Setup(
            ranks,
            notices,
            slice_by=self.slice_by,
            max_samples=self.max_samples,
            columns=self.columns,
            diagnostics=self.diagnostics,
            correct=self.correct,
            stores=self.keep is not None and ranks.leads_its_shard,
            checks_columns=True,
            label=Labeler(self.redact),
        )

    def kept(self, method: str | None) -> str | None:
        """What the store keeps. SFT's text is all in its dataset, and a run without tables expects none on disk."""
        if self.keep != "auto":
            return self.keep
        return "numbers" if method == "sft" or not self.max_samples else "text"


class ArgumentError(TypeError, ValueError):
    """An argument of the wrong type, or with a wrong value."""


def _require(name: str, value: Any, holds: bool, what: str) -> None:
    if not holds:
        raise ArgumentError(f"{name} is {what}; got {value!r}.")


def _is_number(value: Any, kind: Any) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and value > 0


def _has_methods(value: Any, *names: str) -> bool:
    return not isinstance(value, type) and all(callable(getattr(value, name, None)) for name in names)


def names(argument: str, given: str | Iterable[str] | None) -> tuple[str, ...]:
    """One name, several or none."""
    if given is None:
        return ()
    listed = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    _require(argument, given, all(isinstance(name, str) for name in listed), "a name or a list of names")
    return listed


def directory_from(given: str | os.PathLike[str] | None) -> str | None:
    """Absolute, since a script may change its working directory."""
    if given is None:
        return None
    _require("directory", given, isinstance(given, str | os.PathLike) and bool(os.fspath(given)), "a folder's path")
    if "://" in os.fspath(given):
        raise ArgumentError("directory is a folder on a mounted disk, not a URL.")
    return os.path.abspath(os.path.expanduser(given))


def sinks_from(given: Any) -> tuple[Sink, ...]:
    what = "a list of objects with write(entry) and close(), while trackers are chosen by the trainer's report_to"
    _require("sinks", given, isinstance(given, Iterable | None) and not isinstance(given, str), what)
    return tuple(given or ())


def diagnostics_from(given: bool | Collection[str] | Mapping[str, bool]) -> frozenset[str]:
    """All, none, the groups listed, or all but those that a mapping sets to False."""
    if isinstance(given, bool):
        return frozenset(DIAGNOSTICS if given else ())
    _require("diagnostics", given, isinstance(given, Iterable), "True, False, or the names of groups")
    listed = names("diagnostics", given)
    if unknown := [name for name in listed if name not in DIAGNOSTICS]:
        raise ValueError(f"there are no diagnostics {unknown[0]!r}; the groups are {', '.join(DIAGNOSTICS)}.")
    if isinstance(given, Mapping):
        return frozenset(name for name in DIAGNOSTICS if given.get(name, True))
    return frozenset(listed)
