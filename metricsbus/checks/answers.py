"""Whether a completion gives a dataset's answer. Only plain cases count: a doubtful one must not accuse a parser."""

import re
from typing import Any, NamedTuple

from metricsbus.store.structure import unpack

_NUMBER = r"(?:(?<![\w)])[-−] ?)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:/\d+)?"  # noqa: RUF001
_NUMBERS, _ONLY_A_NUMBER = re.compile(_NUMBER), re.compile(rf"{_NUMBER}%?\.?")
#: A worked solution marks its answer in one of these ways.
_MARKED = re.compile(r"####\s*(.+)\s*\Z|\\boxed\{([^{}]*)\}[^{}]*\Z")
#: What may follow an answer that is not a number: punctuation and closing tags.
_CLOSING = re.compile(r"(?:</\w+>|[\s.!*\"'`}\])$])*\Z")
_WORD_BEFORE, _WORD_AFTER = re.compile(r"(\w+|\S)\s*\Z"), re.compile(r"\s*(\w+|\S)")
#: Some tokenizers put a space between any two tokens of a number.
_SPACE_IN_NUMBER = re.compile(r"(?<=[\d,./]) (?=\d)|(?<=\d) (?=[,./] ?\d)")
_LONGEST_ANSWER, END_LETTERS = 100, 300


class Given(NamedTuple):
    """An answer as a completion wrote it."""

    text: str
    #: The word or sign before it and after it, which stand for its format.
    frame: tuple[str, str]


def answer_in(value: Any) -> str | None:
    """The short answer in a dataset's cell, if it has one."""
    text = "" if value is None else str(value).strip()
    if marked := _MARKED.search(text[-END_LETTERS:]):
        text = (marked[1] or marked[2]).strip()
    return text if 0 < len(text) <= _LONGEST_ANSWER else None


def as_number(text: str) -> float | None:
    """``-1,200.50`` is -1200.5, and ``3/4`` is 0.75."""
    if not _ONLY_A_NUMBER.fullmatch(text):
        return None
    top, _, bottom = re.sub(r"[ ,$%]|\.\Z", "", text).replace("−", "-").partition("/")  # noqa: RUF001
    return float(top) / float(bottom) if bottom and float(bottom) else float(top)


def last_words(text: str, structure: str | None) -> str:
    """The end of what the model itself wrote. A tool's result may hold the answer without the model giving it."""
    if structure is not None:
        content, _ = unpack(text, structure)
        if content.messages:
            last = content.messages[-1]
            said = last.get("content") if last.get("role") == "assistant" and not last.get("tool_calls") else ""
            text = (
                said
                if isinstance(said, str)
                else " ".join(part.get("text") or "" for part in said or () if isinstance(part, dict))
            )
        elif content.environment:
            text = text[content.environment[-1][1] :]
    return text[-END_LETTERS:]


def without_spaces_in_numbers(text: str) -> str:
    return _SPACE_IN_NUMBER.sub("", text)


def given(answer: str, ending: str) -> Given | None:
    """A number must be the last number, and any other answer the last words."""
    if (number := as_number(answer)) is not None:
        last = next(reversed(list(_NUMBERS.finditer(ending))), None)
        if last is None or as_number(last[0]) != number:
            return None
        start, stop = last.span()
    else:
        stop = len(ending.rstrip())
        if not ending[:stop].endswith(answer) and (closing := _CLOSING.search(ending, max(stop - 40, 0))):
            stop = closing.start()
        start = stop - len(answer)
        # "a" is a word, and "A" a choice.
        is_same = ending[start:stop] == answer or (len(answer) > 2 and ending[start:stop].lower() == answer.lower())
        if start < 0 or not is_same or ending[:start][-1:].isalnum():
            return None
    before, after = _WORD_BEFORE.search(ending[max(start - 30, 0) : start]), _WORD_AFTER.match(ending, stop)
    return Given(ending[start:stop], (before[1] if before else "", after[1] if after else ""))


def kinds_of(answer: str, written: str) -> list[str]:
    """The ways in which an answer may trip a parser, as words that follow "answers"."""
    number = as_number(answer)
    if number is None:
        kinds = {"that are not numbers": True, "of several words": " " in answer, "in another case": written != answer}
    else:
        kinds = {
            "that are negative": number < 0,
            "with a comma": "," in answer + written,
            "with a decimal point": "." in answer + written,
            "that are fractions": "/" in answer + written,
            "with a dollar sign": "$" in answer + written,
            "that are 0": number == 0,
            "of one digit": abs(number) < 10,
            "of two digits or more": abs(number) >= 10,
            "of three digits or more": abs(number) >= 100,
            "of four digits or more": abs(number) >= 1000,
        }
    return [kind for kind, holds in kinds.items() if holds]
