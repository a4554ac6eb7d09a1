"""A verdict on a terminal."""

import textwrap
from collections.abc import Mapping
from typing import Any

_WIDTH = 120


def screen(result: Mapping[str, Any]) -> str:
    """All that ``metricsbus check`` prints."""
    step = "" if result["step"] is None else f", step {result['step']:,}"
    state = "" if result["state"] == "unknown" else f", {result['state']}"
    lines = [*_wrapped(f"{result['run']}{state}{step}", 0), "", *problem_lines(result), ""]
    if result["checked"]:
        lines += _wrapped(f"Checked: {', '.join(result['checked'])}.", 0)
    by_reason: dict[str, list[str]] = {}
    for skipped in result["skipped"]:
        by_reason.setdefault(skipped["reason"], []).append(skipped["name"])
    for reason, names in by_reason.items():
        lines += _wrapped(f"Not checked: {', '.join(names)}. {reason}", 0)
    for note in result["notes"]:
        lines += _wrapped(note, 0)
    return "\n".join(lines)


def problem_lines(result: Mapping[str, Any]) -> list[str]:
    """The problems alone, or one line to say that none was found."""
    lines: list[str] = []
    for number, problem in enumerate(result["problems"], 1):
        lines += [""] if lines else []
        lines.append(f"{number}. {problem['name']}, {_when(problem)}")
        lines += _wrapped(problem["message"])
        for symptom in problem["symptoms"]:
            lines += _wrapped(f"This explains {symptom['name']}, {_when(symptom)}: {symptom['message']}")
        lines += _wrapped(problem["advice"])
        if checkpoint := problem["checkpoint"]:
            lines += _wrapped(f"Last good checkpoint: {checkpoint['path']}")
        for example in problem["examples"]:
            quote = f": {example['note']}" if example.get("note") else ""
            lines += _wrapped(f"Example {example['example_id']}, step {example['step']:,}{quote}")
    return lines or ["No problem found." if result["checked"] else "Nothing could be checked."]


def _when(problem: Mapping[str, Any]) -> str:
    if problem["until"] is None:
        return f"from step {problem['step']:,}"
    if problem["until"] == problem["step"]:
        return f"at step {problem['step']:,}"
    return f"steps {problem['step']:,} to {problem['until']:,}"


def _wrapped(text: str, indent: int = 3) -> list[str]:
    """Control codes are spelled out, since errors and names are users' text."""
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    return textwrap.wrap(
        shown,
        _WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * max(indent, 2),
        break_long_words=False,
        break_on_hyphens=False,
    )
