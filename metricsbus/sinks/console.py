"""Samples as a table in the terminal."""

from metricsbus.entry import Entry
from metricsbus.sinks.optional import require
from metricsbus.sinks.tables import columns, shown

MAX_ROWS = 8
MAX_CHARS = 600


class ConsoleSink:
    """Prints the first rows of each table. Text columns stand side by side, and the rest share one column."""

    def __init__(self) -> None:
        require("rich", "The console table")

    def write(self, entry: Entry) -> None:
        if not entry.samples:
            return
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        console = Console()

        def literal(text: str) -> Text:
            # rich reads markup and emoji codes in a str, but not in a Text.
            return Text(text.encode(console.encoding, "backslashreplace").decode(console.encoding))

        rows, names = entry.samples[:MAX_ROWS], columns(entry.samples)
        texts = [name for name in names if name in ("prompt", "completion", "chosen", "rejected")]
        values = [name for name in names if name not in texts]
        title = f"{shown(entry.split)} samples at step {entry.step}: {len(rows)} of {len(entry.samples)} rows"
        table = Table(title=literal(title), title_justify="left", show_lines=True, expand=True)
        for name in texts + ["values"] * bool(values):
            table.add_column(name, overflow="fold", ratio=1)
        for row in rows:
            cells = [_cut(shown(row.get(name))) for name in texts]
            if values:
                cells.append("\n".join(f"{shown(name)}: {_cut(shown(row[name]))}" for name in values if name in row))
            table.add_row(*map(literal, cells))
        console.print(table)

    def close(self) -> None:
        """Nothing is held back: rich flushes each table."""


def _cut(text: str) -> str:
    if len(text) <= MAX_CHARS:
        return text
    return f"{text[: MAX_CHARS // 2]} [... {len(text) - MAX_CHARS:,} characters cut ...] {text[-MAX_CHARS // 2 :]}"
