"""Checks the columns of a ``samples()`` call, and copies them so that the caller may go on changing its own."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metricsbus.observations.batch import Batch
from metricsbus.recording import values
from metricsbus.recording.cells import Column, Computed, Listed, Numbers, Tokens
from metricsbus.recording.host_tokens import HostTokens
from metricsbus.recording.rows import HIGH, LOW, USER, Rows
from metricsbus.recording.values import copied
from metricsbus.tensors.devices import send_layout
from metricsbus.tensors.layout import SequenceLayout


def length(columns: Mapping[str, Any]) -> int:
    """The rows in a call made outside a batch."""
    return next((len(column) for column in columns.values() if _has_rows(column)), 1)


def user_rows(columns: Mapping[str, Any], batch: Batch) -> Rows:
    made = {(USER, name): _column(name, given, batch) for name, given in columns.items()}
    if "score" in columns:
        scores, present = values.as_tensor("score", "column", columns["score"])
        if scores.shape not in ((), (batch.size,)):
            raise ValueError(f"samples(): 'score' has shape {list(scores.shape)}; give one number for each example.")
        scores = scores.clone() if present is None else scores.masked_fill(~present, torch.nan)
        made[HIGH] = made[LOW] = Numbers(scores.expand(batch.size))
    return Rows(batch.ids[: batch.real], made)


def _has_rows(column: Any) -> bool:
    is_one_value = isinstance(column, str | bytes | Mapping) or getattr(column, "ndim", 1) == 0
    return hasattr(column, "__len__") and not is_one_value


def _column(name: str, column: Any, batch: Batch) -> Column:
    column = list(column) if isinstance(column, Iterator) else column
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        column = torch.from_numpy(column.copy())
    if isinstance(column, Tensor):
        column = values.as_tensor(name, "column", column)[0].clone()
        if column.ndim == 0:
            return Numbers(column.expand(batch.size))
        if column.ndim == 2 and not column.is_floating_point() and column.dtype != torch.bool:
            if batch.layout is not None and column.shape == batch.layout.mask.shape:
                return _token_column(column, send_layout(batch.layout, column.device))
            if len(column) == batch.size:
                return _token_column(column, SequenceLayout(column >= 0, batch.size))
    if not _has_rows(column):
        return Listed([copied(column)] * batch.size)
    if len(column) != batch.size:
        raise ValueError(f"samples(): the column {name!r} has {len(column)} values for {batch.size} examples.")
    return Numbers(column) if isinstance(column, Tensor) else Listed([copied(item) for item in column])


def _token_column(ids: Tensor, layout: SequenceLayout) -> Column:
    tokens = HostTokens(layout, ids, None)
    return Computed(lambda indices: [Tokens(x[x >= 0]) for x in tokens.read("ids", "all", indices)], tokens.nbytes)
