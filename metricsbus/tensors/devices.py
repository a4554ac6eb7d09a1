"""Moves tensors between the host and a device without making training wait."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from metricsbus.tensors.layout import SequenceLayout

CPU = torch.device("cpu")


@cache
def float64_device(device: torch.device) -> torch.device:
    """``device``, or the host if it has no float64, as on MPS and some XPUs."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device).add_(1)
    except (TypeError, RuntimeError):
        return CPU
    return device


def current_device() -> torch.device | None:
    """This thread's accelerator. None if the process has not used one."""
    for kind in ("cuda", "xpu"):
        if (module := getattr(torch, kind)).is_initialized():
            return torch.device(kind, module.current_device())
    return None


def use_device(device: torch.device | None) -> None:
    """A new thread starts on device 0, where every rank would then take memory for a context of its own."""
    if device is not None:
        getattr(torch, device.type).set_device(device)


def wide(values: Tensor) -> Tensor:
    """In float64 where the device has it."""
    return values.double() if float64_device(values.device) == values.device else values.to(torch.float32)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on ``device``. Only CUDA copies without blocking: on MPS and XPU that can corrupt a temporary."""
    if tensor.device == device:
        return tensor
    if tensor.dtype == torch.float64 and float64_device(device) != device:
        tensor = tensor.float()
    return tensor.to(device, non_blocking=device.type == "cuda")


def send_layout(layout: SequenceLayout, device: torch.device) -> SequenceLayout:
    if layout.mask.device == device:
        return layout
    size = len(layout)
    owners = layout.spread(torch.arange(size, device=layout.mask.device), size)
    return SequenceLayout(send(layout.mask, device), size, send(owners, device) if layout.packed else None)


class HostCopy:
    """A tensor on its way to the host. It holds nothing on the device, and any thread may read it."""

    __slots__ = ("_array", "_arrival", "_device", "_tensor", "nbytes")

    def __init__(self, tensor: Tensor) -> None:
        if tensor.dtype == torch.bfloat16:  # numpy has no such type
            tensor = tensor.float()
        self._tensor = tensor if tensor.is_cpu else tensor.to(CPU, non_blocking=tensor.is_cuda)
        self._arrival = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None
        self._device = tensor.device
        self._array: np.ndarray | None = None
        self.nbytes = self._tensor.untyped_storage().nbytes()

    def arrived(self) -> bool:
        if self._arrival is None:
            return True
        with torch.cuda.device(self._device):  # an event is queried on the thread's current device
            return self._arrival.query()

    def read(self) -> np.ndarray:
        if self._array is None:
            if self._arrival is not None:
                with torch.cuda.device(self._device):
                    if not self._arrival.query():
                        self._arrival.synchronize()
            self._array = np.from_dlpack(self._tensor)
        return self._array
