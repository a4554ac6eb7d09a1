"""Checks the columns of a ``samples()`` call, and copies them so that the caller may go on changing its own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metricsbus.recording import values
from metricsbus.recording.batch import Batch
from metricsbus.recording.cells import TokenColumn

RESERVED = ("format", "step", "split", "time", "tokens")


def length(columns: Mapping[str, Any]) -> int:
    """The rows in a call made outside a batch."""
    return next((len(column) for column in columns.values() if _has_rows(column)), 1)


def checked(columns: Mapping[str, Any], batch: Batch) -> tuple[dict[str, Any], Tensor | None]:
    """The columns as they are held, and the scores that rank their rows."""
    held = {name: _column(name, column, batch) for name, column in columns.items()}
    if "score" not in held:
        return held, None
    scores, present = values.as_tensor("score", "column", held["score"])
    if scores.shape != (batch.size,):
        raise ValueError(f"samples(): 'score' has shape {list(scores.shape)}; give one number for each example.")
    return held, scores if present is None else scores.masked_fill(~present, torch.nan)


def _has_rows(column: Any) -> bool:
    return (
        hasattr(column, "__len__") and not isinstance(column, str | bytes | Mapping) and getattr(column, "ndim", 1) > 0
    )


def _column(name: str, column: Any, batch: Batch) -> Any:
    if name in RESERVED:
        raise ValueError(f"samples(): the column name {name!r} is taken, as are all of {', '.join(RESERVED)}.")
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        column = torch.from_numpy(column.copy())
    if isinstance(column, Tensor):
        column = values.as_tensor(name, "column", column)[0].clone()
        if column.ndim == 0:
            return column.expand(batch.size)
        if column.ndim == 2 and not column.is_floating_point() and column.dtype != torch.bool:
            if batch.layout is not None and column.shape == batch.layout.mask.shape:
                return TokenColumn(column, layout=batch.layout)
            if len(column) == batch.size:
                return TokenColumn(column)
    if not _has_rows(column):
        return [column] * batch.size
    if len(column) != batch.size:
        raise ValueError(f"samples(): the column {name!r} has {len(column)} values for {batch.size} examples.")
    return column if isinstance(column, Tensor) else [_copied(item) for item in column]


def _copied(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.detach().clone()
    return list(item) if isinstance(item, list) else item
