"""Turns whatever a user's call was given into tensors."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metricsbus.tensors.devices import float64_device, send

#: The number of the backward pass that is running, or -1.
backward_pass = torch._C._current_graph_task_id  # noqa: SLF001

_IMMUTABLE = {str, int, float, bool, type(None)}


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
            values, factor = send(values, device), send(factor, device)
        if weights is not None:
            earlier = send(weights, values.device)
            earlier = earlier.reshape(*earlier.shape, *[1] * (factor.ndim - earlier.ndim))
            wide_type = torch.float64 if float64_device(values.device) == values.device else torch.float32
            factor = torch.where((earlier == 0) | (factor == 0), 0, earlier.to(wide_type) * factor)
        weights = factor
    return values, weights


def owned(tensor: Tensor) -> Tensor:
    """A copy, since the caller may change its tensor before the window is reduced."""
    return tensor.clone(memory_format=torch.contiguous_format)


def recomputing() -> bool:
    """Whether a backward pass is running a checkpointed forward pass again, as opposed to a hook."""
    if backward_pass() == -1:
        return False
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_code.co_filename.endswith(("checkpoint.py", "checkpointing.py")):
            return True
        frame = frame.f_back
    return False


def copied(item: Any, depth: int = 0) -> Any:
    """Lists, dicts and tensors that their owner may go on to change. Anything else is shared."""
    if type(item) is dict and depth < 8:
        return {key: x if type(x) in _IMMUTABLE else copied(x, depth + 1) for key, x in item.items()}
    if type(item) is list and depth < 8:
        return [x if type(x) in _IMMUTABLE else copied(x, depth + 1) for x in item]
    return item.detach().clone() if isinstance(item, Tensor) else item
