"""A pretend GPU, which finds mixed devices and syncs on a CPU.

Every tensor is really on the CPU, and a mark on its storage says whether it would be on the device. Watched code is
told that a marked tensor is on ``cuda:0``, so that it takes the paths that it takes there. Other code is not checked.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
from accelerate import PartialState
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import TrainingArguments

import metricsbus

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_TORCH = str(Path(torch.__file__).parent)

#: These give Python a value, or a tensor whose shape depends on one.
_READS = {"item", "tolist", "equal", "allclose", "is_nonzero", "__bool__", "__int__", "__float__", "__index__"}
_READS |= {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "__contains__"}
#: These take only a shape or a dtype from one of their tensors.
_MAY_MIX = {"view_as", "expand_as", "reshape_as", "is_same_size", "result_type", "__set__", "backward"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}


def on_device(tensor):
    return isinstance(tensor, torch.nn.Parameter) or getattr(tensor.untyped_storage(), "on_device", False)


class PretendDevice(TorchFunctionMode):
    """Counts, by file and line of the code under `watched`, the calls that would fail or wait on a GPU."""

    def __init__(self, *watched):
        super().__init__()
        self.watched = (str(Path(metricsbus.__file__).parent), *watched)
        self.mixed, self.syncs = Counter(), Counter()
        #: How many calls of watched code had a tensor on the device.
        self.seen = 0

    @contextmanager
    def running(self):
        def device(args, set_up=TrainingArguments.device.fget):
            set_up(args)
            return _trainers_device()

        with ExitStack() as stack:
            for name in ("cuda.Event", "cuda.device", "cuda.current_stream", "accelerator.current_stream"):
                stack.enter_context(mock.patch(f"torch.{name}"))
            stack.enter_context(mock.patch.object(TrainingArguments, "device", property(device)))
            yield stack.enter_context(self)

    @contextmanager
    def counting(self, counts):
        """Adds the syncs of this stretch to `counts`."""
        before = self.syncs.copy()
        yield
        counts.update(self.syncs - before)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name, place = dict(kwargs or {}), function.__name__, self._place()
        if name == "__get__":
            return self._attribute(function, args[0], place)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        sources = [on_device(tensor) for tensor in tensors]
        target = self._target(name, args, kwargs)
        if place is not None:
            self.seen += any(sources)
            self.mixed[place] += target is None and _mixes(name, args, tensors, sources)
            self.syncs[place] += _waits(name, args, kwargs, sources, target)
        args = [CPU if _is_cuda(argument) and name == "to" else argument for argument in args]
        kwargs |= {"device": CPU} if _is_cuda(kwargs.get("device")) else {}
        kwargs.pop("pin_memory", None)
        result = args[0].clone() if name == "pin_memory" else function(*args, **kwargs)
        if name == "copy_" or name in _MAY_MIX or name == "__setitem__":
            return result
        if target is not None and tensors and isinstance(result, torch.Tensor) and on_device(result) != target:
            result = result.clone()  # a move makes a copy, where the CPU would hand back the same storage
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and (any(sources) if target is None else target):
                leaf.untyped_storage().on_device = True
        return result

    def _place(self):
        frame = sys._getframe(2)
        while frame.f_code.co_filename.startswith(_TORCH):
            frame = frame.f_back
        file = frame.f_code.co_filename
        return f"{file}:{frame.f_lineno}" if file.startswith(self.watched) else None

    def _attribute(self, getter, tensor, place):
        name, value = getattr(getter.__self__, "__name__", None), getter(tensor)
        if name not in ("device", "is_cuda", "is_cpu") or not on_device(tensor):
            return value
        if place is None:
            return _trainers_device() if name == "device" else value
        return {"device": CUDA, "is_cuda": True, "is_cpu": False}[name]

    def _target(self, name, args, kwargs):
        """Whether the call puts its result on the device, or None if it names no place."""
        if name == "cpu":
            return False
        if name == "copy_":
            return on_device(args[0])
        named = [kwargs.get("device"), *(args[1:2] if name in ("to", "type_as") else ())]
        for where in named:
            if isinstance(where, torch.Tensor):
                return on_device(where)
            if isinstance(where, str | torch.device):
                return _is_cuda(where) or where is _trainers_device()
        return on_device(args[0]) if name == "new_tensor" else None


def _trainers_device():
    """The Trainer's own `cpu` object stands for the device, and any other for the host."""
    return PartialState._shared_state.get("device", CPU)


def _is_cuda(where):
    return isinstance(where, str | torch.device) and str(where).startswith("cuda")


def _mixes(name, args, tensors, sources):
    if name in ("numpy", "__array__"):
        return sources[0]
    if name in _MAY_MIX or not any(sources) or (name in _INDEXING and on_device(args[0])):
        return False
    return any(tensor.ndim > 0 and not there for tensor, there in zip(tensors, sources, strict=True))


def _waits(name, args, kwargs, sources, target):
    if name in ("tensor", "as_tensor", "asarray", "new_tensor") and target:
        return not (isinstance(args[name == "new_tensor"], torch.Tensor) and on_device(args[name == "new_tensor"]))
    if name in ("to", "cpu", "copy_", "type_as", "as_tensor") and target is not None and sources:
        return sources[name == "copy_" and len(sources) > 1] != target and not kwargs.get("non_blocking")
    if not any(sources):
        return False
    if name in _INDEXING:
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        tensors = [index for index in indices if isinstance(index, torch.Tensor)]
        filled = name == "__setitem__" and not isinstance(args[2], torch.Tensor)
        sent = any(isinstance(index, list) for index in indices) or not all(map(on_device, tensors))
        return sent or any(index.ndim == 0 or (index.dtype == torch.bool and not filled) for index in tensors)
    if name == "repeat_interleave":
        return isinstance(args[min(1, len(args) - 1)], torch.Tensor) and "output_size" not in kwargs
    return name in _READS or (name == "where" and len(args) == 1)
