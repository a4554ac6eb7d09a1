"""Counts collectives and device reads."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_WAITING = ("_local_scalar_dense", "item", "nonzero", "masked_select", "equal", "is_nonzero", "unique")


@contextmanager
def counting():
    counts = Counter()

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            counts["collectives"] += "c10d" in function.namespace and "wait" not in function.__name__
            indices = args[1] if function.__name__.startswith("index.") else ()
            by_mask = any(index is not None and index.dtype == torch.bool for index in indices)
            counts["reads"] += by_mask or function.__name__.startswith(_WAITING)
            return function(*args, **kwargs or {})

    def counted(name):
        method = getattr(torch.Tensor, name)
        return lambda *args, **kwargs: (counts.update(["reads"]), method(*args, **kwargs))[1]

    with ExitStack() as stack:
        for name in ("tolist", "numpy", "cpu"):
            stack.enter_context(mock.patch.object(torch.Tensor, name, counted(name)))
        stack.enter_context(Operators())
        yield counts
