"""Writes the chosen completions as a new run, with other rewards."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import pyarrow as pa

from metricsbus.analysis.rescore.advantages import Scores
from metricsbus.analysis.rescore.arguments import Arguments
from metricsbus.analysis.rescore.logs import Logged, RescoredLogs
from metricsbus.analysis.rescore.reading import chunks_of, column_values, read_cells, slices_of
from metricsbus.analysis.rescore.rollouts import StoredRollouts, starts_of
from metricsbus.analysis.rescore.scoring import progress
from metricsbus.common.entry import Example, Role
from metricsbus.reader import Examples, Run
from metricsbus.store import rows as stored_rows
from metricsbus.store.facts import CorrectRule, Ending, Facts, RewardFunction
from metricsbus.store.folder import FORMAT
from metricsbus.store.lines import HEAD_FIELDS
from metricsbus.store.structure import unpack
from metricsbus.store.write_run import write_run
from metricsbus.text.content import Content, content_of
from metricsbus.text.redaction import Redactor

_IDENTITY = ("step", "split", "evaluation", "prompt_id", "dataset_row")
_REPLACED = ("correct", "group", "rescored_from")


@dataclass(frozen=True)
class Scoring:
    """What one set of rewards makes of the chosen completions."""

    functions: Mapping[str, RewardFunction]
    scores: Scores
    advantages: np.ndarray
    correct: CorrectRule
    marks: np.ndarray
    metrics: Sequence[Logged] = ()
    #: Each ``log_extra`` column: numbers, and packed text.
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)

    @cached_property
    def cells(self) -> dict[str, np.ndarray]:
        by_function = {f"rewards/{name}": values for name, values in self.scores.values.items()}
        return {"reward": self.scores.totals(), **by_function, "advantage": self.advantages}


def write(output: Path, examples: Examples, rollouts: StoredRollouts, scoring: Scoring, arguments: Arguments) -> None:
    run = examples.run
    config = run.config | {
        "reward_weights": dict(scoring.scores.weights),
        "correct": scoring.correct.function,
        "rescored_from": run.name,
    }
    with TemporaryFile() as spool:
        logs = RescoredLogs(
            run, rollouts, scoring.cells | {"correct": scoring.marks}, scoring.scores.weights, scoring.metrics, spool
        )
        made = _ExampleMaker(examples, rollouts, scoring, arguments).examples(logs)
        write_run(output, config, logs.entries(), made, _facts(run, scoring))


def _facts(run: Run, scoring: Scoring) -> Facts:
    return Facts(
        FORMAT,
        kind=run.kind,
        method=run.method,
        rewards=dict(scoring.functions),
        correct=scoring.correct,
        training_set=run.training_set,
        dtype=run.dtype,
        evaluations=run.evaluations,
        checkpoints={step: str(path) for step, path in run.checkpoints.items()},
        weights=run.weights,
        # The copy does not grow with a run that is still training.
        ending=Ending("unknown", run.ending.step) if run.ending.state == "live" else run.ending,
    )


class _ExampleMaker:
    def __init__(self, examples: Examples, rollouts: StoredRollouts, scoring: Scoring, arguments: Arguments) -> None:
        self._examples, self._rollouts, self._arguments = examples, rollouts, arguments
        self._numbers, self._marks, self._groups = scoring.cells, scoring.marks, _group_numbers(rollouts)
        dropped = {f"rewards/{name}" for name in examples.run.rewards} | {*self._numbers, *_REPLACED}
        columns = examples.columns
        self._copied = {cell: one for cell, one in columns.items() if cell not in dropped}
        self._roles: dict[str, Role] = {cell: one.role for cell, one in self._copied.items() if one.role != "ours"}
        self._taken = {*columns, *dropped, *stored_rows.IDENTITY, *stored_rows.KNOWN, *HEAD_FIELDS, "tokens"}
        self._supplied = {name: self._new_cell(name, "dataset") for name in arguments.kept}
        self._extras = {self._new_cell(name, "user"): values for name, values in scoring.extras.items()}
        self._stored_once = frozenset(
            [*(cell for cell, one in self._copied.items() if one.hash), *self._supplied.values()]
        )
        self._redact = Redactor()
        self._with_images = lru_cache(64)(examples.run.content)

    def examples(self, logs: RescoredLogs) -> Iterator[Example]:
        rollouts = self._rollouts
        with progress("Writing", len(rollouts)) as bar:
            for chunk in chunks_of(rollouts, rollouts.group):
                made = self._made(chunk)
                for group in slices_of(rollouts.group[chunk]):
                    logs.offer(made[group], chunk.start + group.stop - 1)
                yield from made
                bar.update(len(made))

    def _new_cell(self, name: str, role: Role) -> str:
        """It replaces an old cell of its name and role, and else gets a prefix, as in training."""
        while name in self._taken and self._roles.get(name) != role:
            name = f"{'extra' if role == 'user' else role}/{name}"
        self._taken.add(name)
        self._roles[name] = role
        return name

    def _made(self, chunk: slice) -> list[Example]:
        rows = self._rollouts.table[chunk]
        table = read_cells(self._examples, rows, self._copied)
        cells = {
            cell: column_values(table, column, self._with_images if "images" in column.parts else _content)
            for cell, column in self._copied.items()
        }
        cells["group"] = self._groups[chunk].tolist()
        cells["rescored_from"] = rows["example_id"].to_pylist()
        cells |= {cell: _with_nones(values[chunk]) for cell, values in self._numbers.items()}
        cells["correct"] = [None if mark is None else mark > 0 for mark in _with_nones(self._marks[chunk])]
        for cell, values in self._extras.items():
            cells[cell] = [_content(*one) if isinstance(one, list | tuple) else one for one in values[chunk]]
        cells |= self._from_dataset(rows, cells)
        shared: dict[str, Any] = {"from_dataset": self._stored_once, "roles": self._roles}
        pairs = zip(rows.select(_IDENTITY).to_pylist(), zip(*cells.values(), strict=True), strict=True)
        return [Example(**identity, **shared, cells=dict(zip(cells, row, strict=True))) for identity, row in pairs]

    def _from_dataset(self, rows: pa.Table, cells: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
        def cell_of(value: Any) -> Any:
            return value if isinstance(value, Content | int | float | None) else content_of(value, self._redact)

        if not self._supplied:
            return {}
        values = self._arguments.from_dataset(
            rows, {name: cells.get(cell, []) for name, cell in self._supplied.items()}
        )
        return {cell: list(map(cell_of, values[name])) for name, cell in self._supplied.items()}


def _content(text: str, structure: str | None) -> Content:
    return Content(text) if structure is None else unpack(text, structure)[0]


def _with_nones(values: np.ndarray) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]


def _group_numbers(rollouts: StoredRollouts) -> np.ndarray:
    """The old ones, unless a resume under an earlier release used some twice, or there are none."""
    firsts = rollouts.table.select(["split", "evaluation", "group_number"]).take(starts_of(rollouts.group))
    are_unique = len(firsts.group_by(firsts.column_names).aggregate([])) == len(firsts)
    return rollouts["group_number"] if are_unique and not firsts["group_number"].null_count else rollouts.group
