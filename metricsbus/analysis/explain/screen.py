"""The result of ``explain`` in plain sentences."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence

from metricsbus.analysis.explain.selection import changes_of, paid_of
from metricsbus.analysis.explain.wording import Result, percent, sentences, short_title, title
from metricsbus.analysis.text import WIDTH, counted, excerpt, number, safe, table
from metricsbus.checks.screen import problem_lines

_SHOWN_FINDINGS = 4
_SHOWN_ROWS = 6


def screen(result: Result) -> str:
    sections = (_verdict, _numbers, _changes, _rewards, _patterns, _penalised, _pairs, _time, _notes)
    return "\n\n".join(text for section in sections if (text := "\n".join(section(result))))


def _wrapped(text: str, indent: int = 2) -> list[str]:
    return textwrap.wrap(safe(text), WIDTH, initial_indent=" " * indent, subsequent_indent=" " * indent)


def _verdict(result: Result) -> Iterator[str]:
    names = {None: "", "reward": "reward model, ", "online_dpo": "Online DPO, "}
    method = names.get(result["method"], f"{str(result['method']).upper()}, ")
    yield safe(f"{result['run']}: {method}" + ("no log yet" if result["step"] is None else f"step {result['step']:,}"))
    verdict = result["check"]
    yield from problem_lines(verdict)
    listed = {one["name"] for problem in verdict["problems"] for one in (problem, *problem["symptoms"])}
    for alert in result["alerts"]:
        name, when = alert.get("name"), f"at step {alert['step']:,}"
        if name in listed:
            continue
        # An alert's advice is left out where it could contradict the verdict. A NaN is a fact, and no judgement.
        if name in verdict["checked"] and name != "nonfinite":
            yield from _wrapped(f"The alert {name} was raised {when}, but the whole record does not bear it out.", 0)
        else:
            yield from _wrapped(f"Alert: {name}, {when}." if listed else f"Alert: {alert.get('message')}", 0)


def _numbers(result: Result) -> Iterator[str]:
    right_is_guessed = result["right"] is not None and not result["right"]["defined"]
    rows = [
        [
            _logged_key(one),
            number(one["early"]) if one["logs"] > 1 else "",
            number(one["late"]),
            _trend(one, result["step"]),
        ]
        for one in result["numbers"]
        if not (right_is_guessed and one["key"] == "pass_at_1")
    ]
    yield from table([["", "early", "late", ""], *rows], right=(1, 2)) if rows else ()


def _logged_key(one: Result) -> str:
    return one["key"] if one["split"] == "train" else f"{one['split']}_{one['key']}"


def _trend(one: Result, step: int) -> str:
    stale = one["split"] == "train" and one["last_step"] < 0.8 * step - 1
    trend = "no clear trend" if one["trend"] == "unclear" else one["trend"]
    return ", ".join(filter(None, (trend, stale and f"no value after step {one['last_step']:,}")))


def _changes(result: Result) -> Iterator[str]:
    shown, folded = changes_of(result)
    if not (shown or folded):
        return
    yield "What changed, and when"
    yield from _listed(shown, _SHOWN_FINDINGS + 1)
    if folded:
        named = (f"{short_title(change)} {change['direction']}" for change in folded)
        yield "  " + excerpt(f"As more answers became right, {', '.join(named)}.", WIDTH - 2)


def _listed(findings: Sequence[Result], most: int = _SHOWN_FINDINGS) -> Iterator[str]:
    for position, finding in enumerate(findings[:most], 1):
        yield f"  {position}. {excerpt(title(finding), WIDTH - 5)}"
        *first, last = sentences(finding)
        yield from _wrapped(" ".join(first), 5) + _wrapped(last, 5)
        for example in finding["examples"][:1]:
            text = (example["text"] or "").strip() or f"a completion of prompt {example['prompt_id']}"
            yield f"     Step {example['step']:,}: {excerpt(text, WIDTH - 20)}"
    if len(findings) > most:
        yield f"  --json lists {len(findings) - most} more."


def _rewards(result: Result) -> Iterator[str]:
    # Without groups to compare within, no reward can be said to teach or not.
    if not result["rewards"] or result["searched"]["largest_group"] == 1:
        return
    [first, *others], ranks = result["rewards"], result["wrong_over_right"]
    if not others and first["varies"] and not (ranks and ranks["share"]):  # a lone function has all of the signal
        return
    yield "Which reward teaches"

    def varies(reward: Result) -> str:
        if reward["varies"]:
            return f"of the learning signal; it varies in {percent(reward['varies'])} of groups"
        return f"teaches nothing: {'it never varies within a group' if reward['weight'] else 'its weight is 0'}"

    yield from table([[one["name"], percent(one["share"]), varies(one)] for one in result["rewards"]], right=(1,))
    if (ranks := result["wrong_over_right"]) and ranks["share"]:
        share, pairs = percent(ranks["share"]), counted(ranks["pairs"], "such pair")
        yield f"  A wrong answer outranks a right one of its group in {share} of {pairs}."
    elif ranks and not result["right"]["is_the_reward"]:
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
    shown, _, folded = paid_of(result)
    most = _SHOWN_FINDINGS
    if pairs:
        chosen, rejected, per_side = result["patterns"], pairs["rejected_patterns"], _SHOWN_FINDINGS - 1
        first = [*chosen[:per_side], *rejected[:per_side]]
        shown, most = [*first, *chosen[per_side:], *rejected[per_side:]], len(first)
    yield from _listed(shown, most)
    if folded:
        yield "  " + excerpt(_restating(folded), WIDTH - 2)
    if shown:
        yield "  `metricsbus view` opens the examples of each."
    elif not folded:
        yield "  Nothing to report: no pattern stands out from chance."


def _restating(findings: Sequence[Result]) -> str:
    right, wrong = ([short_title(one) for one in findings if (one["effect"] > 0) == paid] for paid in (True, False))
    marks = [f"{side} answers: {', '.join(names)}" for side, names in (("right", right), ("wrong", wrong)) if names]
    return f"Only signs of {'; of '.join(marks)}."


def _penalised(result: Result) -> Iterator[str]:
    _, shown, _ = paid_of(result)
    if shown:
        yield "What is penalised"
        yield from _listed(shown, _SHOWN_FINDINGS - 1)


def _pairs(result: Result) -> Iterator[str]:
    if not (pairs := result["pairs"]):
        return
    if length := pairs["length"]:
        yield "Length bias"
        longer, shorter = percent(length["chosen_longer"]), percent(length["rejected_longer"])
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
            [
                f"step {pair['step']:,}",
                f"margin {number(pair['margin'])}",
                pair["prompt_excerpt"] or str(pair["prompt_id"]),
            ]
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
    said = [f"Within reward: {listed(time['rewards'])}."] if worth_listing else []
    if apart := {name: time[name] for name in ("evaluate", "save") if time[name]}:
        said.append(f"On top of the step: {listed(apart)}.")
    if time["wait"]:
        said.append(
            f"The other ranks wait {number(time['wait'])} s a step, most often for rank {time['slowest_rank']}."
        )
    if time["waste"] is not None:
        said.append(f"Waste: {percent(time['waste'])} of generated tokens teach nothing.")
    if (lost := time["sampler_waste"] or 0) >= 0.05:
        said.append(f"That counts the {percent(lost)} of their weight that the sampler correction takes.")
    yield from _wrapped(" ".join(said))
    if time["problem"]:
        yield f"  Fix {time['problem']} before you tune for speed."
    else:
        yield from _wrapped(f"Most likely to help. {time['advice']}")


def _notes(result: Result) -> Iterator[str]:
    for note in result["notes"]:
        yield from _wrapped(note, 0)
