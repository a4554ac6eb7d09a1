"""What ``metricsbus rescore`` prints."""

import shlex
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from metricsbus.analysis.text import WIDTH, counted, excerpt, number, safe, table

Result = Mapping[str, Any]


def screen_of(result: Result) -> str:
    sections = [
        _rewards(result),
        _groups(result),
        _completions("gain", result["gains"]),
        _completions("lose", result["losses"]),
        _findings(result),
        _problems(result),
        [line for note in result["notes"] for line in textwrap.wrap(safe(note), WIDTH)],
        [f"Next: metricsbus explain {safe(shlex.quote(result['output']))}"],
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _rewards(result: Result) -> list[str]:
    def change(row: Result, field: str, spelled: Any) -> str:
        return " -> ".join(spelled(row[side][field]) for side in ("before", "after") if row[side] is not None)

    rows = [["reward", "weight", "mean", ""]]
    for row in result["rewards"]:
        what = "dropped" if row["after"] is None else "scored now" if row["called"] else "kept"
        if row["after"] and row["after"]["missing"]:
            what += f", with no score for {counted(row['after']['missing'], 'completion')}"
        rows.append([row["name"], change(row, "weight", "{:g}".format), change(row, "mean", number), what])
    count = counted(result["of"], "completion")
    if result["completions"] < result["of"]:
        count = f"{result['completions']:,} of the {count}"
    return [safe(f"Rescored {count} of {result['run']}, into {result['output']}."), *table(rows)]


def _groups(result: Result) -> list[str]:
    fields = ("groups", "ranked_differently", "gained_signal", "lost_signal", "without_signal")
    rows = [["split", "groups", "ranked differently", "gain a signal", "lose it", "have none now", "mean total"]]
    for row in result["splits"]:
        rows.append(
            [row["split"], *(f"{row[name]:,}" for name in fields), f"{number(row['before'])} -> {number(row['after'])}"]
        )
    lines = [
        f"{result['ranked_differently']:,} of {counted(result['groups'], 'group')} are ranked differently. "
        "A group has a signal if its rewards are not all alike.",
        *table(rows, right=range(1, 6)),
    ]
    before, after = result["wrong_over_right"].values()
    if before is not None and after is not None and (before or after):
        lines.append(
            f"A wrong answer outranks a right one of its group in {after:.1%} of such pairs; it was {before:.1%}."
        )
    return lines


def _completions(way: str, rows: Iterable[Result]) -> list[str]:
    lines = []
    for row in rows:
        advantage = " -> ".join(number(row[side]["advantage"], signed=True) for side in ("before", "after"))
        reward = " -> ".join(number(row[side]["reward"]) for side in ("before", "after"))
        where = f"{safe(row['split'])} step {row['step']}, prompt {row['prompt_id']}"
        lines.append(f"  advantage {advantage}, reward {reward}, {where}")
        if row["completion"] is not None:
            lines += [
                f"    prompt      {row['excerpt'] or ''}",
                f"    completion  {excerpt(row['completion'], WIDTH - 16)}",
            ]
    return [f"Completions that {way} most", *lines] if lines else []


def _findings(result: Result) -> list[str]:
    rows = []
    for state, found in result["findings"].items():
        for one in found:
            where = f", where {one['slice']['column']} is {one['slice']['value']}" if one["slice"] else ""
            pays = "paid" if state == "gone" else "pays"
            rows.append([state, f"{one['reward'] or 'the total'} {pays} for: {one['pattern']}{where}"])
    lines = ["Findings of explain", *table(rows)] if rows else []
    if not result["enough_for_findings"]:
        return [*lines, "Too few prompts have a signal, before or after, for explain to say what is paid for."]
    return lines or ["explain finds no paid pattern, before or after."]


def _problems(result: Result) -> list[str]:
    indent, lines = " " * 13, []
    for state, found in result["problems"].items():
        for one in found:
            line = f"{one['name']}: {safe(one['message'])}"
            lines += textwrap.wrap(
                line, WIDTH, initial_indent=f"  {state}".ljust(len(indent)), subsequent_indent=indent
            )
    return ["Problems of check", *lines] if lines else ["check finds no problem, before or after."]
