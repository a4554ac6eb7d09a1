"""Sample rows as a table that is safe to show."""

import html
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

Rows = Sequence[Mapping[str, Any]]

# Control codes other than tab and newline, overrides of the text's direction, and lone surrogates.
_UNSHOWABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def columns(rows: Rows) -> list[str]:
    """Every column of any row, in the order first seen."""
    return list(dict.fromkeys([name for row in rows for name in row if name != "tokens"]))


def free_column(name: str, taken: Container[str]) -> str:
    """``name``, with underscores added until none of the user's columns has it."""
    return free_column(f"{name}_", taken) if name in taken else name


def visible(text: str) -> str:
    """The text, with what a screen would obey or an encoder refuse spelled out as ``\\x1b`` or ``\\ud800``."""
    return _UNSHOWABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def shown(cell: Any) -> str:
    if cell is None:
        return ""
    if type(cell) is int:
        return str(cell)
    return f"{cell:.5g}" if isinstance(cell, float) else visible(str(cell))


def escaped(cell: Any) -> str:
    return html.escape(shown(cell))
