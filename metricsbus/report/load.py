"""A run's record as a pandas table."""

import os
from typing import TYPE_CHECKING, Any

from metricsbus.report.source import Points, find_record
from metricsbus.sinks.optional import require
from metricsbus.sinks.record import METRICS, SAMPLES, read_lines

if TYPE_CHECKING:
    import pandas

_COLUMNS = {
    "metrics": ["step", "split", "key", "value", "count", "exactness", "time"],
    "samples": ["step", "split", "time"],
    "alerts": ["step", "split", "name", "message", "time"],
}
_NUMBERS = {"step": "int64", "time": "float64"}


def load_run(path: str | os.PathLike[str], table: str = "metrics") -> "pandas.DataFrame":
    """One table of a run, in the order logged. ``path`` is the run's ``output_dir`` or its ``metricsbus`` folder.

    - ``metrics``: a row for each number, with ``step``, ``split``, ``key``, ``value``, ``count``, ``exactness`` and
      ``time``. The key has no prefix: ``eval_a_reward`` is the key ``reward`` of the split ``eval_a``.
    - ``samples``: a row for each sample, with ``step``, ``split``, ``time`` and the sample's own columns.
    - ``alerts``: a row for each alert, with ``step``, ``split``, ``name``, ``message`` and ``time``.
    """
    if table not in _COLUMNS:
        raise ValueError(f"the table is one of {', '.join(_COLUMNS)}; got {table!r}.")
    folder = find_record(path)
    pd = require("pandas", "load_run")
    names, types = _COLUMNS[table], _NUMBERS
    lines = read_lines(folder / (SAMPLES if table == "samples" else METRICS))
    if table == "metrics":
        reader, types = Points(), _NUMBERS | {"value": "float64", "count": "float64"}
        points = [point for line in lines for point in reader.of(line)]
        cells = {name: [point[index] for point in points] for index, name in enumerate(names)}
    else:
        rows = list(lines) if table == "samples" else [line | a for line in lines for a in line.get("alerts") or ()]
        if table == "samples":
            names = list(dict.fromkeys([*names, *(name for row in rows for name in row if name != "format")]))
        cells = {name: [row.get(name) for row in rows] for name in names}

    def keeping_surrogates(kind: Any, values: list[Any], dtype: str | None = None) -> Any:
        try:
            return kind(values, dtype=dtype)
        except UnicodeEncodeError:  # Arrow-backed strings cannot hold a lone surrogate
            return kind(values, dtype=object)

    frame = pd.DataFrame({i: keeping_surrogates(pd.Series, cells[n], types.get(n)) for i, n in enumerate(names)})
    return frame.set_axis(keeping_surrogates(pd.Index, names), axis="columns")
