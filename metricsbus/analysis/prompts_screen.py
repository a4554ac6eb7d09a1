"""What ``metricsbus prompts`` prints."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from metricsbus.analysis import prompts
from metricsbus.analysis.text import WIDTH, counted, distinct_excerpts, excerpt, number, safe, table
from metricsbus.reader import Examples

#: The columns of the summary. The first four also get a list each.
_SUMMARISED = ("never", "always", "newly", "no-longer", "sometimes", "unscored")
#: A group with one outcome throughout says nothing about which answer is right, so these are listed by default.
_UNVARIED = ("never", "always")
_NO_TEXT = "(text not kept)"
_ROWS, _PAIRS = 5, 10


@dataclass(frozen=True)
class Screen:
    lines: list[str]
    #: The prompts for a written list, and what they are: ``never solved in train``.
    listed: list[str]
    description: str


def overview(examples: Examples, split: str | None, statuses: Sequence[str] | None, limit: int | None) -> Screen:
    splits = examples.splits()
    split = splits[0] if split is None else split
    if split not in splits:
        raise ValueError(f"{examples.run.name} has no split {split!r}. It has: {safe(', '.join(splits))}.")
    verdicts = prompts.verdicts(examples)
    if not pc.any(pc.greater(verdicts["judged"], 0)).as_py():
        raise ValueError(
            f"no example of {examples.run.name} is marked right or wrong, as those of GRPO and DPO are. "
            'Read them with load_run(path, "examples").'
        )
    if examples.run.kind == "pairs" and statuses is None:
        pairs = prompts.disputed_pairs(examples, split)
        shown = pairs.slice(0, limit or _PAIRS).to_pylist()
        lines = _pairs(examples, split, shown, len(pairs))
        lines = _summary(examples, verdicts, splits) + lines
        return Screen(lines, [pair["prompt_id"] for pair in shown if pair["prompt_id"]], "those of the pairs above")

    own = verdicts.filter(pc.field("split") == split)
    sections = {status: own.filter(pc.field("status") == status) for status in statuses or _SUMMARISED[:4]}
    lines = _sections(examples, split, sections, limit or _ROWS)
    lines = _summary(examples, verdicts, splits) + lines
    listed = list(dict.fromkeys(statuses or _UNVARIED))
    description = " or ".join(prompts.wording(status, examples) for status in listed)
    ids = [prompt_id for status in listed for prompt_id in sections[status]["prompt_id"].to_pylist()]
    return Screen(lines, ids, f"{description} in {safe(split)}")


def _summary(examples: Examples, verdicts: pa.Table, splits: Sequence[str]) -> list[str]:
    sums = [("attempts", "sum"), ("right", "sum"), ("judged", "sum"), ("prompt_id", "count")]
    totals = verdicts.group_by(["split", "status"]).aggregate(sums).to_pylist()
    statuses = [one for one in _SUMMARISED if one != "unscored" or any(row["status"] == one for row in totals)]
    rows = [["split", "prompts", "attempts", "right", *statuses]]
    for split in splits:
        own = [row for row in totals if row["split"] == split]
        counts = {row["status"]: row["prompt_id_count"] for row in own}
        attempts, right, judged = (sum(row[f"{name}_sum"] for row in own) for name in ("attempts", "right", "judged"))
        cells = [f"{sum(counts.values()):,}", f"{attempts:,}", f"{right / judged:.1%}" if judged else "-"]
        rows.append([split, *cells, *(f"{counts.get(status, 0):,}" for status in statuses)])
    title, deciding = safe(examples.run.name), examples.run.correct.function
    if examples.run.kind == "pairs":
        title += ": an attempt is right if the model prefers the chosen answer."
    elif not examples.right_is_defined:
        what = "total reward" if deciding is None else f"reward {safe(deciding)}"
        title += (
            f": nothing defines a right answer here. These counts only say whether the {what} was above 0, so drop no "
            "prompts by them. To say what is right, use MetricsBus(correct=...) or import --correct."
        )
    elif deciding:
        title += f": an attempt is right if the reward {safe(deciding)} is above 0."
    else:
        title += ": an attempt is right if its total reward is above 0, unless the run gave a function for that."
    return [title, *map(safe, examples.run.gaps()), "", *table(rows, right=range(1, len(rows[0])))]


def _sections(examples: Examples, split: str, sections: dict[str, pa.Table], limit: int) -> list[str]:
    shown = {status: rows.slice(0, limit).to_pylist() for status, rows in sections.items()}
    every = [row for rows in shown.values() for row in rows]
    others = examples.table("SELECT min(example_id) AS id FROM examples GROUP BY prompt_id ORDER BY id LIMIT 8")["id"]
    found = examples.texts(["prompt"], [*(row["example_id"] for row in every), *others.to_pylist()])
    texts = {example_id: _kept(cells["prompt"]) for example_id, cells in found.items()}
    histories = prompts.histories(examples, split, [row["prompt_id"] for row in every])
    lines = []
    for status, rows in shown.items():
        if not rows:
            continue
        cells = [["id", "right", "by step", "prompt"]]
        for row in rows:
            cells.append([row["prompt_id"], f"{row['right']}/{row['judged']}", _history(histories[row["prompt_id"]])])
        room = WIDTH - 8 - sum(max(len(line[column]) for line in cells) for column in range(3))
        shown_texts = distinct_excerpts([texts[row["example_id"]] for row in rows], room, texts.values())
        for line, text in zip(cells[1:], shown_texts, strict=True):
            line.append(text)
        title = f"{prompts.wording(status, examples).capitalize()} in {safe(split)}"
        lines += ["", f"{title}: {_some_of(len(rows), len(sections[status]), 'prompt')}", *table(cells, right=[1])]
    return lines


def _history(rounds: Sequence[dict[str, Any]]) -> str:
    """The first and the last round, and between them the best, which is what a prompt that is no longer solved lost."""
    if not rounds:
        return "-"
    best = max(range(len(rounds)), key=lambda place: rounds[place]["right"] / rounds[place]["judged"])
    places, parts = sorted({0, best, len(rounds) - 1}) if len(rounds) > 3 else range(len(rounds)), []
    for before, place in zip([-1, *places], places, strict=False):
        parts += [".."] * (place > before + 1) + ["{step}:{right}/{judged}".format_map(rounds[place])]
    return " ".join(parts)


def _pairs(examples: Examples, split: str, shown: Sequence[dict[str, Any]], count: int) -> list[str]:
    if not shown:
        return ["", f"No pair in {safe(split)} had a margin below 0 when it was last seen."]
    sides = ("prompt", "chosen", "rejected")
    texts = examples.texts(sides, [pair["example_id"] for pair in shown])
    some = _some_of(len(shown), count, "pair")
    lines = ["", f"Where the model prefers the rejected answer in {safe(split)}, lowest last margin first: {some}"]
    ordered = [texts[pair["example_id"]] for pair in shown]
    short = distinct_excerpts([cells["prompt"] or "" for cells in ordered], WIDTH - 14)
    for cells, prompt in zip(ordered, short, strict=True):
        cells["prompt"] = cells["prompt"] and prompt
    for pair in shown:
        row = "" if pair["dataset_row"] is None else f", dataset row {pair['dataset_row']}"
        margin = f"margin {number(pair['margin'])} at step {pair['step']}"
        lines += ["", f"  {pair['prompt_id']}{row}: {margin}, right {pair['right']}/{pair['attempts']}"]
        lines += table([[side, text] for side, text in texts[pair["example_id"]].items() if text is not None], indent=4)
    return lines


def one_prompt(examples: Examples, prompt_id: str, split: str | None) -> list[str]:
    """A prompt and every attempt at it, in one split or in all."""
    attempts = [row for row in prompts.attempts_at(examples, prompt_id) if split in (None, row["split"])]
    if not attempts:
        raise ValueError(f"{examples.run.name} has no prompt with the id {prompt_id!r} in {split or 'any split'}.")
    score, answers = ("margin", ["chosen", "rejected"]) if examples.run.kind == "pairs" else ("reward", ["completion"])
    rows = [["split", "step", score, "right", *answers]]
    for attempt in attempts:
        outcome = "-" if attempt["correct"] is None else "yes" if attempt["correct"] else "no"
        numbers = [attempt["split"], str(attempt["step"]), number(attempt[score]), outcome]
        rows.append(numbers + [_kept(attempt[answer]) for answer in answers])
    text = next((attempt["prompt"] for attempt in attempts if attempt["prompt"] is not None), None)
    return [excerpt(_kept(text), 5 * WIDTH), *map(safe, examples.run.gaps()), "", *table(rows, right=[1, 2])]


def _kept(text: str | None) -> str:
    return _NO_TEXT if text is None else text


def _some_of(shown: int, count: int, noun: str) -> str:
    return counted(count, noun) if shown == count else f"{shown} of {counted(count, noun)}"
