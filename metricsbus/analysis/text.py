"""Puts users' text and numbers on a terminal."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from os.path import commonprefix

#: The most columns that a line of a table takes.
WIDTH = 120
_ELLIPSIS = " ... "
#: Texts that have this many characters in a row in common share a template. Fewer are kept beside what differs.
_TEMPLATE, _CONTEXT = 40, 12
#: How many shared stretches are taken out of a text, from each end.
_STRETCHES = 4


def safe(text: str) -> str:
    """One line that cannot steer a terminal: white space becomes one space, and control codes are spelled out."""
    line = " ".join(text.split())
    if line.isprintable():
        return line
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def width(text: str) -> int:
    """The columns that safe text takes: two for a Chinese character, none for a combining accent."""
    return len(text) if text.isascii() else sum(map(_letter_width, text))


def excerpt(text: str, columns: int) -> str:
    """Safe text of at most ``columns``. It keeps both ends, since a question or an answer comes last."""
    line = safe(text)
    if width(line) <= columns:
        return line
    room = max(columns - len(_ELLIPSIS), 2)
    return _first(line, room // 3) + _ELLIPSIS + _first(line[::-1], room - room // 3)[::-1]


def distinct_excerpts(texts: Sequence[str], columns: int, among: Iterable[str] = ()) -> list[str]:
    """An excerpt of each text. One that is too long first loses the template that it shares with others.

    ``among`` are more texts of the same kind, which show where the template is when ``texts`` are few.
    """
    lines = [safe(text) for text in texts]
    every = list(dict.fromkeys([*lines, *map(safe, among)]))
    backwards = _without_shared_starts([line[::-1] for line in _without_shared_starts(every)])
    short = dict(zip(every, backwards, strict=True))
    return [line if width(line) <= columns else excerpt(short[line][::-1], columns) for line in lines]


def _without_shared_starts(lines: Sequence[str], depth: int = 0) -> list[str]:
    """Puts an ellipsis for a long start that lines share, and then for the next stretch that some of them share."""
    alike = defaultdict(list)
    for index, line in enumerate(lines):
        alike[line[:_TEMPLATE]].append(index)
    result = list(lines)
    for indices in alike.values():
        group = [lines[index] for index in indices]
        if depth == _STRETCHES or len(set(group)) == 1:
            continue
        shared = commonprefix(group)  # noqa: RUF071 (these are no paths)
        # After the first cut, a line starts with what sets its group apart.
        kept = shared[: 2 * _CONTEXT] if depth else ""
        rests = _without_shared_starts([line[len(shared) - _CONTEXT :] for line in group], depth + 1)
        for index, rest in zip(indices, rests, strict=True):
            result[index] = kept + _ELLIPSIS + rest
    return result


def number(value: float | None, signed: bool = False) -> str:
    """Three decimals, or three digits for a very small value: 0.379, 12,345.678, 2.5e-05. A missing value is ``-``."""
    if value is None:
        return "-"
    sign = "+" if signed else ""
    if math.isfinite(value) and 0 < abs(value) < 0.001:
        return f"{value:{sign}.3g}"
    return f"{value:{sign},.3f}"


def counted(count: int, noun: str) -> str:
    """``1 prompt``, ``1,319 prompts``."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(rows: Sequence[Sequence[str]], right: Collection[int] = (), indent: int = 2) -> list[str]:
    """Aligned lines of safe text. The columns in ``right`` align right; the last is cut to fit ``WIDTH``."""
    if not rows:
        return []
    heads = [[excerpt(cell, WIDTH // 3) for cell in row[:-1]] for row in rows]
    widths = [max(map(width, column)) for column in zip(*heads, strict=True)]
    room = max(WIDTH - indent - sum(widths) - 2 * len(widths), WIDTH // 4)
    lasts = [excerpt(row[-1], room) for row in rows]
    widths.append(max(map(width, lasts)))

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - width(cell))
        return gap + cell if column in right else cell + gap

    lines = ([padded(*cell) for cell in enumerate([*head, last])] for head, last in zip(heads, lasts, strict=True))
    return [(" " * indent + "  ".join(cells)).rstrip() for cells in lines]


def _letter_width(letter: str) -> int:
    if unicodedata.combining(letter):
        return 0
    return 2 if unicodedata.east_asian_width(letter) in "WF" else 1


def _first(text: str, columns: int) -> str:
    for end, letter in enumerate(text):
        if (columns := columns - _letter_width(letter)) < 0:
            return text[:end]
    return text
