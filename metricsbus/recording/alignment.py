"""Lines values, weights and slices up with a batch's examples."""

import inspect
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metricsbus.observations.batch import Batch
from metricsbus.tensors.devices import send_layout
from metricsbus.text.labels import Labeler


class Slices(NamedTuple):
    column: str
    labels: Sequence[str]
    #: For each value, its index in ``labels``.
    which: Tensor


def _packed(values: Tensor, batch: Batch) -> bool:
    if batch.layout is None or values.ndim < 2:
        return False
    rows, time = batch.layout.mask.shape
    return values.shape[0] == rows and values.shape[1] in (time, time - 1)


def check_shape(key: str, values: Tensor, batch: Batch) -> bool:
    """Raise unless the values line up with the batch. False for a DataParallel replica's part of it."""
    length = values.shape[0]
    if length == batch.size or (batch.paired and length == 2 * batch.size) or _packed(values, batch):
        return True
    if length < batch.real == batch.size and _in_data_parallel():
        return False
    packed = f", or its shape the packed batch's, {list(batch.layout.mask.shape)}" if batch.layout else ""
    raise ValueError(
        f"{key!r} has shape {list(values.shape)}; its first axis must be the batch's {batch.size} examples{packed}. "
        "To leave values out, pass the whole tensor with mask=; if they are not per example, pass per_example=False."
    )


def examples_of(values: Tensor, batch: Batch) -> Tensor:
    """For each value, its example's index in the batch; padding in a pack gets ``batch.size``."""
    packed = _packed(values, batch)
    indices = torch.arange(len(batch.layout or ()) if packed else len(values), device=values.device) % max(
        batch.size, 1
    )
    if packed:
        assert batch.layout is not None
        indices = send_layout(batch.layout, values.device).spread(indices, batch.size)[:, -values.shape[1] :]
    return indices.reshape(*indices.shape, *[1] * (values.ndim - indices.ndim)).expand(values.shape)


def without_filler(values: Tensor, weights: Tensor | None, batch: Batch) -> Tensor | None:
    """The weights, with none left on filler, nor on a pack's padding."""
    if batch.real == batch.size and not _packed(values, batch):
        return weights
    keep = examples_of(values, batch) < batch.real
    return keep if weights is None else weights.masked_fill(~keep, 0)


def slices(key: str, values: Tensor, batch: Batch | None, by: Any, label: Labeler) -> Slices | None:
    """``by`` is a column's name, or ``{name: labels}``."""
    if isinstance(by, str):
        if batch is None:
            raise ValueError(f"{key!r}: there is no batch to find {by!r} in; pass {{{by!r}: labels}}.")
        column, labels = by, batch.labels(by, label)
    elif isinstance(by, Mapping) and len(by) == 1:
        [(column, given)] = by.items()
        labels = list(map(label, given.tolist() if hasattr(given, "tolist") else given))
        batch = batch or Batch.of(len(values))
        if len(labels) != batch.size:
            raise ValueError(f"{key!r}: slice_by has {len(labels)} labels for {batch.size} examples.")
    else:
        raise TypeError(f"{key!r}: slice_by is a column's name, or {{name: labels}}; got {by!r}.")
    if not batch.real:
        return None
    # Filler has no weight, so any label will do for it; its true label could use up a slice.
    return Slices(column, labels[: batch.real], examples_of(values, batch).flatten().clamp(max=batch.real - 1))


def _in_data_parallel() -> bool:
    frame = inspect.currentframe()
    while frame is not None and not frame.f_code.co_filename.endswith("parallel_apply.py"):
        frame = frame.f_back
    return frame is not None and threading.current_thread() is not threading.main_thread()
