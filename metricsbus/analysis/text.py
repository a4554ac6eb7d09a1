"""Puts users' text and numbers on a terminal."""

import math
import unicodedata
from collections.abc import Collection, Sequence

#: The most columns that a line of a table takes.
WIDTH = 120
_ELLIPSIS = " ... "


def safe(text: str) -> str:
    """One line that cannot steer a terminal: white space becomes one space, and control codes are spelled out."""
    line = " ".join(text.split())
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def width(text: str) -> int:
    """The columns that safe text takes: two for a Chinese character, none for a combining accent."""
    return sum(map(_letter_width, text))


def excerpt(text: str, columns: int) -> str:
    """Safe text of at most ``columns``. It keeps both ends, since a question or an answer comes last."""
    line = safe(text)
    if width(line) <= columns:
        return line
    room = max(columns - len(_ELLIPSIS), 2)
    return _first(line, room // 3) + _ELLIPSIS + _first(line[::-1], room - room // 3)[::-1]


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
