"""Writes the report: the viewer's page with its answers inside, as one HTML file that needs nothing else."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from metricsbus.reader import Run
from metricsbus.store import folder as names
from metricsbus.viewer import html, rescored
from metricsbus.viewer.comparison import choices, comparison
from metricsbus.viewer.findings import findings_of, linked_findings
from metricsbus.viewer.packs import pack, pack_table
from metricsbus.viewer.prompts import PAGE
from metricsbus.viewer.run_data import RunData, open_runs

#: The pages of prompts that are held for each split, besides the first page of each status.
MAX_PROMPT_PAGES = 50
#: With more runs or settings than this, each is compared with the first only.
_ALL_PAIRS = 4
#: A comparison is held for these metrics, and for each reward function.
_HELD_METRICS = ("reward", "correct", "accuracy", "margin", "loss")


class Contents:
    """What page/data/file.js reads. Each part is a script element that holds packed JSON."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._answers: list[tuple[str, dict[str, Any], str]] = []
        self._packs: list[dict[str, Any]] = []

    def _store(self, packed: str) -> str:
        self._parts.append(packed)
        return f"part{len(self._parts) - 1}"

    def answer(self, question: str, value: Any, /, **details: Any) -> None:
        self._answers.append((question, details, self._store(pack(value))))

    def add_rows(self, rows: str, tokens: str | None, **place: Any) -> None:
        self._packs.append(place | {"rows": self._store(rows), "tokens": tokens and self._store(tokens)})

    def markup(self) -> str:
        parts = {f"part{number}": text for number, text in enumerate(self._parts)}
        parts["contents"] = pack({"answers": self._answers, "packs": self._packs})
        return "\n".join(f'<script type="text/plain" id="{name}">{text}</script>' for name, text in parts.items())


def write_report(runs: Sequence[str | os.PathLike[str]], output: Path) -> Path:
    """Overlay the runs, each an ``output_dir`` or its ``metricsbus`` folder, in the file ``output``."""
    opened, output = open_runs(runs), Path(output)
    if output.is_dir():
        raise IsADirectoryError(f"{output} is a folder; give the name of a file, such as {output / 'report.html'}.")
    kept = (names.METRICS, names.SAMPLES, names.MANIFEST)
    if output.resolve() in {run.folder / name for run in opened for name in kept}:
        raise ValueError(f"{output} is the run's record; write the report to another file.")
    page = report_page(opened)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page, encoding="utf-8")
    return output


def report_page(opened: Sequence[RunData], share: float = 1.0) -> str:
    """It spends this ``share`` of the budgets for rows and token views."""
    html.plotly_source()  # fails now, not after the work, if Plotly is missing

    contents, compared = Contents(), {}
    contents.answer("runs", [""] * len(opened))  # a stamp for each run, which in a file never changes
    for index, run in enumerate(opened):
        summary = run.summary()
        _add_charts(contents, index, run, summary)
        findings = findings_of(run.folder)
        contents.answer("findings", findings, run=index)
        summary["tables"] = _tables_to_hold(run, summary["tables"])
        for name in summary["tables"]:
            patterns = linked_findings(findings) if name == "examples" else []
            summary["notes"] += _add_table(
                contents, index, run, name, patterns, share / len(opened) / len(summary["tables"])
            )
        if "examples" in summary["tables"]:
            summary["notes"] += _add_prompts(contents, index, run)
            compared[index] = summary
        contents.answer("summary", summary, run=index)
    pairs = _pairs(compared)
    contents.answer("pairs", pairs)
    for a, b in pairs:
        _add_comparisons(contents, opened, a, b)
    return html.page(data=contents.markup())


def _add_charts(contents: Contents, index: int, run: RunData, summary: dict[str, Any]) -> None:
    for chart in summary["charts"]:
        contents.answer("curves", run.curves(chart["key"]), run=index, key=chart["key"])
    for chart in summary["slices"]:
        key, column = chart["key"], chart["column"]
        contents.answer("curves", run.curves(key, column), run=index, key=key, column=column)
    for histogram in summary["histograms"]:
        contents.answer("histograms", run.histograms(**histogram), run=index, **histogram)


def _tables_to_hold(run: RunData, tables: list[str]) -> list[str]:
    """Sampled rows repeat the examples, unless those lack their text or the run's first steps."""
    if len(tables) < 2:
        return tables
    has_text = bool(run.table("examples").structures)
    return ["examples"] if has_text and not Run(run.folder).gaps() else tables


def _add_table(contents: Contents, index: int, run: RunData, name: str, patterns: Any, share: float) -> list[str]:
    packs, notes = pack_table(run, name, patterns, share)
    for one in packs:
        contents.add_rows(one.rows, one.tokens, run=index, table=name, split=one.split, step=one.step)
    held = {(one.split, one.step): one.count for one in packs}
    table = run.table(name).describe()
    steps = [row | {"held": held.get((row["split"], row["step"]), 0)} for row in table["steps"]]
    contents.answer("table", table | {"steps": steps}, run=index, table=name)
    rows, total = sum(held.values()), sum(row["count"] for row in steps)
    if rows == total and not notes:
        return []
    noun = "sampled rows" if name == "samples" else name
    return [
        f"This file holds {rows:,} of {total:,} {noun}, from {len(held):,} of {len(steps):,} steps: those of alerts, "
        "and others evenly spaced.",
        *notes,
    ]


def _add_prompts(contents: Contents, index: int, run: RunData) -> list[str]:
    notes = []
    for split in run.table("examples").describe()["splits"]:
        overview = run.prompt_map(split).overview()
        contents.answer("prompt_map", overview, run=index, split=split)
        pages = range(0, overview["total"], PAGE)
        firsts = {status["start"] // PAGE * PAGE for status in overview["statuses"]}
        held = firsts.union(pages[:: math.ceil(len(pages) / MAX_PROMPT_PAGES) or 1], [0])
        for offset in held:
            contents.answer("prompts", run.prompts(split, offset), run=index, split=split, offset=offset)
        if len(held) < len(pages):
            notes.append(f"It lists {len(held):,} of the {len(pages):,} pages of {split} prompts.")
    return notes


def _pairs(summaries: Mapping[int, Mapping[str, Any]]) -> list[tuple[list[int], list[int]]]:
    """Each run with itself, the settings with each other if either has several seeds, and the runs with each other."""
    by_setting = defaultdict(list)
    for run, summary in summaries.items():
        by_setting[summary["setting"]].append(run)

    def with_each_other(sides: list[list[int]]) -> list[tuple[list[int], list[int]]]:
        return list(combinations(sides, 2)) if len(sides) <= _ALL_PAIRS else [(sides[0], one) for one in sides[1:]]

    runs = [[run] for run in summaries]
    of_seeds = [(a, b) for a, b in with_each_other(list(by_setting.values())) if len(a) + len(b) > 2]
    return [*((run, run) for run in runs), *of_seeds, *with_each_other(runs)]


def _add_comparisons(contents: Contents, opened: Sequence[RunData], a: list[int], b: list[int]) -> None:
    """Training steps are slow to compare, so they are held only where they are the default."""
    side_a, side_b = [opened[run] for run in a], [opened[run] for run in b]
    offered = choices(side_a, side_b)
    offered["splits"][1:] = [split for split in offered["splits"][1:] if split != "train"]
    offered["metrics"] = [name for name in offered["metrics"] if name in _HELD_METRICS or name.startswith("rewards/")]
    contents.answer("choices", offered, a=a, b=b)
    for split in offered["splits"] or [None]:
        for metric in dict.fromkeys([offered["metric"], *offered["metrics"]]):
            contents.answer(
                "comparison", comparison(side_a, side_b, split, metric), a=a, b=b, split=split, metric=metric
            )
        if offered["areSameCompletions"]:
            tables = side_a[0].examples_table(), side_b[0].examples_table()
            page = rescored.page_of(*tables, rescored.matched(*tables, split), 0)
            contents.answer("rescored", page, a=a, b=b, split=split)
