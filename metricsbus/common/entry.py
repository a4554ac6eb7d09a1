"""The two values that leave training: one log, and one example."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from metricsbus.text.content import Content

#: A column that is not ours is the dataset's, or one that the user recorded.
Role = Literal["dataset", "user"]


class Key(NamedTuple):
    """What a logged key stands for. ``eval_a_reward/by_source/x`` is ``Key("eval_a", "reward", "source", "x")``."""

    split: str
    #: Without the split's prefix and without the slice.
    name: str
    #: The column that it is sliced by, as keys spell it, and that column's value. Both are empty if it is no slice.
    column: str = ""
    value: str = ""

    @property
    def unprefixed(self) -> str:
        return f"{self.name}/by_{self.column}/{self.value}" if self.column else self.name


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One log of a run. It holds only JSON types, apart from a NaN or inf that the Trainer logged itself."""

    step: int
    #: ``train``, ``eval``, ``eval_<set>``, ``test``, or the ``metric_key_prefix`` of the call.
    split: str
    #: Seconds since 1970.
    time: float
    #: Everything in the Trainer's log, under the Trainer's keys: ``reward``, ``eval_a_reward``.
    metrics: Mapping[str, Any] = field(default_factory=dict)
    #: The examples, tokens or groups behind each value that metricsbus computed; 0 where there were none.
    counts: Mapping[str, float] = field(default_factory=dict)
    #: For each key: ``exact``, ``re-weighted``, or ``trainer`` for a value passed on untouched.
    exactness: Mapping[str, str] = field(default_factory=dict)
    #: For each key: ``edges`` (n + 1 rising numbers) and ``counts`` (n weights).
    histograms: Mapping[str, Mapping[str, Sequence[float]]] = field(default_factory=dict)
    #: Rows, decoded, redacted and cut. Cells are text, numbers, booleans or None; ``tokens`` holds the token view.
    samples: Sequence[Mapping[str, Any]] = ()
    #: Each has a ``name`` and a ``message``. One about a single example also has its ``step`` and ``prompt_id``.
    alerts: Sequence[Mapping[str, Any]] = ()
    #: The keys of ``metrics`` and ``histograms`` that are slices, or belong to another split. See :meth:`key`.
    keys: Mapping[str, Key] = field(default_factory=dict)
    #: For each row of ``samples``, the JPEG thumbnails of its pictures; empty if no row has one.
    images: Sequence[Sequence[bytes]] = ()

    def key(self, logged: str) -> Key:
        """The split, name and slice of one of this log's keys."""
        if logged in self.keys:
            return self.keys[logged]
        return Key(self.split, logged if self.split == "train" else logged.removeprefix(f"{self.split}_"))


@dataclass(frozen=True, kw_only=True)
class Example:
    """One row of the store."""

    #: The optimizer step that first used it, counted from 1; in an evaluation, that evaluation's step.
    step: int
    split: str
    #: Tells two evaluations at one step apart. None in training.
    evaluation: str | None = None
    prompt_id: str | None = None
    dataset_row: int | None = None
    #: The table's columns, with ``kl``, ``entropy`` and the like. None is missing; NaN and inf are kept.
    cells: Mapping[str, Content | str | float | int | bool | None]
    #: The cells that come from the dataset, and so come again in every epoch.
    from_dataset: frozenset[str] = frozenset()
    #: Whose each cell is, for those that are not ours. A dataset's ``margin`` is then not taken for DPO's.
    roles: Mapping[str, Role] = field(default_factory=dict)
