"""What ``metricsbus compare`` prints."""

import json
from collections.abc import Mapping
from typing import Any

from metricsbus.analysis.text import WIDTH, counted, excerpt, number, safe, table

_SLICES, _SETTINGS = 10, 20

Result = Mapping[str, Any]


def lines_of(result: Result) -> list[str]:
    sections = [_difference(result), _slices(result), _flipped(result, True), _flipped(result, False), _config(result)]
    sections.append([safe(note) for note in result["notes"]])
    return [line for section in sections if section for line in ["", *section]][1:]


def _bounds(row: Result) -> str:
    return "-" if row["low"] is None else f"{number(row['low'], signed=True)} to {number(row['high'], signed=True)}"


def _difference(result: Result) -> list[str]:
    a, b, count = result["a"], result["b"], result["prompts"]
    sides = [[name, side["run"], f"step {side['step']}", number(side["mean"])] for name, side in (("A", a), ("B", b))]
    difference = f"B minus A is {number(result['difference'], signed=True)}"
    if result["low"] is not None:
        difference += f", with a 95% interval of {_bounds(result)}"
        difference += ", which includes 0" if result["low"] <= 0 <= result["high"] else ""
    same = count - result["better"] - result["worse"]
    unmatched = f"Left out, with no match: {counted(a['unmatched'], 'prompt')} of A and {b['unmatched']:,} of B."
    return [
        f"{safe(result['metric'])} in {safe(result['split'])}, over {counted(count, 'prompt')} that both have",
        *table(sides, right=[3]),
        "",
        f"{difference}.",
        f"B is better on {counted(result['better'], 'prompt')}, worse on {result['worse']:,} and the same on {same:,}.",
        unmatched if a["unmatched"] or b["unmatched"] else "Every prompt has a match.",
    ]


def _slices(result: Result) -> list[str]:
    slices = result["slices"]
    moved = [row for row in slices if row["moved"]]
    if not moved:
        return [f"Of {counted(len(slices), 'slice')}, none moved by more than chance."] if slices else []
    rows = [
        [row["slice"], f"{row['prompts']:,}", number(row["difference"], signed=True), _bounds(row)] for row in moved
    ]
    shown = table([["slice", "prompts", "difference", "95% interval"], *rows[:_SLICES]], right=[1, 2])
    return [f"Slices that moved: {len(moved):,} of {len(slices):,}", *shown, *_more(len(moved) - _SLICES)]


def _flipped(result: Result, better: bool) -> list[str]:
    lines = []
    for row in result["flipped"]:
        if row["better"] == better:
            lines.append(f"  {row['prompt_id']}  {excerpt(row['prompt'] or '(text not kept)', WIDTH - 20)}")
            sides = [[name.upper(), number(row[name]["value"]), row[name]["answer"] or ""] for name in "ab"]
            lines += table(sides, right=[1], indent=4)
    title = f"Largest changes for the {'better' if better else 'worse'}, with each side's mean and one of its answers"
    return [title, *lines] if lines else []


def _config(result: Result) -> list[str]:
    rows = [[row["key"], *(json.dumps(row[name], ensure_ascii=False) for name in "ab")] for row in result["config"]]
    if not rows:
        return ["The configs are the same."]
    return ["The configs differ", *table([["setting", "A", "B"], *rows[:_SETTINGS]]), *_more(len(rows) - _SETTINGS)]


def _more(count: int) -> list[str]:
    return [f"  and {count:,} more, which --json lists"] if count > 0 else []
