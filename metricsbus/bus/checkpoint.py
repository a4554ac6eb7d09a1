"""The bus's file in a checkpoint. It holds merged state only, so any number of ranks can take it up."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from metricsbus.measures.alerts import Alerts
from metricsbus.notices import Notices
from metricsbus.recording.samples import Row, candidates_of
from metricsbus.recording.statistics import Table

FORMAT = 1
NAME = "metricsbus_state.json"


@dataclass
class Saved:
    time: float
    #: Tokens in the windows that have been logged.
    tokens: float
    #: Rows fetched, which numbers the next ones.
    position: int
    table: Table
    rows: list[Row]
    alerts: Alerts
    distrusted: set[str]


def save(saved: Saved, folder: Path, notices: Notices) -> None:
    data = {
        "format": FORMAT,
        "time": saved.time,
        "tokens": saved.tokens,
        "position": saved.position,
        "window": saved.table.to_json(),
        "rows": [[[x if math.isfinite(x) else repr(x) for x in rank], *rest] for rank, *rest in saved.rows],
        "alerts": saved.alerts.state(),
        "distrusted": sorted(saved.distrusted),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"{NAME}.tmp"
        partial.write_text(json.dumps(data, allow_nan=False), encoding="ascii")
        partial.replace(folder / NAME)
    except OSError as error:
        notices.warn("save", f"cannot write {folder / NAME} ({error}); a resume from it starts an empty window.")


def load(folder: Path, thresholds: Mapping[str, float], notices: Notices) -> Saved | None:
    """None if there is nothing to take up. A job that restarts by itself must not die of its logger's state."""
    path = folder / NAME
    try:
        data = json.loads(path.read_bytes())
        if data["format"] <= FORMAT:
            return _parsed(data, thresholds)
        problem = f"has format {data['format']}, and this metricsbus reads up to {FORMAT}; upgrade it"
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        problem = f"is damaged ({error!r})"
    notices.warn(str(path), f"{path} {problem}. Training resumes with an empty window.")
    return None


def _parsed(data: dict[str, Any], thresholds: Mapping[str, float]) -> Saved:
    rows: list[Row] = [
        ((int(unit), int(size), int(draw), float(high), float(low)), int(ident), dict(cells))
        for (unit, size, draw, high, low), ident, cells in data["rows"]
    ]
    candidates_of(rows)
    return Saved(
        float(data["time"]),
        float(data["tokens"]),
        int(data["position"]),
        Table.from_json(data["window"]),
        rows,
        Alerts(thresholds, data["alerts"]),
        set(data["distrusted"]),
    )
