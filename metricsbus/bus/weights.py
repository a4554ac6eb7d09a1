"""Reads a small fixed sample of this rank's trainable weights, to show whether training moves them."""

import math
import random
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metricsbus.common.notices import Notices
from metricsbus.common.weight_change import WeightChange

#: The sample is this many draws of a tensor, each with this many of its weights. A read costs one kernel a tensor.
DRAWS, WEIGHTS_PER_DRAW = 16, 128


class WeightSample:
    """Made when training begins. It uses no collective, and waits for the device only here and in ``read``."""

    def __init__(self, trainer: Any, notices: Notices) -> None:
        self._notices, self._since = notices, trainer.state.global_step
        #: Each tensor, with the positions to read in it. A bus that is kept must not keep the model.
        self._positions: list[tuple[weakref.ref[Tensor], Tensor]] = []
        try:
            chosen = _choose(_updated_tensors(trainer))
            self._positions = [(weakref.ref(tensor), positions) for tensor, positions in chosen]
            if chosen:
                dtypes = Counter(tensor.dtype for tensor, positions in chosen for _ in range(len(positions)))
                self._dtype = str(dtypes.most_common(1)[0][0]).removeprefix("torch.")
                self._first = self._last = self._values()
        except Exception as error:
            self._give_up(error)

    def read(self) -> WeightChange | None:
        """For a log. None if these weights cannot be read."""
        if not self._positions:
            return None
        try:
            values = self._values()
        except Exception as error:
            self._give_up(error)
            return None
        with np.errstate(invalid="ignore"):
            differences = np.stack([values, values - self._first, values - self._last])
        size, distance, update = np.where(np.isfinite(differences), np.abs(differences), 0.0)
        self._last = values
        return WeightChange(
            since=self._since,
            dtype=self._dtype,
            count=len(values),
            nonfinite=float(np.mean(~np.isfinite(values))),
            size=float(size.mean()),
            moved=float(np.mean(distance > 0)),
            distance=float(distance.mean()),
            update=float(update.mean()),
        )

    def _values(self) -> np.ndarray:
        parts = []
        for reference, positions in self._positions:
            tensor = reference()
            # An index out of range would be fatal on a GPU, and offloading or resharding can shrink a tensor.
            if tensor is None or (flat := _local(tensor).view(-1)).numel() <= positions[-1]:
                raise LookupError("a sampled tensor has been replaced or resized")
            parts.append(flat.index_select(0, positions.to(flat.device)))
        return torch.cat([part.to(parts[0].device) for part in parts]).cpu().double().numpy()

    def _give_up(self, error: Exception) -> None:
        self._positions = []
        self._notices.warn("weights", f"cannot read the weights ({error!r}), so they are not checked for not_moving.")


def _updated_tensors(trainer: Any) -> list[Tensor]:
    """The optimizer's own tensors, since DeepSpeed adds up in float32 the updates that bf16 weights do not yet show."""
    optimizer = getattr(trainer.deepspeed, "optimizer", None) or trainer.optimizer
    if flat := getattr(optimizer, "fp32_partitioned_groups_flat", None):  # ZeRO-3 empties its groups between steps
        return list(flat)
    held = [tensor for group in getattr(optimizer, "param_groups", ()) for tensor in group["params"]]
    # Optimizers that update each layer during the backward pass give the Trainer a dummy.
    return _trainable(held) or _trainable(list(trainer.model.parameters()))


def _trainable(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.requires_grad]


def _local(tensor: Tensor) -> Tensor:
    """This rank's part of it."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _choose(tensors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Tensors, each with sorted positions in it."""
    sizes = [_readable_size(_local(tensor)) for tensor in tensors]
    if not any(sizes):
        return []
    rng = random.Random(0)
    # By the square root, so that neither the many norms nor one embedding with unused rows fills the sample.
    draws = Counter(rng.choices(range(len(tensors)), [math.sqrt(size) for size in sizes], k=DRAWS))
    chosen = []
    for index, times in draws.items():
        positions = rng.sample(range(sizes[index]), min(sizes[index], times * WEIGHTS_PER_DRAW))
        chosen.append((tensors[index], torch.tensor(sorted(positions), device="cpu")))
    return chosen


def _readable_size(tensor: Tensor) -> int:
    """0 for a tensor that is quantized, offloaded, or not laid out plainly."""
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_meta
    return tensor.numel() if is_plain and tensor.is_floating_point() and tensor.is_contiguous() else 0
