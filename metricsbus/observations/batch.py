"""A batch's examples: which of them are real, and where they came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from metricsbus.observations.columns import Columns
from metricsbus.tensors.layout import SequenceLayout
from metricsbus.text.labels import Labeler

#: An example's id is its position in the data. Higher bits tell apart ranks that have no common order, the sequences
#: of one packed row, and several table rows of one example.
RANK_BIT, SEQUENCE_BIT, REPEAT_BIT = 32, 44, 56


@dataclass(eq=False)
class Batch:
    #: A number for each example that is unique within the run, whatever the batch size and the ranks.
    ids: Sequence[int]
    #: The number of real examples. The rest are filler: repeats that only fill the loader's last batch.
    real: int
    columns: Columns = field(default_factory=Columns)
    #: For each example, its row in ``columns``.
    rows: Sequence[int] = ()
    #: Set when the batch is packed.
    layout: SequenceLayout | None = None
    #: Each example is two sequences: all the first ones, then all the second ones.
    paired: bool = False

    def __post_init__(self) -> None:
        self.size = len(self.ids)
        self.rows = self.rows or range(self.size)
        #: The shape of a value that needs no masking, for the recorder's short path.
        self.plain = (self.size,) if self.real == self.size else None
        self._labels: dict[str, list[str]] = {}
        self._repeats: dict[int, Batch] = {}

    @classmethod
    def of(cls, size: int, first: int = 0) -> "Batch":
        return cls(range(first, first + size), size)

    def repeated(self, times: int) -> "Batch":
        """Each example ``times`` in a row, as when a prompt gets a group of completions."""
        if times != 1 and times not in self._repeats:
            ids = [example * times + copy for example in self.ids for copy in range(times)]
            rows = [row for row in self.rows for _ in range(times)]
            self._repeats[times] = Batch(ids, self.real * times, self.columns, rows)
        return self._repeats.get(times, self)

    def subset(self, indices: Sequence[int]) -> "Batch":
        """Some of the examples, as when a rollout is cut into microbatches. Any filler must stay last."""
        real = sum(index < self.real for index in indices)
        if any(index >= self.real for index in indices[:real]):
            raise ValueError("filler examples must stay behind the real ones.")
        return Batch(
            [self.ids[index] for index in indices], real, self.columns, [self.rows[index] for index in indices]
        )

    def laid_out(self, layout: SequenceLayout | None) -> "Batch":
        """The same examples, as the sequences of ``layout``: one for each, or two."""
        paired = layout is not None and len(layout) == 2 * self.size > 0
        packed = layout if layout is not None and layout.packed else None
        return self if (packed, paired) == (self.layout, self.paired) else replace(self, layout=packed, paired=paired)

    def column(self, name: str) -> list[Any]:
        """A dataset column, with a value for each example."""
        values = self.columns.values(name)
        if len(values) == self.size == len(set(self.rows)) and isinstance(self.rows, range):
            return [value[0] if _lists_one_label(value) else value for value in values]
        if self.rows and max(self.rows) >= len(values):
            raise ValueError(f"the column {name!r} has {len(values)} values for a batch of {self.size} examples.")
        if self.layout is None:
            return [values[row] for row in self.rows]
        # A packed row may list a value for each of its sequences.
        listed = {
            row: iter(v) for row, v in enumerate(values) if isinstance(v, list) and len(v) == self.rows.count(row)
        }
        return [next(listed[row]) if row in listed else values[row] for row in self.rows]

    def labels(self, column: str, label: Labeler) -> list[str]:
        if column not in self._labels:
            self._labels[column] = list(map(label, self.column(column)))
        return self._labels[column]


def _lists_one_label(value: Any) -> bool:
    """As a pack of one sequence does. A chat of one message does not."""
    return isinstance(value, list) and len(value) == 1 and not isinstance(value[0], Mapping)


def count_rows(data: Any) -> int | None:
    """The length of a collated batch's first axis."""
    if (shape := getattr(data, "shape", None)) is not None:
        return shape[0] if shape else None
    if isinstance(data, Mapping):
        listed = None
        for value in [data["input_ids"]] if "input_ids" in data else data.values():
            if isinstance(value, list | tuple):
                listed = listed or len(value)
            elif (size := count_rows(value)) is not None:
                return size
        return listed
    if isinstance(data, list | tuple):
        # torch's collator turns rows that are tuples into one tensor, or one tuple of strings, a field.
        fields = [count_rows(item) if isinstance(item, Tensor | tuple) else None for item in data]
        return fields[0] if fields and fields[0] is not None and len(set(fields)) == 1 else len(data)
    return None
