"""Models that FSDP2 has sharded. Every rank must take part in each forward pass of one, and in each gather."""

from typing import Any

import torch
from torch import Tensor, nn


def is_fsdp_module(module: nn.Module) -> bool:
    # Asked of the class, since PEFT passes unknown attributes on; and by name, since importing FSDP is slow.
    return hasattr(type(module), "reshard")


def is_sharded(model: nn.Module) -> bool:
    return any(map(is_fsdp_module, model.modules()))


def reshard(model: nn.Module) -> None:
    """Free the whole weights that a forward pass has left for a backward pass, and put the shards back."""
    module: Any
    for module in filter(is_fsdp_module, model.modules()):
        module.reshard()


def device_mesh(model: nn.Module) -> Any:
    """None if no parameter is sharded."""
    reshard(model)
    return next((weight.device_mesh for weight in model.parameters() if hasattr(weight, "device_mesh")), None)


def compute_device(model: Any) -> torch.device:
    """Where its inputs belong. Offloaded shards are elsewhere."""
    mesh = device_mesh(model) if is_sharded(model) else None
    return model.device if mesh is None else torch.empty(0, device=mesh.device_type).device


def gathered(tensor: Any) -> Tensor:
    """The whole tensor, with no graph."""
    tensor = tensor.detach()
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if hasattr(tensor, "full_tensor") else tensor


def local_shard(tensor: Any) -> Tensor:
    """This rank's part, sharing its memory. A plain tensor is its own part."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
