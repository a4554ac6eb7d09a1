"""Checks what a call was given, and lines values, weights and slices up with the batch's examples."""

import sys
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metricsbus.recording import keys
from metricsbus.recording.batch import Batch
from metricsbus.recording.window import Slices, float64_device

#: The number of the backward pass that is running, or -1.
backward_pass = torch._C._current_graph_task_id


def as_tensor(key: str, role: str, given: Any) -> tuple[Tensor, Tensor | None]:
    """``given`` without its graph, and where it holds a None, which values are there."""
    if isinstance(given, Tensor):
        tensor = (given if type(given) is Tensor else _local(given)).detach()
        if tensor.is_complex():
            raise TypeError(f"{key!r}: the {role} is complex; record its real part or its magnitude.")
        if tensor.is_floating_point() and tensor.element_size() == 1:
            tensor = tensor.float()  # few kernels take 8-bit floats
        return tensor.to_dense(), None
    if isinstance(given, list | tuple) and given and all(isinstance(item, Tensor) for item in given):
        if len({item.shape for item in given}) > 1:
            raise ValueError(f"{key!r}: the {role} has rows of different lengths; pad them and pass mask=.")
        return as_tensor(key, role, torch.stack([item.detach().to(given[0].device) for item in given]))
    if isinstance(given, list | tuple):
        given = [item.detach().cpu().double().tolist() if isinstance(item, Tensor) else item for item in given]
    try:
        array = np.asarray(given)
    except ValueError:
        raise ValueError(f"{key!r}: the {role} has rows of different lengths; pad them and pass mask=.") from None
    present = None
    if array.dtype == object:
        present = np.not_equal(array, np.array(None))
        if not any(isinstance(item, str | bytes) for item in array.flat):
            try:
                array = np.where(present, array, 0).astype(np.float64)
            except (TypeError, ValueError):
                array = np.asarray(given)
    if array.dtype.kind not in "biuf":
        shown = repr(given)[:60]
        raise TypeError(f"{key!r}: the {role} must be numbers, got {shown}. Text belongs in samples().")
    return torch.from_numpy(array.astype(np.float64)), None if present is None else torch.as_tensor(present)


def _local(tensor: Any) -> Tensor:
    """A DTensor's values on this rank. Data-parallel shards are this rank's examples; all else is made whole."""
    if not hasattr(tensor, "placements"):
        return tensor
    from torch.distributed.tensor import Replicate

    names = tensor.device_mesh.mesh_dim_names or [""] * len(tensor.placements)
    wanted = [p if p.is_shard() and n != "tp" else Replicate() for n, p in zip(names, tensor.placements, strict=True)]
    local = tensor.detach().redistribute(placements=wanted).to_local()
    return local.wait() if hasattr(local, "wait") else local


def weighed(key: str, value: Any, mask: Any, weight: Any) -> tuple[Tensor, Tensor | None]:
    """Values and weights of one shape on one device. They may share memory with the caller's."""
    values, present = as_tensor(key, "value", value)
    factors = [] if present is None else [present]
    for role, given in (("mask", mask), ("weight", weight)):
        if given is None:
            continue
        factor, _ = as_tensor(key, role, given)
        if not isinstance(given, Tensor) and not bool(((factor >= 0) & factor.isfinite()).all()):
            raise ValueError(f"{key!r}: the {role} must be finite and not negative.")
        if factor.shape != values.shape:
            # Axes line up from the left, since the first one is the examples.
            axes = max(values.ndim, factor.ndim)
            wide = [t.reshape(*t.shape, *[1] * (axes - t.ndim)) for t in (values, factor)]
            if any(a != b and 1 not in (a, b) for a, b in zip(wide[0].shape, wide[1].shape, strict=True)):
                raise ValueError(f"{key!r}: a {role} of shape {list(factor.shape)} does not fit {list(values.shape)}.")
            values, factor = torch.broadcast_tensors(*wide)
        factors.append(factor)
    weights = None
    for factor in factors:
        if factor.device != values.device:
            device = factor.device if values.device.type == "cpu" else values.device
            values, factor = _moved(values, device), _moved(factor, device)
        if weights is not None:
            earlier = _moved(weights, values.device)
            earlier = earlier.reshape(*earlier.shape, *[1] * (factor.ndim - earlier.ndim))
            wide_type = torch.float64 if float64_device(values.device) == values.device else torch.float32
            factor = torch.where((earlier == 0) | (factor == 0), 0, earlier.to(wide_type) * factor)
        weights = factor
    return values, weights


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.dtype == torch.float64 and float64_device(device) != device:
        tensor = tensor.float()
    return tensor.to(device, non_blocking=tensor.device.type == "cpu")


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
    if length < batch.real == batch.size and _called_from("parallel_apply.py"):
        return False
    packed = f", or its shape the packed batch's, {list(batch.layout.mask.shape)}" if batch.layout else ""
    raise ValueError(
        f"{key!r} has shape {list(values.shape)}; its first axis must be the batch's {batch.size} examples{packed}. "
        "To leave values out, pass the whole tensor with mask=; if they are not per example, pass per_example=False."
    )


def examples_of(values: Tensor, batch: Batch) -> Tensor:
    """For each value, its example's place in the batch; padding in a pack gets ``batch.size``."""
    packed = _packed(values, batch)
    places = torch.arange(len(batch.layout or ()) if packed else len(values), device=values.device) % max(batch.size, 1)
    if packed:
        assert batch.layout is not None
        places = batch.layout.spread(places, batch.size)[:, -values.shape[1] :]
    return places.reshape(*places.shape, *[1] * (values.ndim - places.ndim)).expand(values.shape)


def without_filler(values: Tensor, weights: Tensor | None, batch: Batch, real: int) -> Tensor | None:
    """The weights, with none left on the examples from ``real`` on, nor on a pack's padding."""
    if real == batch.size and not _packed(values, batch):
        return weights
    keep = examples_of(values, batch) < real
    return keep if weights is None else weights.masked_fill(~keep, 0)


def sliced(key: str, values: Tensor, batch: Batch | None, by: Any) -> Slices | None:
    """``by`` is a column's name, or ``{name: labels}``."""
    if isinstance(by, str):
        if batch is None:
            raise ValueError(f"{key!r}: there is no batch to find {by!r} in; pass {{{by!r}: labels}}.")
        column, labels = by, batch.labels(by)
    elif isinstance(by, Mapping) and len(by) == 1:
        [(column, given)] = by.items()
        labels = [keys.label(item) for item in (given.tolist() if hasattr(given, "tolist") else given)]
        batch = batch or Batch.of(len(values))
        if len(labels) != batch.size:
            raise ValueError(f"{key!r}: slice_by has {len(labels)} labels for {batch.size} examples.")
    else:
        raise TypeError(f"{key!r}: slice_by is a column's name, or {{name: labels}}; got {by!r}.")
    if not batch.real:
        return None
    # Filler has no weight, so any label will do for it; its own could use up a slice.
    return Slices(column, labels[: batch.real], examples_of(values, batch).flatten().clamp(max=batch.real - 1))


def owned(tensor: Tensor) -> Tensor:
    """A flat copy, since the caller may change its tensor before the window is reduced."""
    return tensor.clone() if tensor.ndim == 1 else tensor.clone(memory_format=torch.contiguous_format).view(-1)


def recomputing() -> bool:
    """Whether a backward pass is running a checkpointed forward pass again, as opposed to a hook."""
    if backward_pass() == -1:
        return False
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_code.co_filename.endswith(("checkpoint.py", "checkpointing.py")):
            return True
        frame = frame.f_back
    return False


def _called_from(filename: str) -> bool:
    frame = sys._getframe(1)
    while frame.f_back is not None and not frame.f_code.co_filename.endswith(filename):
        frame = frame.f_back
    return frame.f_back is not None and threading.current_thread() is not threading.main_thread()
