"""A run's curves and alerts, as the page wants them."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from metricsbus.report.source import Point, Points
from metricsbus.sinks.names import BOOKKEEPING, SLICE
from metricsbus.sinks.record import METRICS, read_lines

MAX_POINTS = 12_000


def read_curves(folder: Path) -> dict[str, Any]:
    reader, alerts, last_step = Points(), [], 0
    found: dict[tuple[str, str], dict[int, Point]] = defaultdict(dict)
    for line in read_lines(folder / METRICS):
        last_step = max(last_step, line["step"])
        alerts += [{"step": line["step"], "split": line["split"], **alert} for alert in line.get("alerts") or ()]
        for point in reader.of(line):
            found[point.split, point.key][point.step] = point

    series, thinned = [], 0
    for (split, key), by_step in found.items():
        if BOOKKEEPING.fullmatch(key) or (key.endswith("/stderr") and (split, key.removesuffix("/stderr")) in found):
            continue
        points = _thin([by_step[step] for step in sorted(by_step)])
        thinned += len(points) < len(by_step)
        series.append(_place(split, key, found) | _values(points, found.get((split, f"{key}/stderr"))))
    note = (
        f"{thinned} curves have over {MAX_POINTS:,} points and are thinned to the lowest, the highest "
        "and the first non-finite value of each short stretch."
    )
    return {"series": series, "alerts": alerts, "lastStep": last_step, "notes": [note] if thinned else []}


def _place(split: str, key: str, found: dict[tuple[str, str], Any]) -> dict[str, Any]:
    """Slices of a key share a chart, and an audit value joins the chart of the value that it audits."""
    if part := SLICE.fullmatch(key):
        chart = f"{part['key']} by {part['column']}: {split}"
        return {"split": split, "key": part["key"], "chart": chart, "slice": part["value"]}
    stock = key.startswith("stock/") and (split, key.removeprefix("stock/")) in found
    key = key.removeprefix("stock/") if stock else key
    return {"split": split, "key": key, "chart": key, "stock": stock}


def _values(points: list[Point], errors: dict[int, Point] | None) -> dict[str, Any]:
    kinds = [point.exactness for point in points]
    values = {
        "x": [point.step for point in points],
        "y": [_short(point.value) for point in points],
        "n": [None if point.examples is None else _short(point.examples) for point in points],
        "exactness": kinds if len(set(kinds)) > 1 else kinds[0],
    }
    if errors:
        values["stderr"] = [_short(errors[point.step].value) if point.step in errors else None for point in points]
    return values


def _short(value: float) -> float | None:
    if not math.isfinite(value):
        return None
    return int(value) if value == int(value) else float(f"{value:.6g}")


def _thin(points: list[Point]) -> list[Point]:
    """Keeps both ends and every spike, which taking each nth point would lose."""
    if len(points) <= MAX_POINTS:
        return points
    kept = {0, len(points) - 1}
    width = math.ceil(3 * len(points) / (MAX_POINTS - 5))
    for start in range(0, len(points), width):
        stretch = range(start, min(start + width, len(points)))
        finite = sorted((points[index].value, index) for index in stretch if math.isfinite(points[index].value))
        kept.update(index for _, index in finite[:1] + finite[-1:])
        kept.update([index for index in stretch if not math.isfinite(points[index].value)][:1])
    return [points[index] for index in sorted(kept)]
