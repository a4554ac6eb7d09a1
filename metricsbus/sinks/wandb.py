"""Tables, histograms, token views and alerts, on the run of the Trainer's ``WandbCallback``."""

import io
import re
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from metricsbus.common.entry import Entry
from metricsbus.sinks import tokens
from metricsbus.sinks.base import RunSink
from metricsbus.sinks.names import tag
from metricsbus.sinks.optional import require
from metricsbus.sinks.tables import columns, free_column, visible

STEP_AXIS = "train/global_step"
MAX_ARTIFACT_NAME = 128
MAX_ALERT_TITLE = 64


class WandbSink(RunSink):
    def __init__(self) -> None:
        self._wandb = require("wandb", "Reporting to W&B")

    def bind(self, entry: Entry) -> Callable[[], None]:
        return partial(self._write, self._wandb.run, entry)

    def _write(self, run: Any, entry: Entry) -> None:
        if not (entry.samples or entry.histograms or entry.alerts):
            return
        wandb = self._wandb
        if run is None:
            raise RuntimeError("there is no active W&B run; was wandb.finish() called before this log?")
        for alert in entry.alerts:
            # W&B drops an alert whose title it saw in the last minute, so the title says where it arose.
            title = visible(f"{alert['name']} ({entry.split}, step {alert.get('step', entry.step)})")[:MAX_ALERT_TITLE]
            run.alert(title=title, text=visible(alert["message"]), level="WARN")
        media = {
            visible(tag(key)): wandb.Histogram(np_histogram=(list(histogram["counts"]), list(histogram["edges"])))
            for key, histogram in entry.histograms.items()
        }
        if entry.samples:
            name = media_name(entry.split, run.id)
            media[f"samples/{name}"] = self._table(entry)
            if page := tokens.page(entry.samples, f"{entry.split}, step {entry.step}"):
                media[f"tokens/{name}"] = wandb.Html(page, inject=False)
        if media:
            # Never step=: W&B drops a log whose step is below its own counter.
            run.log(media | {STEP_AXIS: entry.step})

    def _table(self, entry: Entry) -> Any:
        """This log's rows alone, so that the cost does not grow with the run."""
        names = [name for name in columns(entry.samples) if name != "step"]
        cells = [_one_type([row.get(name) for row in entry.samples]) for name in names]
        if any(entry.images):
            names.append(free_column("images", names))
            cells.append([[self._image(jpeg) for jpeg in thumbnails] or None for thumbnails in entry.images])
        data = [[entry.step, *row] for row in zip(*cells, strict=True)]
        return self._wandb.Table(columns=["step", *map(visible, names)], data=data)

    def _image(self, jpeg: bytes) -> Any:
        from PIL import Image

        return self._wandb.Image(Image.open(io.BytesIO(jpeg)), file_type="jpg")


def media_name(split: str, run_id: str = "") -> str:
    """The split as part of a file's name and of an artifact's. A checksum keeps altered names apart."""
    room = MAX_ARTIFACT_NAME - len(f"run-{run_id}-samples-checksum")
    name = re.sub(r"[^A-Za-z0-9_-]", "_", split)
    if name == split and len(name) <= room:
        return name
    return f"{name[: max(0, room - 9)]}-{zlib.crc32(split.encode(errors='surrogatepass')):08x}"


def _one_type(cells: list[Any]) -> list[Any]:
    """W&B refuses a column of mixed types, so such a column becomes text."""
    types = {type(cell) for cell in cells if cell is not None}
    if types <= {int, float} or types == {bool}:
        return cells
    return [None if cell is None else visible(str(cell)) for cell in cells]
