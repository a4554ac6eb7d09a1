"""Completions that give the dataset's answer go unpaid, for all prompts or for one kind.

A right answer in the wrong format may be unpaid on purpose. So where some answers are paid, only those that are written
in the same way count against the reward.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from metricsbus.checks import answers
from metricsbus.checks.answer_sample import Answered, Reading, paid_share, readings, sample
from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import CannotCheck, Check, Problem
from metricsbus.checks.stored import quote

_USUAL_NAMES = (
    *("answer", "solution", "final_answer", "ground_truth", "gold", "gold_answer", "reference_answer"),
    *("expected_answer", "correct_answer", "expected", "target", "label", "gt", "gts", "reference"),
)
_LEAST_PROMPTS = 3
_NO_COLUMN = "No kept column holds the answer; keep one with MetricsBus(columns=[...])."


def find(evidence: Evidence) -> Problem | None:
    reading, is_confirmed = _reading(evidence)
    answered, fall = reading.answered, evidence.reward_fall
    if evidence.setting.group_size > 1 and evidence.get("varies").mean == 0 and reading.paid_otherwise:
        return None  # the reward ignores the completion
    if fall is not None:
        # A stretch of wrong labels that has passed is a reward_drop, with its own rows.
        during = [one for one in answered if fall.step <= one.row["step"] <= (fall.until or math.inf)]
        answered = [one for one in answered if not fall.step <= one.row["step"] <= (fall.until or math.inf)]
        alike = _alike(during, answered)
        has_broken = fall.until is None and paid_share(answered) > 0.8 and paid_share(alike) < 0.2
        if has_broken and _prompts(alike) >= 2 * _LEAST_PROMPTS:
            return _problem(reading, during, "", fall.step, ("reward_drop", "eval_falling", "correct_falling"))
    first = int(evidence.need_examples().units["step"].min())
    if is_confirmed and (found := _one_kind(answered)):
        return _problem(reading, found[1], found[0], first)
    if _is_unpaid_overall(reading, answered, is_confirmed):
        return _problem(reading, answered, "", first, ("reward_constant", "not_moving"))
    return None


def _reading(evidence: Evidence) -> tuple[Reading, bool]:
    """The answer's column is the one that paid completions give (then True), or else one with a usual name."""
    stored = evidence.need_examples()
    if not (columns := [cell for cell, column in stored.examples.columns.items() if column.role != "ours"]):
        raise CannotCheck(_NO_COLUMN)
    if not (rows := sample(stored, columns)):
        raise CannotCheck("The run kept no text of completions that ended.")
    found = list(readings(stored, rows, columns))
    if confirmed := [one for one in found if one.explained >= 0.5 and one.lift >= max(0.1, one.paid_otherwise)]:
        return max(confirmed, key=lambda one: (round(one.explained * one.lift, 1), _is_usual(one), one.lift)), True
    if not (named := list(filter(_is_usual, found))):
        raise CannotCheck(_NO_COLUMN)
    if not any(one.answered for one in named):
        raise CannotCheck(f"No completion ends with the answer in {named[0].column!r}, so there is none to follow up.")
    return max(named, key=_fit_of_unconfirmed), False


def _fit_of_unconfirmed(reading: Reading) -> tuple[float, ...]:
    """The column that is given most, with a function that pays for it, or else the one that pays least."""
    paid = sum(one.is_paid for one in reading.answered)
    return len(reading.answered), reading.lift if reading.lift >= 0.1 else 0, -paid


def _is_usual(reading: Reading) -> bool:
    return reading.column.removeprefix("dataset/").lower() in _USUAL_NAMES


def _prompts(answered: Sequence[Answered]) -> int:
    return len({one.row["prompt_id"] for one in answered})


def _alike(answered: Sequence[Answered], among: Sequence[Answered]) -> list[Answered]:
    """Those in a format that is usually paid, at least for some answers."""
    paid = Counter(one.given.frame for one in among if one.is_paid)
    return [one for one in answered if paid[one.given.frame] >= max(paid.total() / 20, 2)]


def _one_kind(answered: Sequence[Answered]) -> tuple[str, list[Answered]] | None:
    """The kind of answer that is most clearly unpaid while the rest is paid, with its completions."""
    alike = _alike(answered, answered)
    by_kind: dict[str, list[Answered]] = defaultdict(list)
    by_prompt: dict[str, list[Answered]] = defaultdict(list)
    for one in alike:
        by_prompt[one.row["prompt_id"]].append(one)
        for kind in answers.kinds_of(one.answer, one.given.text):
            by_kind[kind].append(one)
        if one.row["source"] is not None:
            by_kind[f"in the source {one.row['source']!r}"].append(one)
    paid, found = sum(one.is_paid for one in alike), []
    for kind, members in by_kind.items():
        unpaid = [one for one in members if not one.is_paid]
        rest = len(alike) - len(members)
        missed_in_rest = 1 - (paid - len(members) + len(unpaid)) / (rest + 1)
        # The chance that so many prompts all go unpaid, if they are like the rest.
        is_clear = _prompts(unpaid) >= _LEAST_PROMPTS and missed_in_rest ** _prompts(unpaid) < 1e-3
        if len(unpaid) >= 0.8 * len(members) and missed_in_rest < 0.3 and is_clear:
            found.append((len(unpaid) ** 2 / len(members), kind))
    if found:
        return max(found)[1], by_kind[max(found)[1]]
    # A kind that has no name here shows as prompts that are never paid, beside prompts that always are.
    repeated = [group for group in by_prompt.values() if len(group) > 1]
    never = [group for group in repeated if not any(one.is_paid for one in group)]
    sometimes = sum(0 < paid_share(group) < 1 for group in repeated)
    if len(never) >= max(2 * _LEAST_PROMPTS, len(repeated) / 20, 4 * sometimes):
        return f"of {len(never):,} prompts", [one for group in never for one in group]
    return None


def _is_unpaid_overall(reading: Reading, answered: Sequence[Answered], is_confirmed: bool) -> bool:
    unpaid = [one for one in answered if not one.is_paid]
    if _prompts(unpaid) < _LEAST_PROMPTS + 1:
        return False
    # A model that is still learning the format is paid more and more often.
    late = answered[len(answered) // 2 :]
    if is_confirmed:
        alike = _alike(late, answered)
        is_erratic = paid_share(alike) < 0.7 and _prompts([one for one in alike if not one.is_paid]) >= 8
        return is_erratic or (paid_share(late) < 0.4 and _prompts(unpaid) >= 8)
    # Where guessing gives the answer as often, the prompts are just too hard.
    return reading.beats_guessing and paid_share(late) < 0.2


def _problem(
    reading: Reading, answered: Sequence[Answered], kind: str, step: int, explains: Collection[str] = ()
) -> Problem:
    unpaid = [one for one in answered if not one.is_paid]
    shown = list({one.row["prompt_id"]: one for one in unpaid}.values())[:3]
    share = len(unpaid) / len(answered)
    finding = (
        f"{reading.function!r} does not pay for right answers{f' {kind}' if kind else ''}: {len(unpaid):,} of the "
        f"{len(answered):,} completions read that give {'such an' if kind else 'the'} answer from the column "
        f"{reading.column!r} went unpaid"
    )
    return Problem(
        "answer_unpaid",
        step,
        finding,
        f"calling {reading.function!r} on these examples, and fix how it reads the answer; keep the prompts",
        {"function": reading.function, "column": reading.column, "kind": kind or None, "unpaid_share": share},
        [
            {name: one.row[name] for name in ("example_id", "step", "prompt_id")}
            | {"note": f"the answer is {one.answer!r}, and the completion {quote(one.row['ending'])}"}
            for one in shown
        ],
        explains={"no_signal", *explains},
    )


CHECK = Check("answer_unpaid", find, ("rollouts",), is_live=False)
