"""The ways to spread a bundled trainer over ranks, on CPUs or GPUs."""

import os
from contextlib import contextmanager
from unittest import mock

import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from transformers import AutoModelForCausalLM

DDP, OPTIONS, LOADED = "DDP", "fsdp options", "DistributedConfig"


@contextmanager
def spread(way, folder, **fsdp_config):
    """The model that is saved in `folder`, and the config's options. Build and run the trainer inside the block."""
    AcceleratorState._reset_state()
    state = PartialState(cpu=not torch.cuda.is_available())
    before, create = state.distributed_type, AcceleratorState.__init__

    def create_as_on_gpus(self, *args, fsdp_plugin=None, **kwargs):
        # Accelerate applies its FSDP plugin only on accelerators, though gloo can run it.
        create(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None and self.distributed_type == DistributedType.MULTI_CPU:
            if self._mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self._mixed_precision)
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    loading, options = {}, {}
    if way == LOADED:
        from transformers.distributed import DistributedConfig

        loading["distributed_config"] = DistributedConfig(fsdp_size=state.num_processes)
    elif way == OPTIONS:
        options = {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT", **fsdp_config}}
    try:
        with mock.patch.object(AcceleratorState, "__init__", create_as_on_gpus), mock.patch.dict(os.environ):
            yield AutoModelForCausalLM.from_pretrained(folder, **loading), options
    finally:
        AcceleratorState._reset_state()
        PartialState._shared_state["distributed_type"] = before


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).cpu().clone()


def held_bytes(trainer):
    """What this rank holds of the policy, the reference and the optimizer's state, with any gathered weights."""
    tensors = [*trainer.model.parameters(), *(trainer.ref_model.parameters() if trainer.ref_model else ())]
    tensors += [value for state in trainer.optimizer.state.values() for value in state.values()]
    local = [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors]
    # Not their storage: on a CPU, DistributedConfig's shards are views of the memory-mapped checkpoint.
    return sum(tensor.nbytes for tensor in local)
