"""What ``metricsbus compare`` prints."""

import json
from collections.abc import Mapping
from typing import Any

from metricsbus.analysis.text import counted, number, safe, table

_SLICES, _SETTINGS = 10, 20

Result = Mapping[str, Any]


def screen_of(result: Result) -> str:
    sections = [
        _sides(result),
        _difference(result),
        _rewards(result),
        _slices(result),
        _flipped(result, True),
        _flipped(result, False),
        _config(result),
        *(_within(name, result[name.lower()]) for name in "AB"),
        [safe(note) for note in result["notes"] if note not in result["warnings"]],
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _bounds(row: Result) -> str:
    return "-" if row["low"] is None else f"{number(row['low'], signed=True)} to {number(row['high'], signed=True)}"


def _sides(result: Result) -> list[str]:
    has_seeds = len(result["a"]["runs"]) + len(result["b"]["runs"]) > 2
    rows = []
    for name in "AB":
        side = result[name.lower()]
        for count, run in enumerate(side["runs"], 1):
            label = name if len(side["runs"]) == 1 else f"{name}{count}"
            seed = f", seed {run['seed']}" if has_seeds and run["seed"] is not None else ""
            rows.append([label, run["run"], f"step {run['step']}{seed}", number(run["mean"])])
        if len(side["runs"]) > 1:
            rows.append([name, f"mean of {counted(len(side['runs']), 'run')}", "", number(side["mean"])])
    prompts = f"{counted(result['prompts'], 'prompt')} that {'all runs' if has_seeds else 'both'} have"
    return [f"{safe(result['metric'])} in {safe(result['split'])}, over {prompts}", *table(rows, right=[3])]


def _difference(result: Result) -> list[str]:
    a, b = result["a"], result["b"]
    difference = f"B minus A is {number(result['difference'], signed=True)}"
    if result["low"] is not None:
        difference += f", with a 95% interval of {_bounds(result)}"
        difference += ", which includes 0" if result["low"] <= 0 <= result["high"] else ""
    same = result["prompts"] - result["better"] - result["worse"]
    comparable = all(row["comparable"] for row in result["rewards"] if row["metric"] == result["metric"])
    up, down = ("better", "worse") if comparable else ("higher", "lower")
    unmatched = f"Left out, with no match: {counted(a['unmatched'], 'prompt')} of A and {b['unmatched']:,} of B."
    return [
        f"{difference}.",
        *(f"Warning: {safe(warning)}" for warning in result["warnings"]),
        f"B is {up} on {counted(result['better'], 'prompt')}, {down} on {result['worse']:,} and the same on {same:,}.",
        unmatched if a["unmatched"] or b["unmatched"] else "Every prompt has a match.",
    ]


def _rewards(result: Result) -> list[str]:
    if len({(row["a"], row["b"]) for row in result["rewards"]}) < 2:  # one function, which is the total
        return []
    rows = [["", "A", "B", "B minus A", "95% interval", ""]]
    for row in result["rewards"]:
        name = "total reward" if row["metric"] == "reward" else row["metric"]
        if not row["prompts"]:
            remark = "only one side has it" if (row["a"] is None) != (row["b"] is None) else "no prompt in common"
        elif not row["comparable"]:
            remark = "not comparable"
        else:
            remark = f"over {counted(row['prompts'], 'prompt')}" if row["prompts"] < result["prompts"] else ""
        difference = number(row["difference"], signed=True)
        rows.append([name, number(row["a"]), number(row["b"]), difference, _bounds(row), remark])
    return ["The total, and each reward before its weight", *table(rows, right=[1, 2, 3])]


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
            lines.append(f"  {row['prompt_id']}  {row['excerpt'] or '(text not kept)'}")
            sides = [[name.upper(), number(row[name]["value"]), row[name]["answer"] or ""] for name in "ab"]
            lines += table(sides, right=[1], indent=4)
    title = f"Largest changes for the {'better' if better else 'worse'}, with each side's mean and one of its answers"
    return [title, *lines] if lines else []


def _config(result: Result) -> list[str]:
    rows = [[row["key"], *(json.dumps(row[name], ensure_ascii=False) for name in "ab")] for row in result["config"]]
    if not rows:
        has_seeds = len(result["a"]["runs"]) + len(result["b"]["runs"]) > 2
        return ["A and B have the same configs, seeds aside." if has_seeds else "The configs are the same."]
    return ["The configs differ", *table([["setting", "A", "B"], *rows[:_SETTINGS]]), *_more(len(rows) - _SETTINGS)]


def _within(name: str, side: Result) -> list[str]:
    rows = [[row["key"], json.dumps(row["values"], ensure_ascii=False)[1:-1]] for row in side["differ_in"]]
    if not rows:
        return []
    return [f"The runs of {name} differ", *table(rows[:_SETTINGS]), *_more(len(rows) - _SETTINGS)]


def _more(count: int) -> list[str]:
    return [f"  and {count:,} more, which --json lists"] if count > 0 else []
