"""Completions that give the dataset's answer go unpaid, for all prompts or for one kind.

A right answer in the wrong format may be unpaid on purpose. So where some answers are paid, only those that are written
in the same way count against the reward.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from metricsbus.checks import answers
from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import CannotCheck, Check, Problem
from metricsbus.checks.stored import TRAIN, StoredExamples, quote

_USUAL_NAMES = (
    *("answer", "solution", "final_answer", "ground_truth", "gold", "gold_answer", "reference_answer"),
    *("expected_answer", "correct_answer", "expected", "target", "label", "gt", "gts", "reference"),
)
#: About this many completions are read, in whole groups.
_SAMPLE = 20_000
_LEAST_PROMPTS = 3
_NO_COLUMN = "No kept column holds the answer; keep one with MetricsBus(columns=[...])."


class Answered(NamedTuple):
    """A completion that gives its prompt's answer."""

    row: dict[str, Any]
    answer: str
    given: answers.Given
    is_paid: bool


class Reading(NamedTuple):
    """The sample, with one column taken for the answer and one function for its judge."""

    column: str
    function: str
    answered: list[Answered]
    #: The share of the other completions that is paid.
    paid_otherwise: float
    #: The share of the paid completions that gives the answer.
    explained: float
    #: The prompts whose completions give the answer of another prompt, which shows how often guessing does.
    by_chance: int

    @property
    def lift(self) -> float:
        return _paid_share(self.answered) - self.paid_otherwise if self.answered else 0.0


def find(evidence: Evidence) -> Problem | None:
    stored = evidence.need_examples()
    columns = [cell for cell, column in stored.examples.columns.items() if column.role != "ours"]
    if not columns:
        raise CannotCheck(_NO_COLUMN)
    if not (rows := _sample(stored, columns)):
        raise CannotCheck("The run kept no text of completions that ended.")
    readings = list(_readings(stored, rows, columns))
    confirmed = [
        one for one in readings if one.explained >= 0.5 and one.lift >= 0.1 and len(one.answered) > 1.2 * one.by_chance
    ]
    named = [one for one in readings if _is_usual(one)]
    if not confirmed and not named:
        raise CannotCheck(_NO_COLUMN)
    if confirmed:
        reading = max(confirmed, key=lambda one: (round(one.explained * one.lift, 1), _is_usual(one), one.lift))
    else:
        reading = max(named, key=_fit_of_unconfirmed)

    answered, fall = reading.answered, evidence.reward_fall
    if fall is not None:
        during = [one for one in answered if fall.step <= one.row["step"] <= (fall.until or math.inf)]
        answered = [one for one in answered if not fall.step <= one.row["step"] <= (fall.until or math.inf)]
        # A stretch of wrong labels that has passed is a reward_drop, with its own rows.
        is_broken_since = (
            fall.until is None and _paid_share(answered) > 0.8 and _paid_share(_alike(during, answered)) < 0.2
        )
        if is_broken_since and _prompts(_alike(during, answered)) >= 2 * _LEAST_PROMPTS:
            return _problem(reading, during, "", fall.step, {"reward_drop", "eval_falling", "correct_falling"})
    first = int(stored.units["step"].min())
    if found := _one_kind(answered):
        return _problem(reading, found[1], found[0], first)
    if _is_unpaid_overall(reading, answered, bool(confirmed)):
        return _problem(reading, answered, "", first, {"reward_constant", "not_moving"})
    return None


def _fit_of_unconfirmed(reading: Reading) -> tuple[float, ...]:
    """The column that is given most, with a function that pays for it, or else the one that pays least."""
    return (
        len(reading.answered),
        reading.lift if reading.lift >= 0.1 else 0,
        -sum(one.is_paid for one in reading.answered),
    )


def _is_usual(reading: Reading) -> bool:
    return reading.column.removeprefix("dataset/").lower() in _USUAL_NAMES


def _sample(stored: StoredExamples, columns: Sequence[str]) -> list[dict[str, Any]]:
    examples = stored.examples
    every = math.ceil(stored.units["size"].sum() / _SAMPLE) if len(stored.units["step"]) else 1
    has_ended = f"{examples.text('finish_reason')} IS DISTINCT FROM 'length'"
    where = f"{TRAIN} AND {examples.group} % {every} = 0 AND {has_ended}"
    text, column = examples.text("completion"), examples.columns.get("completion")
    structure = (
        "NULL" if column is None or column.structure is None else '"' + column.structure.replace('"', '""') + '"'
    )
    selected = [f"right({examples.text(cell)}, {answers.END_LETTERS}) AS c{n}" for n, cell in enumerate(columns)]
    selected += [f"{value} AS f{n}" for n, value in enumerate(_functions(stored).values())]
    # Whole texts are needed only to find a chat's last turn, and a few thousand long ones are enough.
    rows = examples.rows(f"""
        SELECT example_id, step, prompt_id, {examples.text("slice")} AS source, {structure} AS structure,
            CASE WHEN {structure} IS NULL THEN right({text}, {answers.END_LETTERS}) ELSE {text} END AS text,
            {", ".join(selected)}
        FROM {examples.with_text([*columns, "slice"], _within_budget(stored, where, every))} WHERE {text} IS NOT NULL
        ORDER BY step, example_id
    """)
    for row in rows:
        row["text"] = answers.last_words(row["text"], row.pop("structure"))
    return rows


def _within_budget(stored: StoredExamples, where: str, every: int) -> str:
    """Fewer groups, if the completions are so long that the sample would hold more than about 10 million tokens."""
    tokens = np.nansum(stored.units["length"] * stored.units["size"]) / every
    return f"{where} AND {stored.examples.group} // {every} % {math.ceil(tokens / 1e7) or 1} = 0"


def _functions(stored: StoredExamples) -> dict[str, str]:
    return stored.functions or {"reward": stored.examples.our_number("reward")}


def _readings(stored: StoredExamples, rows: Sequence[dict[str, Any]], columns: Sequence[str]) -> Iterator[Reading]:
    plain = [row["text"] for row in rows]
    joined = list(map(answers.without_spaces_in_numbers, plain))
    for number, column in enumerate(columns):
        wanted = [answers.answer_in(row[f"c{number}"]) for row in rows]
        distinct = list(dict.fromkeys(filter(None, wanted)))
        if len(distinct) < 2:
            continue
        # The completions of a group are in a row, so half the sample away is another prompt.
        others = wanted[len(rows) // 2 :] + wanted[: len(rows) // 2]
        found = []
        for endings, clean in ((plain, str), (joined, answers.without_spaces_in_numbers))[: 1 + (joined != plain)]:
            found.append([_matches(wanted, endings, clean), _matches(others, endings, clean)])
        given, guessed = max(found, key=lambda pair: sum(map(bool, pair[0])) - sum(map(bool, pair[1])))
        judges = _judges_of(stored, column)
        for index, function in enumerate(_functions(stored)):
            if judges and function not in judges:
                continue
            values = np.array([row[f"f{index}"] for row in rows], dtype=float)
            if function in stored.run.rewards and stored.run.rewards[function].weight < 0:
                values = -values
            judged = np.isfinite(values) & np.array([answer is not None for answer in wanted])
            if not judged.any():
                continue
            gives = np.array(list(map(bool, given)))
            paid = _are_paid(values, judged, gives)
            answered = [
                Answered(row, answer, match, bool(is_paid))
                for row, answer, match, is_paid, counts in zip(rows, wanted, given, paid, judged, strict=True)
                if answer and match and counts
            ]
            otherwise = paid[judged & ~gives]
            explained = gives[paid].mean() if paid.any() else 0.0
            yield Reading(
                column,
                function,
                answered,
                otherwise.mean() if len(otherwise) else 0.0,
                explained,
                sum(map(bool, guessed)),
            )


def _judges_of(stored: StoredExamples, column: str) -> list[str]:
    """The functions that are known to pay for the answer. If none is, the one that does so best is taken."""
    if stored.run.correct.function in stored.functions:
        return [stored.run.correct.function]
    name = column.removeprefix("dataset/")
    return [function for function, facts in stored.run.rewards.items() if name in facts.columns]


def _matches(wanted: Sequence[str | None], endings: Sequence[str], clean: Any) -> list[answers.Given | None]:
    return [
        answers.given(clean(answer), ending) if answer else None for answer, ending in zip(wanted, endings, strict=True)
    ]


def _are_paid(values: np.ndarray, judged: np.ndarray, gives: np.ndarray) -> np.ndarray:
    """Those in the upper half of the function's range. A constant pays if it is above 0 and nothing is wrong."""
    low, high = np.quantile(values[judged], [0.002, 0.998], method="nearest")
    if high > low:
        return judged & (values > (low + high) / 2)
    return judged & ((values > low) | (low > 0))


def _paid_share(answered: Sequence[Answered]) -> float:
    return sum(one.is_paid for one in answered) / len(answered) if answered else math.nan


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
    sometimes = sum(0 < _paid_share(group) < 1 for group in repeated)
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
        is_erratic = _paid_share(alike) < 0.7 and _prompts([one for one in alike if not one.is_paid]) >= 8
        return is_erratic or (_paid_share(late) < 0.4 and _prompts(unpaid) >= 8)
    # Where guessing gives the answer as often, the prompts are just too hard.
    is_no_guess = len(reading.answered) > 2 * reading.by_chance + 3 * math.sqrt(reading.by_chance) + 3
    return is_no_guess and _paid_share(late) < 0.2


def _problem(reading: Reading, answered: Sequence[Answered], kind: str, step: int, explains: Any = ()) -> Problem:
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
        f"calling {reading.function!r} on these examples, and fix how it reads the answer; the prompts are fine",
        {"function": reading.function, "column": reading.column, "kind": kind or None, "unpaid_share": share},
        [
            {name: one.row[name] for name in ("example_id", "step", "prompt_id")}
            | {"note": f"the answer is {one.answer!r}, and the completion {quote(one.row['text'])}"}
            for one in shown
        ],
        explains={"no_signal", *explains},
    )


CHECK = Check("answer_unpaid", find, ("rollouts",), is_live=False)
