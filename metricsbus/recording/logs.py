"""From merged states to the numbers that are logged."""

from typing import Any

from metricsbus.common.notices import Notices
from metricsbus.recording import sketch
from metricsbus.recording.statistics import MAX_SLICE_VALUES, OTHER, Name, Table
from metricsbus.text import keys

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
        #: For each key that is a slice: the key as a whole, the column and its value.
        self.slices: dict[str, Name] = {}
        #: Keys that were recorded, but with too little in them to give a value.
        self.empty: set[str] = set()
        #: For each key that had any: how many of its values were NaN or infinite.
        self.nonfinite: dict[str, float] = {}

    def put(self, name: Name | str, value: float | None, count: float, exact: bool = True) -> None:
        whole, column, label = (name, "", "") if isinstance(name, str) else name
        key = f"{whole}/by_{keys.clean(column)}/{label}" if column else whole
        if value is None or value - value != 0:
            self.empty.add(key)
            return
        self[key] = value
        self.counts[key] = int(count) if float(count).is_integer() else count
        (self.reweighted.discard if exact else self.reweighted.add)(key)
        if column:
            self.slices[key] = (whole, keys.clean(column), label)

    def put_nonfinite(self, key: str, broken: float, total: float) -> None:
        self.nonfinite[key] = broken
        self.put(f"nonfinite/{key}", broken, total)

    def drop(self, *wholes: str) -> None:
        """Take keys out, with their slices and their counts of broken values."""
        gone = {*wholes, *(f"nonfinite/{key}" for key in wholes)}
        self.nonfinite = {key: count for key, count in self.nonfinite.items() if key not in wholes}
        for key in gone.union(key for key, name in self.slices.items() if name[0] in gone):
            for held in (self, self.counts, self.slices):
                held.pop(key, None)


def summarise(table: Table, notices: Notices) -> Logs:
    """Every name that is not hidden. A diagnostic is left out if the user has recorded under its key."""
    logs = Logs()
    for (name, column, label), state in sorted(table.by_name().items(), key=lambda item: _shown(item[0])):
        key = name.removeprefix(keys.DIAGNOSTIC)
        if key.startswith(keys.HIDDEN) or (key != name and key in table.reductions):
            continue
        reduction, exact = table.reductions[name], name not in table.reweighted
        if reduction not in sketch.SKETCHED:
            logs.put((key, column, label), state.value(reduction), state.weight, exact)
        if state.nonfinite and not column and reduction not in ("distribution", "stderr"):
            logs.put_nonfinite(key, state.nonfinite, state.nonfinite + state.weight)
        if reduction in sketch.SKETCHED and state.weight and not column:
            buckets = table.sketches[name]
            logs.histograms[key] = sketch.histogram(buckets, state.low, state.high)
            for suffix, share in QUANTILES.items() if reduction == "histogram" else ():
                logs.put(f"{key}/{suffix}", sketch.quantile(buckets, share, state.low, state.high), state.weight, exact)
    for column in sorted(table.overflowed):
        notices.warn(
            f"slices/{column}",
            f"{column!r} has more than {MAX_SLICE_VALUES} values; the first {MAX_SLICE_VALUES} in sorted order "
            f"get slices, and the rest are pooled as {OTHER!r}.",
        )
    return logs


def _shown(name: Name) -> Name:
    return name[0].removeprefix(keys.DIAGNOSTIC), name[1], name[2]
