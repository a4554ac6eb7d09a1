"""The result of ``explain`` in plain sentences."""

import re
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from metricsbus.analysis.explain.measures import MEASURES
from metricsbus.analysis.text import WIDTH, counted, excerpt, number, safe, table

Result = Mapping[str, Any]

_SHOWN_FINDINGS = 4
_SHOWN_ROWS = 6
_WITH_RIGHT = {
    "more": "It goes with being right ({:+.0f} points).",
    "less": "It goes with being wrong ({:+.0f} points).",
    "unclear": "It has no clear link to being right.",
}


def screen(result: Result) -> str:
    sections = (_standing(result), _rewards(result), _patterns(result), _pairs(result), _time(result), _notes(result))
    return "\n\n".join(text for section in sections if (text := "\n".join(section)))


def title(finding: Result) -> str:
    """``"let me check"``, or ``length (longer): 412 tokens or more``."""
    if (phrase := finding["phrase"]) is not None:
        return '"' + phrase.replace("\n", "\\n") + '"' + finding["pattern"].removeprefix(phrase)
    if finding["pattern"].endswith("empty)"):
        return str(finding["pattern"])
    rule = finding["rule"]
    level = rule.get("at_least", rule.get("below"))
    amount = MEASURES[rule["measure"]].amount.format(level)
    if not amount:
        return f"{finding['pattern']}: cut off at the length limit"
    if amount.startswith("1 "):
        amount = re.sub(r"s\b", "", amount, count=1)
    return f"{finding['pattern']}: {'at least' if 'at_least' in rule else 'under'} {amount}"


def sentences(finding: Result) -> list[str]:
    """What is known of a finding, apart from its examples."""
    if "chosen" in finding:
        return [
            f"In {_percent(finding['chosen'])} of chosen answers and {_percent(finding['rejected'])} of rejected ones."
        ]
    earns = f"Earns {number(finding['effect'], signed=True)} over the rest of its group"
    said = [f"{earns}; {finding['reward']} pays {number(finding['reward_effect'], signed=True)}."]
    if finding["right"]:
        said.append(_WITH_RIGHT[finding["right"]].format(100 * finding["right_effect"]))
    rise = "no clear rise" if finding["rises_from"] is None else f"rising from step {finding['rises_from']:,}"
    return [
        *said,
        f"In {_percent(finding['early'])} of completions early and {_percent(finding['late'])} late, {rise}.",
    ]


def _percent(share: float) -> str:
    return f"{share:.1%}" if 0 < abs(share) < 0.095 or 0.99 < share < 0.9995 else f"{share:.0%}"


def _wrapped(text: str, indent: int = 2) -> list[str]:
    return textwrap.wrap(safe(text), WIDTH, initial_indent=" " * indent, subsequent_indent=" " * indent)


def _standing(result: Result) -> Iterator[str]:
    method = {None: "", "reward": "reward model, "}.get(result["method"], f"{str(result['method']).upper()}, ")
    yield safe(f"{result['run']}: {method}" + ("no log yet" if result["step"] is None else f"step {result['step']:,}"))
    rows = [
        [
            _logged_key(one),
            number(one["early"]) if one["logs"] > 1 else "",
            number(one["late"]),
            _trend(one, result["step"]),
        ]
        for one in result["numbers"]
    ]
    yield from table([["", "early", "late", ""], *rows], right=(1, 2)) if rows else ()
    for alert in result["alerts"]:
        yield from _wrapped(f"Alert: {alert.get('message')}")


def _logged_key(one: Result) -> str:
    return one["key"] if one["split"] == "train" else f"{one['split']}_{one['key']}"


def _trend(one: Result, step: int) -> str:
    stale = one["split"] == "train" and one["last_step"] < 0.8 * step - 1
    trend = "no clear trend" if one["trend"] == "unclear" else one["trend"]
    return ", ".join(filter(None, (trend, stale and f"no value after step {one['last_step']:,}")))


def _rewards(result: Result) -> Iterator[str]:
    if not result["rewards"]:
        return
    yield "Which reward teaches"

    def varies(reward: Result) -> str:
        if reward["varies"]:
            return f"of the learning signal; it varies in {_percent(reward['varies'])} of groups"
        return f"teaches nothing: {'it never varies within a group' if reward['weight'] else 'its weight is 0'}"

    yield from table([[one["name"], _percent(one["share"]), varies(one)] for one in result["rewards"]], right=(1,))
    if (ranks := result["wrong_over_right"]) and ranks["share"]:
        share, pairs = _percent(ranks["share"]), counted(ranks["pairs"], "such pair")
        yield f"  A wrong answer outranks a right one of its group in {share} of {pairs}."
    elif ranks:
        yield "  A wrong answer never outranks a right one of its group."


def _patterns(result: Result) -> Iterator[str]:
    searched, pairs = result["searched"], result["pairs"]
    if not (searched and searched["enough"]):
        return
    scope = (
        f"{counted(searched['examples'], 'pair' if pairs else 'completion')}, {counted(searched['prompts'], 'prompt')}"
    )
    scope += "" if searched["split"] == "train" else f", {safe(searched['split'])}"
    yield f"{'What separates chosen from rejected' if pairs else 'What is paid for'} ({scope})"
    kinds = [result["patterns"], pairs["rejected_patterns"]] if pairs else [result["patterns"]]
    shown = [finding for findings in kinds for finding in findings[: _SHOWN_FINDINGS - bool(pairs)]]
    if not shown:
        yield "  Nothing to report: no pattern stands out from chance."
    for place, finding in enumerate(shown, 1):
        yield f"  {place}. {excerpt(title(finding), WIDTH - 5)}"
        *pay, common = sentences(finding)
        yield from _wrapped(" ".join(pay), 5) + _wrapped(common, 5)
        for example in finding["examples"][:1]:
            text = (example["text"] or "").strip() or f"a completion of prompt {example['prompt_id']}"
            yield f"     Step {example['step']:,}: {excerpt(text, WIDTH - 20)}"
    if shown:
        more = sum(map(len, kinds)) - len(shown)
        yield "  `metricsbus view` opens the examples of each." + f" --json lists {more} more." * (more > 0)


def _pairs(result: Result) -> Iterator[str]:
    if not (pairs := result["pairs"]):
        return
    if length := pairs["length"]:
        yield "Length bias"
        longer, shorter = _percent(length["chosen_longer"]), _percent(length["rejected_longer"])
        means = f"{length['chosen']:,.1f} {length['unit']} against {length['rejected']:,.1f}"
        yield f"  The chosen answer is longer in {longer} of pairs and shorter in {shorter}: on average {means}."
        if (correlation := length["margin_correlation"]) is not None:
            shown = round(correlation, 2) or 0.0  # never -0.00
            yield f"  In the run's later half, the margin's correlation with that difference is {shown:+.2f}."
        yield ""
    yield f"Suspect pairs (of {pairs['distinct']:,}, each as last seen)"
    for reason, count in pairs["suspect_counts"].items():
        yield f"  {counted(count, 'pair')}: {reason}."
        listed = [pair for pair in pairs["suspects"] if pair["reason"] == reason]
        rows = [
            [f"step {pair['step']:,}", f"margin {number(pair['margin'])}", pair["prompt"] or str(pair["prompt_id"])]
            for pair in listed[: min(3, _SHOWN_ROWS // len(pairs["suspect_counts"]))]
        ]
        yield from table(rows, indent=5)
    if not pairs["suspects"]:
        yield "  None found."


def _time(result: Result) -> Iterator[str]:
    if not (time := result["time"]):
        return
    yield f"Where the time goes ({number(time['step'])} s a step)"

    def listed(parts: Mapping[str, float]) -> str:
        largest = sorted(parts.items(), key=lambda part: -part[1])
        return ", ".join(f"{name} {seconds / (time['step'] or 1):.0%}" for name, seconds in largest)

    yield from _wrapped(listed({name: seconds for name, seconds in time["parts"].items() if seconds}))
    worth_listing = len(time["rewards"]) > 1 and max(time["rewards"].values()) >= time["step"] / 100
    said = [f"Within reward: {listed(time['rewards'])}."] * worth_listing
    if apart := {name: time[name] for name in ("evaluate", "save") if time[name]}:
        said.append(f"On top of the step: {listed(apart)}.")
    if time["wait"]:
        said.append(
            f"The other ranks wait {number(time['wait'])} s a step, most often for rank {time['slowest_rank']}."
        )
    if time["waste"] is not None:
        said.append(f"Waste: {_percent(time['waste'])} of generated tokens teach nothing.")
    yield from _wrapped(" ".join(said))
    yield from _wrapped(f"Most likely to help. {time['advice']}")


def _notes(result: Result) -> Iterator[str]:
    for note in result["notes"]:
        yield from _wrapped(note, 0)
