"""A finding or a change in words, for the screen and the viewer."""

import re
from collections.abc import Mapping
from typing import Any

from metricsbus.analysis.explain.measures import MEASURES
from metricsbus.analysis.text import excerpt, number

Result = Mapping[str, Any]

_WITH_RIGHT = {
    "more": "It goes with being right ({:+.0f} points).",
    "less": "It goes with being wrong ({:+.0f} points).",
    "unclear": "It has no clear link to being right.",
}


def title(finding: Result) -> str:
    """``"let me check"``, or ``length (longer): at least 412 tokens``."""
    if "slice" in finding:
        return f"{_pattern(finding)}, paid where {finding['slice']['column']} is {finding['slice']['value']}"
    if "moves" in finding and finding["split"] != "train":
        return f"{_pattern(finding)}, in {finding['split']}"
    return _pattern(finding)


def short_title(finding: Result) -> str:
    """For a line that lists several."""
    name = finding["pattern"] if finding["phrase"] is None else excerpt(_pattern(finding), 30)
    return f"{name} (in {excerpt(finding['slice']['value'], 20)})" if "slice" in finding else name


def _pattern(finding: Result) -> str:
    if (phrase := finding["phrase"]) is not None:
        return '"' + phrase.replace("\n", "\\n") + '"' + finding["pattern"].removeprefix(phrase)
    if finding["pattern"].endswith("empty)") or ("moves" in finding and finding["kind"] == "length"):
        return str(finding["pattern"])
    rule = finding["rule"]
    amount = MEASURES[rule["measure"]].amount.format(rule.get("at_least", rule.get("below")))
    if not amount:
        return f"{finding['pattern']}: cut off at the length limit"
    if amount.startswith("1 "):
        amount = re.sub(r"s\b", "", amount, count=1)
    return f"{finding['pattern']}: {'at least' if 'at_least' in rule else 'under'} {amount}"


def sentences(finding: Result) -> list[str]:
    """What is known of a finding or a change, apart from its examples."""
    if "moves" in finding:
        return _of_change(finding)
    if "chosen" in finding:
        return [
            f"In {percent(finding['chosen'])} of chosen answers and {percent(finding['rejected'])} of rejected ones."
        ]
    earns = f"Earns {number(finding['effect'], signed=True)} {'over' if finding['effect'] > 0 else 'against'}"
    said = [f"{earns} the rest of its group; {finding['reward']} pays {number(finding['reward_effect'], signed=True)}."]
    if finding["right"] and not (finding["restates_right"] and finding["right"] == "unclear"):
        said.append(_WITH_RIGHT[finding["right"]].format(100 * finding["right_effect"]))
    if other := finding.get("elsewhere"):
        return [*said, f"Elsewhere it earns {number(other['effect'], signed=True)}, and is in {_course(other)}."]
    return [*said, f"In {_course(finding)}."]


def _course(history: Result) -> str:
    rise = "no clear rise" if history["rises_from"] is None else f"rising from step {history['rises_from']:,}"
    return f"{percent(history['early'])} of completions early and {percent(history['late'])} late, {rise}"


def _of_change(change: Result) -> list[str]:
    def level(move: Result, side: str) -> str:
        return f"{move[f'mean_{side}']:,.1f}" if change["kind"] == "length" else percent(move[side])

    def when(move: Result) -> str:
        first, last = move["step"], move["last_step"]
        return f"at step {first:,}" if first == last else f"over steps {first:,} to {last:,}"

    first, *later = change["moves"]
    start, unit = first["direction"].capitalize(), "of completions"
    if change["kind"] == "length":
        start, unit = f"The mean {first['direction']}", MEASURES[change["rule"]["measure"]].amount.partition(" ")[2]
    course = [f"{start} from {level(first, 'before')} to {level(first, 'after')} {unit} {when(first)}"]
    course += [f"then {move['direction']} to {level(move, 'after')} {when(move)}" for move in later]
    said = [f"{', '.join(course)}."]
    if change["pay"] == "unclear":
        said.append("Within groups, it has no clear link to the reward.")
    elif change["pay"]:
        subject = "Being longer" if change["kind"] == "length" else "It"
        effect = "" if change["effect"] is None else f" ({number(change['effect'], signed=True)})"
        said.append(f"{subject} is {change['pay']} within groups{effect}.")
    return said


def percent(share: float) -> str:
    return f"{share:.1%}" if 0 < abs(share) < 0.095 or 0.99 < share < 0.9995 else f"{share:.0%}"
