"""Reads a sample of a run's completions against each column that may hold their answers."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from metricsbus.checks import answers
from metricsbus.checks.stored import TRAIN, StoredExamples

#: Whole groups are read, up to about this many completions and this many tokens.
_COMPLETIONS, _TOKENS = 12_000, 10_000_000
#: How often guessing gives the answer is measured on this many completions, each against several other prompts.
_GUESSES, _OTHER_PROMPTS = 400, 6

Row = dict[str, Any]


class Answered(NamedTuple):
    """A completion that gives its prompt's answer."""

    row: Row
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
    #: False if completions give the answers of other prompts about as often as that of their own.
    beats_guessing: bool

    @property
    def lift(self) -> float:
        return paid_share(self.answered) - self.paid_otherwise if self.answered else 0.0


def paid_share(answered: Sequence[Answered]) -> float:
    return sum(one.is_paid for one in answered) / len(answered) if answered else math.nan


def sample(stored: StoredExamples, columns: Sequence[str]) -> list[Row]:
    """Completions that ended, in order. The columns are ``c0``, ``c1``..., and the functions ``f0``, ``f1``..."""
    from metricsbus.reader.view import quoted

    examples, sizes = stored.examples, stored.units["size"]
    every = math.ceil(max(sizes.sum() / _COMPLETIONS, np.nansum(stored.units["length"] * sizes) / _TOKENS, 1))
    where = f"{TRAIN} AND {examples.group} % {every} = 0 AND {examples.text('finish_reason')} IS DISTINCT FROM 'length'"
    text, column = examples.text("completion"), examples.columns.get("completion")
    structure = quoted(column.structure) if column and column.structure else "NULL"
    selected = [f"right({examples.text(cell)}, {answers.END_LETTERS}) AS c{n}" for n, cell in enumerate(columns)]
    selected += [f"{value} AS f{n}" for n, value in enumerate(_functions(stored).values())]
    # A whole text is needed only to find a chat's last turn.
    rows = examples.rows(f"""
        SELECT example_id, step, prompt_id, {examples.text("slice")} AS source, {structure} AS structure,
            CASE WHEN {structure} IS NULL THEN right({text}, {answers.END_LETTERS}) ELSE {text} END AS ending,
            {", ".join(selected)}
        FROM {examples.with_text([*columns, "slice"], where)} WHERE {text} IS NOT NULL
        ORDER BY step, example_id
    """)
    for row in rows:
        row["ending"] = answers.last_words(row["ending"], row.pop("structure"))
    return rows


def readings(stored: StoredExamples, rows: Sequence[Row], columns: Sequence[str]) -> Iterator[Reading]:
    plain = [row["ending"] for row in rows]
    joined = list(map(answers.without_spaces_in_numbers, plain))
    for index, column in enumerate(columns):
        wanted = [answers.answer_in(row[f"c{index}"]) for row in rows]
        if not _may_be_answers(rows, wanted):
            continue
        endings, given = plain, _matches(wanted, plain)
        if joined != plain:
            spaceless = [answer and answers.without_spaces_in_numbers(answer) for answer in wanted]
            if sum(map(bool, other := _matches(spaceless, joined))) > sum(map(bool, given)):
                wanted, endings, given = spaceless, joined, other
        gives, has_answer = np.array(list(map(bool, given))), np.array(list(map(bool, wanted)))
        beats_guessing = _beats_guessing(rows, wanted, endings, float(gives[has_answer].mean()))
        for function, values in _judges_of(stored, rows, column):
            if (judged := np.isfinite(values) & has_answer).any():
                paid = judged & _are_paid(values, values[judged])
                answered = [
                    Answered(row, answer, match, bool(is_paid))
                    for row, answer, match, is_paid, is_judged in zip(rows, wanted, given, paid, judged, strict=True)
                    if answer and match and is_judged
                ]
                otherwise, explained = _mean(paid[judged & ~gives]), _mean(gives[paid])
                yield Reading(column, function, answered, otherwise, explained, beats_guessing)


def _functions(stored: StoredExamples) -> dict[str, str]:
    return stored.functions or {"reward": stored.examples.our_number("reward")}


def _may_be_answers(rows: Sequence[Row], wanted: Sequence[str | None]) -> bool:
    """An answer differs between prompts, and not within one, as what a parser took from each completion does."""
    pairs = {(row["step"], row["prompt_id"], answer) for row, answer in zip(rows, wanted, strict=True)}
    return len(set(filter(None, wanted))) > 1 and len(pairs) <= 1.05 * len({pair[:2] for pair in pairs})


def _matches(wanted: Sequence[str | None], endings: Sequence[str]) -> list[answers.Given | None]:
    return [answers.given(answer, ending) if answer else None for answer, ending in zip(wanted, endings, strict=True)]


def _beats_guessing(rows: Sequence[Row], wanted: Sequence[str | None], endings: Sequence[str], share: float) -> bool:
    every, guessed = math.ceil(len(rows) / _GUESSES), []
    for turn in range(1, _OTHER_PROMPTS + 1):
        shift = turn * len(rows) // (_OTHER_PROMPTS + 1)
        guessed += _matches([*wanted[shift:], *wanted[:shift]][::every], endings[::every])
    chance, prompts = sum(map(bool, guessed)) / len(guessed), len({row["prompt_id"] for row in rows})
    return share > 1.25 * chance + 2 * math.sqrt(chance * (1 - chance) / prompts)


def _judges_of(stored: StoredExamples, rows: Sequence[Row], column: str) -> Iterator[tuple[str, np.ndarray]]:
    """The functions that are known to pay for the answer, or else all, with what they gave."""
    facts, name = stored.run.rewards, column.removeprefix("dataset/")
    known = [function for function in facts if name in facts[function].columns]
    if stored.run.correct.function in stored.functions:
        known = [stored.run.correct.function]
    for index, function in enumerate(_functions(stored)):
        if function in known or not known:
            sign = -1 if function in facts and facts[function].weight < 0 else 1
            yield function, sign * np.array([row[f"f{index}"] for row in rows], dtype=float)


def _are_paid(values: np.ndarray, judged: np.ndarray) -> np.ndarray:
    """Those in the upper half of the function's range. A constant pays if it is above 0."""
    low, high = np.quantile(judged, [0.002, 0.998], method="nearest")
    return values > (low + high) / 2 if high > low else (values > low) | (low > 0)


def _mean(flags: np.ndarray) -> float:
    return float(flags.mean()) if len(flags) else 0.0
