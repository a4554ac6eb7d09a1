"""From merged states to the numbers that are logged."""

from typing import Any

from metricsbus.notices import Notices
from metricsbus.recording import keys, sketch
from metricsbus.recording.statistics import MAX_SLICE_VALUES, OTHER, Name, Table
from metricsbus.recording.window import SKETCHED

QUANTILES = {"p10": 0.1, "p50": 0.5, "p90": 0.9}


class Logs(dict[str, float]):
    """A window's values by key, with what stands behind them."""

    def __init__(self) -> None:
        super().__init__()
        #: The examples, tokens or groups behind each value.
        self.counts: dict[str, float] = {}
        #: The keys that are weighted by batch size, and so are not exact.
        self.reweighted: set[str] = set()
        #: For each key: ``edges`` and ``counts``.
        self.histograms: dict[str, dict[str, list[float]]] = {}
        self.samples: list[dict[str, Any]] = []

    def _put(self, key: str, value: float | None, count: float, exact: bool = True) -> None:
        if value is None or value - value != 0:
            return
        self[key] = value
        self.counts[key] = int(count) if float(count).is_integer() else count
        (self.reweighted.discard if exact else self.reweighted.add)(key)


def full_key(name: Name, key: str | None = None) -> str:
    """``reward/by_source/gsm8k``; ``key`` takes the place of the name's own."""
    key = name[0] if key is None else key
    return f"{key}/by_{keys.clean(name[1])}/{name[2]}" if name[1] else key


def summarise(table: Table, notices: Notices, shown: dict[str, str | None] | None = None) -> Logs:
    """``shown`` logs a key under another name, or with None not at all. Hidden keys need an entry to be logged."""
    logs, shown = Logs(), shown or {}
    for name, state in sorted(table.by_name().items()):
        key = shown.get(name[0], None if name[0].startswith(keys.HIDDEN) else name[0])
        if key is None:
            continue
        reduction, exact = table.reductions[name[0]], name[0] not in table.reweighted
        logs._put(full_key(name, key), state.value(reduction), state.weight, exact)
        if state.nonfinite and not name[1] and reduction not in ("distribution", "stderr"):
            logs._put(f"nonfinite/{key}", state.nonfinite, state.nonfinite + state.weight)
        if reduction in SKETCHED and state.weight and not name[1]:
            buckets = table.sketches[name[0]]
            logs.histograms[key] = sketch.histogram(buckets, state.low, state.high)
            for suffix, share in QUANTILES.items() if reduction == "histogram" else ():
                logs._put(
                    f"{key}/{suffix}", sketch.quantile(buckets, share, state.low, state.high), state.weight, exact
                )
    for column in sorted(table.overflowed):
        notices.warn(
            f"slices/{column}",
            f"{column!r} has more than {MAX_SLICE_VALUES} values; the first {MAX_SLICE_VALUES} in sorted order "
            f"get slices, and the rest are pooled as {OTHER!r}.",
        )
    return logs
