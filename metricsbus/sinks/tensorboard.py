"""Tables, histograms and a chart layout, in the run of the Trainer's ``TensorBoardCallback``."""

import html
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from metricsbus.entry import Entry
from metricsbus.sinks.names import BOOKKEEPING, SLICE, prefix, tag, unprefixed
from metricsbus.sinks.tables import Rows, columns, shown, visible

# Up to 72 characters, ending at a space where there is one.
_SCREEN_LINE = re.compile(r".{1,72}$|.{1,71} |.{72}")


class TensorBoardSink:
    def __init__(self, callback: Any, output_dir: str) -> None:
        self._callback = callback
        self._spare_dir = os.path.join(output_dir, "runs", time.strftime("%b%d_%H-%M-%S_metricsbus"))
        self._folder: str | None = None
        self._splits = {"train", "eval", "test"}
        self._charts: dict[str, str] = {}
        self._written: object = None

    def write(self, entry: Entry) -> None:
        self._note_charts(entry)
        live = self._callback.tb_writer
        # A later layout replaces the earlier one, so it is written whole, when it has grown or the run has moved.
        layout = (live, len(self._charts), len(self._splits))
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
            folder = self._callback.logging_dir or self._folder or self._spare_dir
            with self._callback._SummaryWriter(log_dir=folder) as writer:
                yield writer

    def _note_charts(self, entry: Entry) -> None:
        for key, split, name in unprefixed(entry.split, entry.metrics):
            if isinstance(entry.metrics[key], int | float) and not BOOKKEEPING.fullmatch(name):
                self._splits.add(split)
                name = visible(name.removeprefix("stock/"))
                if part := SLICE.fullmatch(name):
                    title = f"{part['key']}/by_{part['column']}"
                    self._charts[title] = f"{re.escape(title)}/.+"
                else:
                    self._charts[name] = f"(stock/)?{re.escape(name)}"

    def _layout(self) -> dict[str, dict[str, Any]]:
        starts = "|".join(re.escape(visible(tag(prefix(split)))) for split in sorted(self._splits))
        layout: dict[str, dict[str, Any]] = {"overview": {}}
        for title, pattern in sorted(self._charts.items()):
            group = "slices" if "/by_" in title else title.partition("/")[0] if "/" in title else "overview"
            layout.setdefault(group, {})[title] = ["Multiline", [f"^({starts}){pattern}$"]]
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
    head = "".join(f"<th>{_literal(name)}</th>" for name in names)
    body = ("".join(f"<td><pre>{_literal(row.get(name))}</pre></td>" for name in names) for row in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(f'<tr>{row}</tr>' for row in body)}</tbody></table>"


def _literal(cell: Any) -> str:
    # TensorBoard never wraps a <pre> and strips styles, so long lines are folded here. Only <br> is a typed newline.
    lines = ("&#10;".join(map(html.escape, _SCREEN_LINE.findall(line))) for line in shown(cell).split("\n"))
    # Markdown turns tabs into spaces even in raw HTML.
    return "<br>".join(lines).replace("\t", "&#9;")
