"""Turns the rows of TRL's or verl's files into a run's examples and logs."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from metricsbus.analysis.importing.files import TRL, Batch, Format, Row, find_files, read_batches
from metricsbus.analysis.importing.logs import log_of
from metricsbus.analysis.importing.rewards import Rewards, choose_rewards, number_in, survey
from metricsbus.content import content_of, conversation_counts, is_chat, prompt_id
from metricsbus.entry import Entry, Example
from metricsbus.redaction import Redactor
from metricsbus.store.folder import FOLDER
from metricsbus.store.run import write_run

#: Keeps the advantage finite in a group with one reward throughout. It is verl's value.
_EPSILON = 1e-6
#: Analysis reads a meaning into these cells, so a file's column of the same name is stored as ``imported/<name>``.
_OUR_CELLS = {"prompt", "completion", "group", "reward", "correct", "turns", "tool_calls", "tool_errors", "margin"}


@dataclass
class Imported:
    """What an import found, and what it had to decide."""

    kind: Format
    rewards: Rewards
    has_advantages: bool
    steps: int = 0
    groups: int = 0
    completions: int = 0
    #: The steps that were left out because they repeat the rollouts of the step before.
    repeats: int = 0
    #: The groups whose advantages in the file do not follow from the total reward that we work out.
    contradictions: int = 0


def import_run(
    source: Path,
    output: Path,
    split: str = "train",
    rewards: Mapping[str, float | None] | None = None,
    correct: str | None = None,
) -> Imported:
    """``rewards`` names the reward columns, each with its weight or None. Writes a whole run or nothing."""
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", split):
        raise ValueError(
            f"a split's name may use only letters, digits and _.-, as in train or eval_math; got {split!r}."
        )
    if (output / FOLDER).exists():
        raise FileExistsError(f"{output} holds a run already; choose another --output.")
    kind, files = find_files(source)
    columns = survey(kind, read_batches(kind, files))
    found = Imported(kind, choose_rewards(kind, columns, rewards, correct), "advantage" in columns.numbers)
    config = {
        "trainer": f"{kind.trainer} (imported)",
        "method": "grpo",
        "keep": "text",
        "reward_weights": found.rewards.weights,
        "correct": found.rewards.correct,
    }
    converter = _Converter(found, split)
    write_run(output, config, converter.logs(), converter.examples(read_batches(kind, files)))
    return found


class _Converter:
    def __init__(self, found: Imported, split: str) -> None:
        self._found, self._split = found, split
        self._redact = Redactor()
        self._logs: list[Entry] = []

    def logs(self) -> Iterator[Entry]:
        """Those of the examples that have been read."""
        yield from sorted(self._logs, key=lambda entry: entry.step)

    def examples(self, batches: Iterable[Batch]) -> Iterator[Example]:
        found, previous = self._found, None
        for batch in batches:
            # TRL writes its last batch at every log, also while it trains on that batch again.
            if found.kind is TRL and self._split == "train" and batch.rows == previous:
                found.repeats += 1
                continue
            previous = batch.rows
            by_prompt = defaultdict(list)
            for row in batch.rows:
                by_prompt[prompt_id(row[found.kind.prompt])].append(row)
            groups = [self._group(batch.step, prompt, rows) for prompt, rows in by_prompt.items()]
            self._logs.append(log_of(groups, found.rewards.weights, batch.file.stat().st_mtime))
            found.steps += 1
            found.completions += len(batch.rows)
            yield from (example for group in groups for example in group)

    def _group(self, step: int, prompt: str, rows: Sequence[Row]) -> list[Example]:
        found = self._found
        totals = [found.rewards.total_of(row) for row in rows]
        if found.has_advantages:
            advantages = [number_in(row, "advantage") for row in rows]
            found.contradictions += _contradict(totals, advantages)
        else:
            advantages = _advantages(totals)
        shared = {"prompt": content_of(rows[0][found.kind.prompt], self._redact)}
        number, found.groups = found.groups, found.groups + 1
        return [
            Example(
                step=step,
                split=self._split,
                evaluation=None if self._split == "train" else str(step),
                prompt_id=prompt,
                cells=shared | self._cells(row, number, total, advantage),
                from_dataset=frozenset(shared),
            )
            for row, total, advantage in zip(rows, totals, advantages, strict=True)
        ]

    def _cells(self, row: Row, group: int, total: float | None, advantage: float | None) -> dict[str, Any]:
        kind, rewards = self._found.kind, self._found.rewards
        completion = row[kind.completion]
        cells: dict[str, Any] = {"completion": content_of(completion, self._redact, generated=True)}
        cells |= {"group": group, "reward": total}
        cells |= {f"rewards/{name}": number_in(row, name) for name in rewards.weights}
        cells |= {"advantage": advantage, "correct": rewards.is_right(row)}
        # verl flattens a conversation into one text, whose turns cannot be counted.
        if kind is TRL or is_chat(completion):
            cells |= conversation_counts(completion)
        used = {kind.prompt, kind.completion, "advantage", rewards.total, *rewards.weights}
        for name, value in row.items():
            if name not in used:
                is_plain = value is None or isinstance(value, int | float)
                stored = f"imported/{name}" if name in _OUR_CELLS or name.startswith("rewards/") else name
                cells[stored] = value if is_plain else content_of(value, self._redact)
        return cells


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _advantages(totals: Sequence[float | None]) -> list[float | None]:
    """GRPO's: the distance from the group's mean, in standard deviations."""
    scored = np.array([total for total in totals if _is_finite(total)])
    if len(set(scored)) < 2:
        return [0.0] * len(totals)
    mean, scale = float(scored.mean()), float(scored.std(ddof=1)) + _EPSILON
    return [(total - mean) / scale if total is not None and math.isfinite(total) else 0.0 for total in totals]


def _contradict(totals: Sequence[float | None], advantages: Sequence[float | None]) -> bool:
    """Whether a group's advantages fail to rise with its totals along a straight line."""
    pairs = np.array([pair for pair in zip(totals, advantages, strict=True) if all(map(_is_finite, pair))], dtype=float)
    if len(pairs) < 2:
        return False
    x, y = (pairs - pairs.mean(axis=0)).T
    if np.abs(x).max() < 1e-4 or np.abs(y).max() < 1e-4:  # one side has no spread, so the other must have next to none
        return bool(max(np.abs(x).max(), np.abs(y).max()) > 0.5)
    return bool(np.abs(x / np.abs(x).max() - y / np.abs(y).max()).max() > 0.01)
