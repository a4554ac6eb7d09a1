"""Tables, histograms and alerts, on the run of the Trainer's ``TrackioCallback``."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any

from metricsbus.common.entry import Entry
from metricsbus.sinks.base import RunSink
from metricsbus.sinks.names import tag
from metricsbus.sinks.optional import require
from metricsbus.sinks.tables import free_column, visible
from metricsbus.sinks.trackers import table

#: Before this release the dashboard rendered a cell as Markdown, which made a model's links and images live.
OLDEST_TRACKIO = "0.20.0"


class TrackioSink(RunSink):
    def __init__(self) -> None:
        self._trackio = require("trackio", "Reporting to Trackio")

    def bind(self, entry: Entry) -> Callable[[], None]:
        return partial(self._write, self._trackio.context_vars.current_run.get(), entry)

    def _write(self, run: Any, entry: Entry) -> None:
        if not (entry.samples or entry.histograms or entry.alerts):
            return
        if run is None:
            raise RuntimeError("there is no active Trackio run; was trackio.finish() called before this log?")
        for alert in entry.alerts:
            title = visible(f"{alert['name']} ({entry.split})")
            run.alert(title, visible(alert["message"]), step=alert.get("step", entry.step))
        media = {
            visible(tag(key)): self._trackio.Histogram(np_histogram=(histogram["counts"], histogram["edges"]))
            for key, histogram in entry.histograms.items()
        }
        if entry.samples:
            media[visible(f"samples/{entry.split}")] = self._table(entry)
        if media:
            # Never step=: it would move the counter by which Trackio numbers the Trainer's logs.
            run.log(media | {"train/global_step": entry.step})

    def _table(self, entry: Entry) -> Any:
        from PIL import Image

        rows = table(entry.samples, entry.step)
        column = free_column("images", rows[0])
        for row, thumbnails in zip(rows, entry.images, strict=False):
            row[column] = [self._trackio.Image(Image.open(io.BytesIO(jpeg))) for jpeg in thumbnails] or None
        return self._trackio.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
