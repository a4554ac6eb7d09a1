"""The numbers of a run's completions, without their text, and the choice of those to score again."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metricsbus.analysis.text import counted, safe
from metricsbus.reader import Examples
from metricsbus.reader.view import quoted
from metricsbus.text.redaction import REDACTED


@dataclass(frozen=True)
class StoredRollouts:
    """A row for each completion, in the order generated. The rows of a group are together, as are those of a batch.

    The columns are those that :func:`read_rollouts` selects.
    """

    table: pa.Table

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, column: str) -> np.ndarray:
        """A missing number is NaN."""
        return self.table[column].to_numpy()

    @cached_property
    def group(self) -> np.ndarray:
        """Each row's group, counted from 0."""
        return runs_in(self["group_key"])

    @cached_property
    def batch(self) -> np.ndarray:
        """Each row's generation batch, counted from 0."""
        return runs_in(self["batch_key"])

    @property
    def groups(self) -> int:
        return int(self.group[-1]) + 1 if len(self) else 0

    def in_split(self, split: str) -> np.ndarray:
        return np.asarray(pc.equal(self.table["split"], split))

    def any_in_group(self, flags: np.ndarray) -> np.ndarray:
        """For each row, whether any row of its group has the flag."""
        return (np.bincount(self.group, flags) > 0)[self.group]

    def where(self, kept: np.ndarray) -> "StoredRollouts":
        return self if kept.all() else StoredRollouts(self.table.filter(kept))


def runs_in(keys: np.ndarray) -> np.ndarray:
    """Numbers the runs of equal keys: 7, 7, 3, 7 gives 0, 0, 1, 2."""
    return np.cumsum(np.diff(keys, prepend=keys[:1]) != 0)


def starts_of(numbers: np.ndarray) -> np.ndarray:
    """The first row of each run of equal numbers."""
    return np.flatnonzero(np.diff(numbers, prepend=numbers[:1] - 1))


def read_rollouts(examples: Examples, groups_per_batch: tuple[int | None, int | None]) -> StoredRollouts:
    """``groups_per_batch`` is for training and for evaluations. Where it is unknown, a batch is a step's groups."""
    joins, sizes, redactions = [], ["0"], ["false"]
    for number, column in enumerate(examples.columns.values()):
        if column.hash:
            joins.append(f"LEFT JOIN dataset_texts AS t{number} ON t{number}.hash = examples.{quoted(column.hash)}")
            size, is_redacted = f"t{number}.size", f"t{number}.is_redacted"
        elif column.structure:
            text = f"examples.{quoted(column.name)}"
            size, is_redacted = f"strlen({text})", f"contains({text}, $redacted)"
        else:
            continue
        sizes.append(f"coalesce({size}, 0)")
        if column.cell in ("prompt", "completion") or column.role == "dataset":
            redactions.append(f"coalesce({is_redacted}, false)")
    prompt = examples.columns.get("prompt")
    has_prompt = f"{quoted(prompt.hash)} IN (SELECT hash FROM dataset_texts)" if prompt and prompt.hash else None
    has_text = [has_prompt or f"{examples.text('prompt')} IS NOT NULL", f"{examples.text('completion')} IS NOT NULL"]
    numbers = {cell: examples.our_number(cell) for cell in ("reward", "advantage", "correct", "length", "kl")}
    for number, name in enumerate(examples.run.rewards):
        numbers[f"stored_{number}"] = f"try_cast({examples.text(f'rewards/{name}')} AS DOUBLE)"
    query = f"""
        WITH dataset_texts AS (
            SELECT hash, max(strlen(text)) AS size, bool_or(contains(text, $redacted)) AS is_redacted
            FROM texts GROUP BY hash
        ), completions AS MATERIALIZED (
            SELECT example_id, split, evaluation, step, prompt_id, dataset_row, {examples.group} AS group_key,
                {examples.text("slice")} AS slice,
                {examples.our_number("group")}::BIGINT AS group_number, {" + ".join(sizes)} AS text_bytes,
                {" OR ".join(redactions)} AS is_redacted, coalesce({" AND ".join(has_text)}, false) AS has_text,
                {", ".join(f"{sql} AS {name}" for name, sql in numbers.items())}
            FROM examples {" ".join(joins)}
        ), groups AS (
            SELECT group_key, min(split) AS split, min(evaluation) AS evaluation, min(step) AS step,
                min(group_number) AS group_number, min(example_id) AS first_id,
                split_part(min(example_id), '-', 1) AS attempt
            FROM completions GROUP BY group_key
        ), batched AS (
            SELECT *, hash(attempt, split, evaluation, coalesce(
                (row_number() OVER (PARTITION BY attempt, split, evaluation ORDER BY group_number, first_id) - 1)
                // if(split = 'train', $train::BIGINT, $evaluated::BIGINT), step
            )) AS batch_key FROM groups
        ), ordered AS (
            SELECT group_key, batch_key, first_id, min(step) OVER batch AS first_step,
                min(first_id) OVER batch AS batch_id, min(first_id) OVER (PARTITION BY split, evaluation) AS round_id
            FROM batched WINDOW batch AS (PARTITION BY batch_key)
        )
        SELECT completions.*, batch_key, first_step FROM completions JOIN ordered USING (group_key)
        ORDER BY first_step, split != 'train', round_id, batch_id, group_number, first_id, example_id
    """
    train, evaluated = groups_per_batch
    return StoredRollouts(examples.table(query, redacted=REDACTED, train=train, evaluated=evaluated))


def stored_rewards(rollouts: StoredRollouts, names: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """``names`` are those of the run's own rewards."""
    return {name: rollouts[f"stored_{number}"] for number, name in enumerate(names)}


def in_steps_and_split(rollouts: StoredRollouts, steps: str | int | range | None, split: str | None) -> StoredRollouts:
    """A batch stays whole: it belongs to the first step that used it."""
    if split is not None:
        if not (kept := rollouts.in_split(split)).any():
            known = ", ".join(rollouts.table["split"].unique().to_pylist())
            raise ValueError(f"the run has no split {split!r}. It has: {safe(known)}.")
        rollouts = rollouts.where(kept)
    if steps is None:
        return rollouts
    have, (first, last) = rollouts["first_step"], _step_range(steps)
    if not (kept := (have >= first) & (have <= last)).any():
        raise ValueError(f"no completions are from steps {steps}; they are from steps {have.min()} to {have.max()}.")
    return rollouts.where(kept)


def _step_range(steps: str | int | range) -> tuple[float, float]:
    if isinstance(steps, range) and steps.step == 1:
        return steps.start, steps.stop - 1
    if not (match := re.fullmatch(r"(\d*)([:-]?)(\d*)", str(steps))) or not (match[1] or match[3]):
        raise ValueError(f"steps are given as 20, 10:20, 10: or :20; got {steps!r}.")
    return int(match[1] or 0), float(match[3] or "inf") if match[2] else int(match[1])


def sample_of(rollouts: StoredRollouts, groups: int | None) -> StoredRollouts:
    """The draw is the same each time, and a larger sample holds a smaller one, so saved scores can be used again."""
    if groups is None:
        return rollouts
    if groups < 1:
        raise ValueError(f"a sample needs at least 1 group, got {counted(groups, 'group')}.")
    return rollouts.where((np.random.default_rng(0).permutation(rollouts.groups) < groups)[rollouts.group])
