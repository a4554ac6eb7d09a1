"""Two ways to get a policy's weights into a vLLM server: a shared folder, and TRL's communicator."""

import copy
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from metricsbus.common.swapping import swapped
from metricsbus.core import sharding
from metricsbus.core.models import language_model
from metricsbus.core.server import RolloutError, Server

#: Where a communicator can run.
DIRECT_DEVICES = ("cuda", "xpu")


Weights = Iterator[tuple[str, Tensor]]


def served_weights(model: Any, values: bool = True) -> Weights:
    """The weights under the base model's names, with adapters merged into copies. A tied weight comes once.

    Sharded weights are gathered one at a time, so every rank must run through them all. Without ``values`` nothing is
    merged or gathered, which gives the same names, dtypes and shapes at no cost.
    """
    inner = language_model(model)
    if getattr(inner, "is_quantized", False):
        raise ValueError("the weights of a quantized model cannot be sent to a vLLM server.")
    if not sharding.is_sharded(model) and sharding.device_mesh(model) is not None:
        raise ValueError("the weights of a tensor-parallel model cannot be sent to a vLLM server.")
    ends = (inner.get_input_embeddings(), inner.get_output_embeddings())
    if getattr(inner.config, "tie_word_embeddings", False) and any(next(end.children(), None) for end in ends):
        raise ValueError("the server ties this model's embeddings to its head, so neither can have an adapter.")
    sharding.reshard(model)
    return _walk(inner, "", {}, values)


def _walk(module: Any, prefix: str, seen: dict[int, Tensor] | None, values: bool) -> Weights:
    if (checkpointed := dict(module.named_children()).get("_checkpoint_wrapped_module")) is not None:
        yield from _walk(checkpointed, prefix, seen, values)
    elif hasattr(module, "base_layer"):
        if values:
            # Merging in place and undoing it would round the frozen weights a little further at every sync.
            module = _whole_copy(module)
            with torch.no_grad():
                module.merge()
        yield from _walk(module.base_layer, prefix, None, values)
    elif hasattr(module, "token_adapter"):
        yield from _walk(module.token_adapter, prefix, seen, values)
    elif hasattr(module, "original_module"):
        trained = [module.modules_to_save[name] for name in module.active_adapters if name in module.modules_to_save]
        yield from _walk(trained[0] if trained else module.original_module, prefix, seen, values)
    else:
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if name not in module._non_persistent_buffers_set and id(tensor) not in (seen or ()):  # noqa: SLF001
                if seen is not None:
                    seen[id(tensor)] = tensor
                yield prefix + name, sharding.gathered(tensor) if values else tensor.detach()
        for name, child in module.named_children():
            yield from _walk(child, f"{prefix}{name}.", seen, values)


def _whole_copy(module: nn.Module) -> nn.Module:
    """A copy with gathered weights, to merge an adapter into. FSDP2 refuses ``deepcopy``."""
    twin = object.__new__(type(module))
    state: dict[str, Any] = dict(vars(module))
    state |= {name: copy.copy(x) for name, x in state.items() if isinstance(x, dict | list | set)}
    for name, weight in module.named_parameters(recurse=False):
        state["_parameters"][name] = nn.Parameter(sharding.gathered(weight).clone(), requires_grad=False)
    state["_modules"] = {name: None if x is None else _whole_copy(x) for name, x in state["_modules"].items()}
    vars(twin).update(state)
    return twin


def sync_by_folder(server: Server, model: Any, weights: Weights, shared: Path) -> None:
    """The server takes a partial checkpoint without a word and dies of a missing one, so each gets a new folder."""
    inner, on_host = language_model(model), {name: tensor.cpu() for name, tensor in weights}
    folder = shared.resolve() / f"weights-{uuid.uuid4().hex}"
    try:
        # With a distributed config, transformers would gather the weights again, and wait for the other ranks.
        with swapped(vars(inner.config), distributed_config=None):
            inner.save_pretrained(folder, state_dict=on_host, is_main_process=True)
        for file in folder.iterdir():
            file.chmod(folder.stat().st_mode & 0o666)  # safetensors writes for the owner alone, whatever the umask
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    try:
        request = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        server.call("/collective_rpc", request, retry=False)
    except RolloutError as error:
        # The folder stays: after a timeout the server may still be reading it.
        raise RolloutError(
            f"the server did not load {folder}. It must see that path, and run with VLLM_SERVER_DEV_MODE=1. {error}"
        ) from None
    shutil.rmtree(folder)
    reply = server.call("/reset_prefix_cache", {})
    if isinstance(reply, dict) and reply.get("success") is False:
        raise RolloutError("the server kept activations of the old weights; is another client using it?")


class Communicator:
    """Sends weights from device to device. It connects on first use, and again after ``close``."""

    def __init__(self, server: Server, group_port: int) -> None:
        self._server, self._group_port = server, group_port
        self._client: Any = None

    def sync(self, model: Any, weights: Weights) -> None:
        announced = [
            (name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape))
            for name, tensor in served_weights(model, values=False)
        ]
        if self._client is None:
            self._client = self._connect(sharding.compute_device(language_model(model)))
        # One request announces every tensor. The client then packs them into batches as they are made.
        with self._client.weight_update():
            self._client.update_named_params(announced, weights)
        self._client.reset_prefix_cache()

    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            client.close_communicator()

    def _connect(self, device: torch.device) -> Any:
        if device.type not in DIRECT_DEVICES:
            raise ValueError(f"a model on {device.type} can only send its weights through a folder: set sync_dir.")
        from trl.generation.vllm_client import VLLMClient

        url, timeout = self._server.url, self._server.timeout
        client = VLLMClient(base_url=url, group_port=self._group_port, connection_timeout=timeout)
        try:
            client.init_communicator(device=device)
        except BaseException:
            client.close_communicator()
            raise
        return client
