"""Tables, histograms and a chart layout, in the run of the Trainer's ``TensorBoardCallback``."""

import html
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from metricsbus.common.entry import Entry
from metricsbus.sinks.base import BesideReporter
from metricsbus.sinks.names import BOOKKEEPING, tag
from metricsbus.sinks.tables import Rows, columns, shown, visible

# Up to 72 characters, ending at a space where there is one. A line's last part has its newline.
_SCREEN_LINE = re.compile(r".{1,72}(?:\n|\Z)|\n|.{1,71} |.{72}")
# Mark the end of a cell, and a fold. Visible text has neither.
_CELL_END, _FOLD = "\0", "\1"


class TensorBoardSink(BesideReporter):
    def __init__(self, callback: Any, args: Any) -> None:
        self._callback = callback
        # Before transformers 5 the folder is among the arguments, and after it on the callback.
        default = os.path.join(args.output_dir, "runs", time.strftime("%b%d_%H-%M-%S_metricsbus"))
        self._spare_dir = getattr(args, "logging_dir", None) or default
        self._folder: str | None = None
        #: For each group and title, the patterns of the tags that the chart draws.
        self._charts: dict[tuple[str, str], set[str]] = {}
        self._charted: set[tuple[str, str]] = set()
        self._written: object = None

    def write(self, entry: Entry) -> None:
        self._note_charts(entry)
        live = self._callback.tb_writer
        # A later layout replaces the earlier one, so it is written whole, when it has grown or the run has moved.
        layout = (live, sum(map(len, self._charts.values())))
        stale = live is not None and self._charts and layout != self._written
        if not (stale or entry.samples or entry.histograms):
            return
        with self._writer() as writer:
            if stale:
                writer.add_custom_scalars(self._layout())
                self._written = layout
            for key, histogram in entry.histograms.items():
                if sum(histogram["counts"]):
                    writer.add_histogram_raw(visible(tag(key)), **_moments(histogram), global_step=entry.step)
            if entry.samples:
                writer.add_text(visible(f"samples/{entry.split}"), _table(entry.samples), entry.step)

    def close(self) -> None:
        """Nothing is held back: each log is flushed, and the Trainer's writer is the Trainer's to close."""

    @contextmanager
    def _writer(self) -> Iterator[Any]:
        # TensorBoard stops reading a file once a newer one is beside it, so ours never outlives one log.
        if (writer := self._callback.tb_writer) is not None:
            self._folder = writer.get_logdir() if hasattr(writer, "get_logdir") else writer.logdir
            yield writer
            writer.flush()
        else:
            folder = getattr(self._callback, "logging_dir", None) or self._folder or self._spare_dir
            with self._callback._SummaryWriter(log_dir=folder) as writer:  # noqa: SLF001
                yield writer

    def _note_charts(self, entry: Entry) -> None:
        for logged, value in entry.metrics.items():
            if (entry.split, logged) in self._charted or not isinstance(value, int | float):
                continue
            self._charted.add((entry.split, logged))
            if not BOOKKEEPING.fullmatch((key := entry.key(logged)).name):
                name, pattern = visible(key.name.removeprefix("stock/")), re.escape(visible(tag(logged)))
                if key.column:
                    chart = ("slices", f"{name}/by_{key.column}")
                    pattern = pattern.removesuffix(re.escape(key.value)) + ".+"
                else:
                    chart = (name.partition("/")[0] if "/" in name else "overview", name)
                self._charts.setdefault(chart, set()).add(pattern)

    def _layout(self) -> dict[str, dict[str, Any]]:
        layout: dict[str, dict[str, Any]] = {"overview": {}}
        for (group, title), patterns in sorted(self._charts.items()):
            layout.setdefault(group, {})[title] = ["Multiline", [f"^({'|'.join(sorted(patterns))})$"]]
        return {group: charts for group, charts in layout.items() if charts}


def _moments(histogram: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    edges, counts = list(histogram["edges"]), list(histogram["counts"])
    centres = [(low + high) / 2 for low, high in pairwise(edges)]
    return {
        "min": edges[0],
        "max": edges[-1],
        "num": sum(counts),
        "sum": sum(count * centre for count, centre in zip(counts, centres, strict=True)),
        "sum_squares": sum(count * centre * centre for count, centre in zip(counts, centres, strict=True)),
        "bucket_limits": edges[1:],
        "bucket_counts": counts,
    }


def _table(rows: Rows) -> str:
    """Raw HTML on one line, which TensorBoard's Markdown pass leaves alone."""
    names = columns(rows)
    head = "".join(f"<th>{name}</th>" for name in _literals(names))
    body = [
        f"<tr><td><pre>{'</pre></td><td><pre>'.join(_literals(list(map(row.get, names))))}</pre></td></tr>"
        for row in rows
    ]
    return f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(body)}</tbody></table>"


def _literals(cells: Sequence[Any]) -> list[str]:
    """The cells as HTML, escaped together."""
    # TensorBoard never wraps a <pre> and strips styles, so long lines are folded here. Only <br> is a typed newline.
    texts = [_FOLD.join(_SCREEN_LINE.findall(text)) if text[72:] else text for text in map(shown, cells)]
    markup = html.escape(_CELL_END.join(texts)).replace("\n" + _FOLD, "\n").replace(_FOLD, "&#10;")
    # Markdown turns tabs into spaces even in raw HTML.
    return markup.replace("\n", "<br>").replace("\t", "&#9;").split(_CELL_END)
