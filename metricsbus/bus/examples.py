"""Gives finished rows their ids, and hands them to the store. Their text is rendered on the store's own thread."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from metricsbus.common.entry import Example, Role
from metricsbus.common.notices import Notices
from metricsbus.recording.cells import Computed, Indices, read_cells
from metricsbus.recording.exchange import Ranks
from metricsbus.recording.render import NUMBER_TYPES, Rendered, Renderer, as_number, is_number
from metricsbus.recording.rows import (
    BUILT_IN,
    DATASET,
    DATASET_ROW,
    EXAMPLE_SUFFIX,
    PROMPT_ID,
    REWARD_INPUT,
    STORED,
    USER,
    ColumnKey,
    Finished,
    Rows,
)
from metricsbus.recording.samples import Row
from metricsbus.store.attempt import Attempt
from metricsbus.store.parts import example_ids
from metricsbus.store.writer import ExampleWriter, Make, next_batch_number
from metricsbus.tensors.devices import current_device, use_device

#: The built-in columns that hold text, and those whose short labels are kept even when text is not.
_TEXTS = {(BUILT_IN, name) for name in ("prompt", "completion", "chosen", "rejected")}
_LABELS = {(BUILT_IN, "finish_reason"), (STORED, "slice")}
_ROLES: dict[str, Role] = {USER: "user", DATASET: "dataset", REWARD_INPUT: "dataset"}


def evaluation_label(attempt: Attempt, number: int | None) -> str | None:
    return None if number is None else f"{attempt.id}-{number}"


class _Numbered(NamedTuple):
    number: int
    rows: Rows
    split: str
    evaluation: int | None


class ExampleSender:
    def __init__(self, ranks: Ranks, renderer: Renderer, notices: Notices, budget_gb: float) -> None:
        self._ranks, self._renderer, self._notices, self._budget_bytes = ranks, renderer, notices, int(budget_gb * 1e9)
        #: ``text``, ``numbers`` or None.
        self.keep: str | None = None
        self._open: tuple[Attempt, ExampleWriter] | None = None
        #: Rows from before this rank knew its attempt.
        self._early: list[_Numbered] = []
        self._announced: set[str] = set()

    def open(self, attempt: Attempt | None) -> None:
        """With no attempt, this rank keeps nothing."""
        early, self._early = self._early, []
        if attempt is None or not attempt.can_rename:
            self.keep = None
        elif self.keep is not None:
            writer = ExampleWriter(
                attempt,
                self._ranks.shard,
                self._ranks.shards,
                budget_bytes=self._budget_bytes,
                notices=self._notices,
                thread_initializer=partial(use_device, current_device()),
            )
            self._open = attempt, writer
            for batch in early:
                self._send(batch)

    def add(self, finished: Sequence[Finished], split: str, evaluation: int | None) -> list[Finished]:
        """Gives them back with the ids that the store has them under, for the table to choose from."""
        numbered = []
        for one in finished:
            if isinstance(one, Rows) and self.keep is not None:
                batch = _Numbered(next_batch_number(), one, split, evaluation)
                self._send(batch)
                suffixes = partial(_id_suffixes, self._ranks.shard, batch.number, len(one.ids))
                one = one.with_columns({EXAMPLE_SUFFIX: Computed(suffixes)})
            numbered.append(one)
        return numbered

    def with_ids(self, rows: Sequence[Row], attempt: Attempt | None) -> list[Row]:
        """Table rows with an ``example_id`` and a ``prompt_id``. A user's column of either name keeps it."""
        identified = []
        for row in rows:
            if attempt is not None and "example_id" not in row.origin:  # rows from a checkpoint have theirs
                origin = {"step": row.origin.get("step"), "prompt_id": row.origin.get("prompt_id")}
                suffix = None if self.keep is None else row.origin.get("example_suffix")
                origin["example_id"] = None if suffix is None else attempt.id + suffix
                ids = {name: origin[name] for name in ("example_id", "prompt_id") if origin[name] is not None}
                cells = {f"metricsbus/{name}" if name in row.cells else name: value for name, value in ids.items()}
                row = row._replace(cells=row.cells | cells, origin=origin if row.origin else {})
            identified.append(row)
        return identified

    def checkpoint(self, step: int, unused: Rows | None) -> None:
        """The ``unused`` completions are in the logs already, but a run that resumes here will never train on them."""
        if self._open is None:
            return
        if unused is None:
            self._open[1].checkpoint(step)
        else:
            self._open[1].checkpoint(step, self._maker(unused, "train", None), unused.nbytes())

    def close(self) -> None:
        opened, self._open, self._early = self._open, None, []
        if opened is not None:
            opened[1].close()

    def _send(self, batch: _Numbered) -> None:
        if self._open is None:
            self._early.append(batch)
            return
        (attempt, writer), rows = self._open, batch.rows
        self._announce([name for source, name in rows.columns if source == REWARD_INPUT])
        make = self._maker(rows, batch.split, evaluation_label(attempt, batch.evaluation))
        writer.add(make, len(rows.ids), rows.nbytes(), batch.number)

    def _announce(self, columns: Sequence[str]) -> None:
        new = [name for name in columns if name not in self._announced]
        if new and self.keep == "text" and self._ranks.index == 0:
            self._announced.update(new)
            tqdm.write(
                f"metricsbus: keeping the dataset columns that the reward functions name: {', '.join(map(repr, new))}. "
                'They go to no table or tracker. MetricsBus(keep="numbers") keeps no text.',
                file=sys.stderr,
            )

    def _maker(self, rows: Rows, split: str, evaluation: str | None) -> Make:
        return partial(_examples, self._renderer, rows, split, evaluation, self.keep == "text")


def _id_suffixes(shard: int, number: int, size: int, indices: Indices) -> list[str]:
    suffixes = example_ids("", shard, number, size)
    return [suffixes[index] for index in indices]


def _examples(
    renderer: Renderer, rows: Rows, split: str, evaluation: str | None, wants_text: bool, has_room: bool
) -> list[Example]:
    with_text, everything = wants_text and has_room, range(len(rows.ids))
    names = rows.store_names(with_text)
    redactor = renderer.redactor()
    columns: dict[str, list[Any]] = {}
    withheld: set[int] = set()
    for name, key in names.items():
        if key in _LABELS:
            columns[name] = read_cells(rows.columns[key], everything)
        elif with_text:
            cells = columns[name] = renderer.cells(rows, key, everything, redactor)
            if Rendered in map(type, cells):
                withheld.update([n for n, x in enumerate(cells) if type(x) is Rendered and x.content is None])
                columns[name] = [cell.content if type(cell) is Rendered else cell for cell in cells]
        elif key not in _TEXTS:
            cells = columns[name] = read_cells(rows.columns[key], everything)
            if not NUMBER_TYPES.issuperset(map(type, cells)):
                columns[name] = [as_number(cell) if is_number(cell) else "" for cell in cells]
                withheld.update(everything)
    by_row = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    by_row = [_without_text(cells, names) if n in withheld else cells for n, cells in enumerate(by_row)]

    roles = {name: _ROLES[source] for name, (source, _) in names.items() if source in _ROLES}
    repeating = frozenset([name for name, (source, _) in names.items() if source != USER]) - rows.generated
    common = {"step": rows.step, "split": split, "evaluation": evaluation, "from_dataset": repeating, "roles": roles}
    prompt_ids, numbers = (
        read_cells(rows.columns[key], everything) if key in rows.columns else [None] * len(everything)
        for key in (PROMPT_ID, DATASET_ROW)
    )
    return [
        Example(prompt_id=prompt_id, dataset_row=number, cells=cells, **common)  # type: ignore[arg-type]
        for prompt_id, number, cells in zip(prompt_ids, numbers, by_row or [{}] * len(everything), strict=True)
    ]


def _without_text(cells: Mapping[str, Any], names: Mapping[str, ColumnKey]) -> dict[str, Any]:
    def is_kept(name: str, cell: Any) -> bool:
        return names[name] in _LABELS or (type(cell) in NUMBER_TYPES and names[name] not in _TEXTS)

    return {name: cell for name, cell in cells.items() if is_kept(name, cell)}
