"""A run's tables in pandas."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from metricsbus.common.notices import Notices
from metricsbus.reader import Run, find_record
from metricsbus.reader.points import read_points
from metricsbus.sinks.optional import require
from metricsbus.store.folder import METRICS
from metricsbus.store.lines import Head, NumbersLine

if TYPE_CHECKING:
    import pandas

_NUMBER_TYPES = {"step": "int64", "time": "float64"}


@dataclass(frozen=True)
class _Wanted:
    """None stands for all."""

    steps: Collection[int] | None
    splits: Collection[str] | None
    columns: Sequence[str] | None

    def has(self, step: int, split: str) -> bool:
        return (self.steps is None or step in self.steps) and (self.splits is None or split in self.splits)

    def among(self, columns: Collection[str]) -> list[str]:
        if unknown := [name for name in self.columns or () if name not in columns]:
            raise ValueError(f"there is no column {unknown[0]!r}; the columns are {list(columns)}.")
        return list(columns if self.columns is None else self.columns)


def load_run(
    path: str | os.PathLike[str],
    table: str = "metrics",
    *,
    steps: int | Iterable[int] | None = None,
    splits: str | Iterable[str] | None = None,
    columns: str | Iterable[str] | None = None,
) -> "pandas.DataFrame":
    """One table of a run, in the order logged. ``path`` is the run's ``output_dir`` or its ``metricsbus`` folder.

    - ``metrics``: a row for each number, with ``step``, ``split``, ``key``, ``value``, ``count``, ``exactness`` and
      ``time``. The key has no prefix: ``eval_a_reward`` is the key ``reward`` of the split ``eval_a``.
    - ``examples``: a row for each example seen, with ``step``, ``split``, ``prompt_id`` and the table's columns.
    - ``prompts``: a row for each prompt and split, with its attempts and how many were right.
    - ``samples``: the few rows sampled for each log. They favour extremes, so compute nothing from them.
    - ``alerts``: a row for each alert, with ``step``, ``split``, ``name``, ``message`` and ``time``.

    ``steps``, ``splits`` and ``columns`` each take one value or several, such as ``range(100, 200)``.
    """
    if table not in _LOADERS:
        raise ValueError(f"the table is one of {', '.join(_LOADERS)}; got {table!r}.")
    wanted = _Wanted(_several("steps", steps, int), _several("splits", splits, str), _several("columns", columns, str))
    run = Run(find_record(path), mark_later=table == "prompts")
    require("pandas", "load_run")
    frame, notices = _LOADERS[table](run, wanted), Notices()
    for gap in run.gaps() if table in ("examples", "prompts") else run.table_gaps() if table == "samples" else ():
        notices.warn(gap, gap)
    if wanted.splits and not len(frame):
        # Not an error: a live run may not have reached its first evaluation.
        logged = list(dict.fromkeys(line.split for line in run.read(METRICS, Head)))
        if logged and not any(split in logged for split in wanted.splits):
            notices.warn("splits", f"{run.name} has no rows in {list(wanted.splits)}; it has logged {logged}.")
    return frame


def _several(argument: str, given: Any, kind: type) -> Any:
    if given is None or (kind is int and isinstance(given, range)):
        return given
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    if wrong := [value for value in values if not isinstance(value, kind)]:
        raise TypeError(f"{argument} takes one {kind.__name__} or several; got {wrong[0]!r}.")
    return dict.fromkeys(values)


def _keeping_surrogates(kind: Any, values: Sequence[Any], dtype: str | None = None) -> Any:
    try:
        return kind(values, dtype=dtype)
    except (UnicodeEncodeError, OverflowError):  # Arrow-backed strings cannot hold a lone surrogate
        return kind(values, dtype=object)


def _frame(columns: Mapping[str, Any]) -> "pandas.DataFrame":
    import pandas as pd

    frame = pd.DataFrame(dict(enumerate(columns.values())), copy=False)
    frame.columns = _keeping_surrogates(pd.Index, list(columns))
    return frame


def _from_rows(rows: Sequence[Mapping[str, Any]], names: Iterable[str]) -> "pandas.DataFrame":
    import pandas as pd

    return _frame(
        {
            name: _keeping_surrogates(pd.Series, [row.get(name) for row in rows], _NUMBER_TYPES.get(name))
            for name in names
        }
    )


def _metrics(run: Run, wanted: _Wanted) -> "pandas.DataFrame":
    import pandas as pd

    lines = run.read(METRICS, NumbersLine)
    points = read_points(lines if wanted.steps is None else (line for line in lines if line.step in wanted.steps))
    rows: Any = slice(None)
    if wanted.splits is not None:
        rows = np.array([key.split in wanted.splits for key, _ in points.series], dtype=bool)[points.series_index]

    def labels(texts: list[str]) -> Any:
        distinct = _keeping_surrogates(pd.Series, texts)
        return pd.Series(distinct.array.take(points.series_index[rows]), dtype=distinct.dtype, copy=False)

    makers: dict[str, Callable[[], Any]] = {
        "step": lambda: points.steps[points.log_index[rows]],
        "split": lambda: labels([key.split for key, _ in points.series]),
        "key": lambda: labels([key.unprefixed for key, _ in points.series]),
        "value": lambda: points.value[rows],
        "count": lambda: points.count[rows],
        "exactness": lambda: labels([mark for _, mark in points.series]),
        "time": lambda: points.times[points.log_index[rows]],
    }
    return _frame({name: makers[name]() for name in wanted.among(makers)})


def _samples(run: Run, wanted: _Wanted) -> "pandas.DataFrame":
    rows, names = [], dict.fromkeys(("step", "split", "time"))
    for table in run.samples():
        for row in table.rows:
            names.update(dict.fromkeys(row))
            if wanted.has(table.step, table.split):
                row = row if wanted.columns is None else {name: row.get(name) for name in wanted.columns}
                rows.append(row | {"step": table.step, "split": table.split, "time": table.time})
    return _from_rows(rows, wanted.among(names))


def _alerts(run: Run, wanted: _Wanted) -> "pandas.DataFrame":
    rows = [alert for alert in run.alerts() if wanted.has(alert["step"], alert["split"])]
    return _from_rows(rows, wanted.among(["step", "split", "name", "message", "time"]))


def _prompts(run: Run, wanted: _Wanted) -> "pandas.DataFrame":
    from metricsbus.analysis.prompts import prompt_table

    if wanted.steps is not None:
        raise ValueError("the prompts table covers the whole run, so it takes no steps. Load the examples instead.")
    if not run.has_examples:
        names = ["split", "prompt_id", "prompt", "attempts", "right", "mean_reward", "status"]
        return _from_rows([], wanted.columns or names)
    frame = prompt_table(run, wanted.splits, wanted.columns is None or "prompt" in wanted.columns).to_pandas()
    return frame[wanted.among(list(frame))]


def _examples(run: Run, wanted: _Wanted) -> "pandas.DataFrame":
    from metricsbus.reader.frame import load_examples

    return _frame(load_examples(run, wanted.steps, wanted.splits, wanted.among))


_LOADERS = {"metrics": _metrics, "examples": _examples, "prompts": _prompts, "samples": _samples, "alerts": _alerts}
