"""Hands each finished row to the store. Its cells are read, decoded and redacted on the store's own thread."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tqdm.auto import tqdm

from metricsbus.common.entry import Example
from metricsbus.common.notices import Notices
from metricsbus.recording.cells import read_cell
from metricsbus.recording.exchange import Ranks
from metricsbus.recording.open_rows import Done
from metricsbus.recording.render import Renderer, is_number
from metricsbus.store.attempt import Attempt
from metricsbus.store.writer import ExampleWriter, Make

#: The built-in columns that hold text, and those whose short labels are kept even when text is not.
_TEXTS, _LABELS = ("prompt", "completion", "chosen", "rejected"), ("finish_reason", "slice")


def evaluation_label(attempt: Attempt, number: int | None) -> str | None:
    return None if number is None else f"{attempt.id}-{number}"


class ExampleSender:
    def __init__(self, ranks: Ranks, renderer: Renderer, notices: Notices, budget_gb: float) -> None:
        self._ranks, self._renderer, self._notices, self._budget_bytes = ranks, renderer, notices, int(budget_gb * 1e9)
        #: ``text``, ``numbers`` or None.
        self.keep: str | None = None
        self._open: tuple[Attempt, ExampleWriter] | None = None
        self._announced: set[str] = set()
        #: Rows from before the ranks have met.
        self._early: list[tuple[Sequence[Done], str, int | None]] = []

    def open(self, attempt: Attempt | None) -> None:
        """With no attempt, this rank keeps nothing."""
        early, self._early = self._early, []
        if attempt is None or not attempt.can_rename:
            self.keep = None
        elif self.keep is not None:
            shard, shards = self._ranks.shard, self._ranks.shards
            self._open = (
                attempt,
                ExampleWriter(attempt, shard, shards, budget_bytes=self._budget_bytes, notices=self._notices),
            )
            for arguments in early:
                self.add(*arguments)

    def add(self, finished: Sequence[Done], split: str, evaluation: int | None) -> None:
        if not finished or self.keep is None:
            return
        if self._open is None:
            self._early.append((finished, split, evaluation))
            return
        attempt, writer = self._open
        for done in finished:
            self._announce(done.rows.reward_inputs)
            writer.add(self._maker(done, split, evaluation_label(attempt, evaluation)), len(done.places), _size(done))

    def checkpoint(self, step: int, unused: Done | None) -> None:
        """The ``unused`` completions are in the logs already, but a run that resumes here will never train on them."""
        if self._open is None:
            return
        if unused is None:
            self._open[1].checkpoint(step)
        else:
            self._open[1].checkpoint(step, self._maker(unused, "train", None), _size(unused))

    def close(self) -> None:
        opened, self._open, self._early = self._open, None, []
        if opened is not None:
            opened[1].close()

    def _announce(self, columns: Iterable[str]) -> None:
        new = [name for name in columns if name not in self._announced]
        if new and self.keep == "text" and self._ranks.index == 0:
            self._announced.update(new)
            tqdm.write(
                f"metricsbus: keeping the dataset columns that the reward functions name: {', '.join(map(repr, new))}. "
                'They go to no table or tracker. MetricsBus(keep="numbers") keeps no text.',
                file=sys.stderr,
            )

    def _maker(self, done: Done, split: str, evaluation: str | None) -> Make:
        return partial(_examples, self._renderer, done, split, evaluation, self.keep == "text")


def _size(done: Done) -> int:
    return done.rows.nbytes * len(done.places) // max(done.rows.real, 1)


def _examples(
    renderer: Renderer, done: Done, split: str, evaluation: str | None, wants_text: bool, has_room: bool
) -> list[Example]:
    rows, with_text = done.rows, wants_text and has_room
    columns = rows.columns(stored=True, with_text=with_text)
    identity = {name: columns.pop(name)[0] for name in ("prompt_id", "dataset_row") if name in columns}
    labels = {name for name in _LABELS if name in rows.built_in or name in rows.stored}
    roles = {name: role for name, (_, role) in columns.items() if role is not None}
    from_dataset = frozenset(name for name in columns if roles.get(name) != "user" and name not in rows.generated)
    if not with_text:
        columns = {name: column for name, column in columns.items() if not (name in _TEXTS and name in rows.built_in)}
    redact = renderer.redactor() if with_text else str
    examples = []
    for place in done.places:
        raw = {name: read_cell(column, place) for name, (column, _) in columns.items()}
        cells: dict[str, Any] = {}
        if with_text:
            try:
                cells = {
                    name: value if name in labels else renderer.cell(value, redact, name in rows.generated)
                    for name, value in raw.items()
                }
            except Exception as error:
                with suppress(Warning):  # warnings may be errors, and the numbers can still be kept
                    renderer.withhold(error)
        if not cells:
            cells = {
                name: x if name in labels else renderer.cell(x, str)
                for name, x in raw.items()
                if name in labels or is_number(x)
            }
        named = {name: column[place] for name, column in identity.items()}
        named |= {"step": done.step, "split": split, "evaluation": evaluation}
        examples.append(Example(cells=cells, from_dataset=from_dataset, roles=roles, **named))
    return examples
