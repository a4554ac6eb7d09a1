"""The reference policy: a frozen model, or the policy itself with its initial adapter."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from metricsbus.core import sharding


def frozen_copy(model: Any) -> Any:
    if not sharding.is_sharded(model):
        return copy.deepcopy(model)
    if not getattr(model, "is_distributed_loading_by_transformers", False):
        raise ValueError("a model that is sharded already cannot be copied; pass ref_model.")
    # FSDP2 refuses deepcopy. Loading again gives the same shards without ever holding the whole model.
    config = model.config
    twin = type(model).from_pretrained(
        config.name_or_path,
        config=copy.deepcopy(config),
        distributed_config=copy.deepcopy(config.distributed_config),
        dtype=model.dtype,
    )
    twin.load_state_dict(model.state_dict())  # the policy may have changed since it was loaded
    return twin


def sharded_like(policy: Any, reference: Any) -> Any:
    """Shard a whole model, layer by layer, as ``DistributedConfig`` has sharded the policy."""
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    config = getattr(policy.config, "distributed_config", None)
    options: dict[str, Any] = {"mesh": sharding.device_mesh(policy)}
    if getattr(config, "fsdp_mixed_precision", False):
        options["mp_policy"] = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    if getattr(config, "fsdp_cpu_offload", False):
        options["offload_policy"] = CPUOffloadPolicy()
    layer_names = getattr(reference, "_no_split_modules", None) or ()
    layers = [module for module in reference.modules() if type(module).__name__ in layer_names]
    for module in (*reversed(layers), reference):
        fully_shard(module, **options)
    return reference


class InitialWeights:
    """A copy of a model's trainable weights, or of this rank's shards of them."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._weights = {
            name: sharding.local_shard(weight).clone()
            for name, weight in self._current().items()
            if weight.requires_grad
        }

    @contextmanager
    def restored(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _current(self) -> Mapping[str, Tensor]:
        sharding.reshard(self._model)
        return dict(self._model.named_parameters())

    def _swap(self) -> None:
        current = self._current()
        for name, saved in self._weights.items():
            weight, shard = current[name], sharding.local_shard(current[name])
            if hasattr(weight, "to_local"):
                self._weights[name] = shard.clone()
                shard.copy_(saved)  # FSDP2 gathers from this very memory
            else:
                self._weights[name], weight.data = shard, saved.to(shard)
        torch.clear_autocast_cache()  # it knows a weight by identity
