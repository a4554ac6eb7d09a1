"""The rows of one batch, as a value. Nothing changes it: more columns, or fewer rows, make another."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from metricsbus.recording.cells import Column, Indices, Selected
from metricsbus.recording.host_tokens import HostTokens

#: A stored row has these fields of its own.
RESERVED = ("format", "step", "split", "time", "tokens")

#: A column's source, and its name there. Two sources may use one name.
ColumnKey = tuple[str, str]
#: The sources that the table and the store both have: ours, the user's, and the dataset columns of ``columns=``.
BUILT_IN, USER, DATASET = "built-in", "user", "dataset"
#: Those that only the store has: more of ours, and the dataset columns that reward functions name.
STORED, REWARD_INPUT = "stored", "reward input"
#: The per-token values of the built-in column of that name, for the token view.
SCORES = "scores"

PROMPT_ID, DATASET_ROW = ("id", "prompt_id"), ("id", "dataset_row")
#: A row's ``example_id`` without the attempt's id at its start, which only the main process is sure to know.
EXAMPLE_SUFFIX = ("id", "example")
KL = (STORED, "kl")
#: What the table ranks a row by: the highest and the lowest score in its unit, and its highest KL in the window.
HIGH, LOW, PEAK_KL = ("rank", "high"), ("rank", "low"), ("rank", "kl")
#: What to draw a unit by, in place of its number.
DRAW = ("rank", "draw")


class RolloutId(NamedTuple):
    #: It counts one collector's rollouts.
    number: int
    #: This rank's completions in it.
    size: int


class Rows(NamedTuple):
    #: Of the real examples. A column may go on with cells for the filler.
    ids: Sequence[int]
    columns: Mapping[ColumnKey, Column]
    #: The built-in columns that the model generated.
    generated: frozenset[str] = frozenset()
    #: Consecutive ids, this many at a time, make a unit, which the table keeps or drops whole.
    unit_size: int = 1
    #: What the columns share.
    tokens: tuple[HostTokens, ...] = ()
    #: True for completions whose step, KL and token view are still to come from the loss.
    awaits_loss: bool = False

    #: The rest is set when the rows are finished.
    step: int = 0
    rollout: RolloutId | None = None
    #: The renderer's cache, by column and index, through which the store and the table share their work.
    rendered: dict[ColumnKey, dict[int, Any]] | None = None

    def with_columns(self, columns: Mapping[ColumnKey, Column]) -> "Rows":
        return self._replace(columns={**self.columns, **columns})

    def has_built_in(self) -> bool:
        return any(source == BUILT_IN for source, _ in self.columns)

    def shares_a_name(self, other: "Rows") -> bool:
        return any(source in (BUILT_IN, USER) for source, _ in self.columns.keys() & other.columns.keys())

    def can_join(self, other: "Rows") -> bool:
        return list(self.ids) == list(other.ids) and not self.shares_a_name(other)

    def joined(self, other: "Rows") -> "Rows":
        """With the columns of the same examples. A group's ranking stands."""
        ranking = {key: self.columns[key] for key in (HIGH, LOW) if self.unit_size > 1}
        return Rows(
            self.ids,
            {**self.columns, **other.columns, **ranking},
            self.generated | other.generated,
            self.unit_size if ranking else other.unit_size,
            self.tokens + other.tokens,
            self.awaits_loss or other.awaits_loss,
        )

    def selected(self, indices: Indices) -> "Rows":
        size = len(self.ids)
        if list(indices) == list(range(size)):
            return self
        columns = {key: Selected(column, indices, size) for key, column in self.columns.items()}
        return self._replace(ids=[self.ids[index] for index in indices], columns=columns)

    def nbytes(self) -> int:
        parts: list[Column | HostTokens] = [*self.columns.values(), *self.tokens]
        return sum([part.nbytes for part in parts])

    def arrived(self) -> bool:
        """Whether reading would not wait for the device."""
        parts: list[Column | HostTokens] = [*self.tokens, *self.columns.values()]
        return all(part.arrived() for part in parts)

    def table_names(self) -> Mapping[str, ColumnKey]:
        return _names(tuple(self.columns), (BUILT_IN, USER, DATASET))

    def store_names(self, with_text: bool) -> Mapping[str, ColumnKey]:
        sources = (BUILT_IN, STORED, USER, DATASET)
        return _names(tuple(self.columns), (*sources, REWARD_INPUT) if with_text else sources)


class Reuse(NamedTuple):
    """Completions that have gone through the loss again. The table looks for the highest KL here too."""

    rollout: RolloutId
    ids: Sequence[int]
    kl: Column


#: What a microbatch leaves for the store and the table.
Finished = Rows | Reuse


@lru_cache(256)
def _names(keys: tuple[ColumnKey, ...], sources: tuple[str, ...]) -> dict[str, ColumnKey]:
    """A distinct name for each column of these sources. A later source gives way, as ``extra/x`` or ``dataset/x``."""
    taken = {*RESERVED, *(("evaluation", "prompt_id", "dataset_row") if STORED in sources else ())}
    names: dict[str, ColumnKey] = {}
    for source in sources:
        if source == REWARD_INPUT:
            taken.add("example_id")
        for key in keys:
            name = key[1]
            if key[0] != source or (source == REWARD_INPUT and (DATASET, name) in keys):
                continue
            while source not in (BUILT_IN, STORED) and (name in names or name in taken):
                name = f"{'extra' if source == USER else 'dataset'}/{name}"
            names[name] = key
    return names
