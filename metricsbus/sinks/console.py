"""A few lines in the terminal for each log: its main numbers, then its best and its worst sample."""

import shutil
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from tqdm.auto import tqdm

from metricsbus.common.entry import Entry
from metricsbus.sinks.base import BesideReporter
from metricsbus.sinks.optional import require
from metricsbus.sinks.tables import Rows, columns, shown
from metricsbus.text.content import cut

#: The first few of these that a log has lead its output.
HEADLINE = (
    *("reward", "pass_at_1", "rewards/accuracies", "rewards/margins", "accuracy", "margin", "loss"),
    *("mean_token_accuracy", "kl", "completions/mean_length", "time/step", "entropy"),
)
MAX_HEADLINE = 5
#: The first of these columns that has numbers picks the two rows to show.
RANKED_BY = ("reward", "margin", "loss")
#: The text columns, and the most lines that each may take.
TEXT_LINES = {"prompt": 2, "completion": 3, "chosen": 2, "rejected": 2}
VALUE_LINES = 2
_IDS = ("example_id", "prompt_id", "metricsbus/example_id", "metricsbus/prompt_id")
_INDENT = 16
_NARROWEST = 60


class ConsoleSink(BesideReporter):
    """It takes turns with the Trainer's own printing, so that a log's samples follow that log's line."""

    def __init__(self) -> None:
        require("rich", "The console output")

    def write(self, entry: Entry) -> None:
        if entry.samples:
            tqdm.write("\n".join(_lines(entry)), file=sys.stdout)

    def close(self) -> None:
        sys.stdout.flush()


def _lines(entry: Entry) -> Iterator[str]:
    width = max(shutil.get_terminal_size().columns, _NARROWEST)
    yield _one_line(_headline(entry))
    for title, row in _picked(entry.samples):
        yield f"  {title}"
        cells = {name: (row[name], lines) for name, lines in TEXT_LINES.items() if row.get(name) is not None}
        if others := [name for name in columns([row]) if name not in (*TEXT_LINES, *_IDS) and row[name] is not None]:
            cells["values"] = (", ".join(f"{name}: {_short(row[name])}" for name in others), VALUE_LINES)
        for name, (cell, most) in cells.items():
            for number, line in enumerate(_fitted(_one_line(cell), width - _INDENT, most)):
                yield ("" if number else f"    {name}").ljust(_INDENT) + line


def _fitted(text: str, width: int, most: int) -> list[str]:
    """At most this many lines, with the middle cut out. Rich knows which characters are two columns wide."""
    from rich.console import Console
    from rich.text import Text

    console, limit = Console(width=width), min(len(text), width * most)
    while len(lines := Text(cut(text, limit)).wrap(console, width)) > most:
        limit -= max(1, limit // 16)
    return [line.plain.rstrip() for line in lines]


def _headline(entry: Entry) -> str:
    values = {}
    for logged, value in entry.metrics.items():
        key = entry.key(logged)
        if key.split == entry.split and not key.column and isinstance(value, int | float):
            values[key.name] = value
    numbers = [f"{name} {values[name]:.4g}" for name in HEADLINE if name in values][:MAX_HEADLINE]
    return f"{entry.split} step {entry.step}{': ' if numbers else ''}{', '.join(numbers)}"


def _picked(rows: Rows) -> list[tuple[str, Mapping[str, Any]]]:
    for name in RANKED_BY:
        ranked = sorted((row for row in rows if isinstance(row.get(name), int | float)), key=lambda row: row[name])
        if ranked and ranked[0][name] < ranked[-1][name]:
            ends = {"highest": ranked[-1], "lowest": ranked[0]}
            return [(f"{end} {name} of {len(rows)} rows: {_short(row[name])}", row) for end, row in ends.items()]
    return [(f"row {number} of {len(rows)}", row) for number, row in enumerate(rows[:2], 1)]


def _short(cell: Any) -> str:
    return f"{cell:.3g}" if isinstance(cell, float) else str(cell)


def _one_line(cell: Any) -> str:
    """With newlines, tabs and whatever the terminal cannot encode spelled out."""
    text, encoding = shown(cell).replace("\n", "\\n").replace("\t", "\\t"), sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
