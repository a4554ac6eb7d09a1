"""Turns the rows of TRL's or verl's files into a run's examples and logs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from metricsbus.analysis.importing.advantages import advantages_of, are_one_group, follow_totals
from metricsbus.analysis.importing.files import TRL, Batch, Format, Row, find_files, read_batches
from metricsbus.analysis.importing.logs import log_of
from metricsbus.analysis.importing.rewards import Rewards, choose_rewards, is_finite, number_in, survey
from metricsbus.common.entry import Entry, Example
from metricsbus.reader import find_record
from metricsbus.store.write_run import write_run
from metricsbus.text.content import content_of, conversation_counts, is_chat, prompt_id
from metricsbus.text.redaction import Redactor

#: Analysis reads a meaning into these cells, so a file's column of the same name is stored as ``imported/<name>``.
_OUR_CELLS = {"prompt", "completion", "group", "reward", "correct", "margin", "tokens", *conversation_counts("")}


@dataclass
class Imported:
    """What an import found, and what it had to decide."""

    kind: Format
    rewards: Rewards
    has_advantages: bool
    #: For each column that would be a reward if all of its values were numbers, a sentence on the first that is not.
    passed_over: list[str]
    steps: int = 0
    groups: int = 0
    completions: int = 0
    #: The completions without a finite total reward.
    unscored: int = 0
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
    if _holds_a_run(output):
        raise FileExistsError(f"{output} holds a run already; choose another --output.")
    kind, files = find_files(source)
    columns = survey(kind, read_batches(kind, files))
    passed_over = [] if rewards else [columns.others[name] for name in columns.mixed if name not in kind.labels]
    found = Imported(kind, choose_rewards(kind, columns, rewards, correct), "advantage" in columns.numbers, passed_over)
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


def _holds_a_run(folder: Path) -> bool:
    try:
        find_record(folder)
    except FileNotFoundError:
        return False
    return True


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
            groups = [
                self._group(batch.step, prompt, part)
                for prompt, rows in by_prompt.items()
                for part in (self._by_advantages(rows) if found.has_advantages else [rows])
            ]
            self._logs.append(log_of(groups, found.rewards.weights, batch.file.stat().st_mtime))
            found.steps += 1
            found.completions += len(batch.rows)
            yield from (example for group in groups for example in group)

    def _by_advantages(self, rows: list[Row]) -> list[list[Row]]:
        """One prompt's rows as the largest equal groups that agree with their advantages.

        A batch holds several groups of one prompt if the data repeats it, or if only its pictures differ.
        """
        pairs = [(self._found.rewards.total_of(row), number_in(row, "advantage")) for row in rows]
        if not follow_totals(pairs):
            for size in [size for size in range(len(rows) // 2, 1, -1) if len(rows) % size == 0]:
                starts = range(0, len(rows), size)
                if all(are_one_group(pairs[start : start + size]) for start in starts):
                    return [rows[start : start + size] for start in starts]
            self._found.contradictions += 1
        return [rows]

    def _group(self, step: int, prompt: str, rows: Sequence[Row]) -> list[Example]:
        found = self._found
        totals = [found.rewards.total_of(row) for row in rows]
        advantages = [number_in(row, "advantage") for row in rows] if found.has_advantages else advantages_of(totals)
        found.unscored += sum(not is_finite(total) for total in totals)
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
