"""What the core needs to know of a causal language model. Each fact is found by trying it, once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from metricsbus.common.swapping import swapped
from metricsbus.core import sharding

_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
_known: WeakKeyDictionary[nn.Module, dict[Any, Any]] = WeakKeyDictionary()


def language_model(model: Any) -> Any:
    """The transformers model inside the wrappers of DDP, FSDP, DeepSpeed and PEFT."""
    while isinstance(getattr(model, "module", None), nn.Module):
        model = model.module
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def output_head(model: nn.Module) -> nn.Module | None:
    """The layer that makes the logits, if a call of the model would notice it being replaced."""
    if isinstance(model, nn.DataParallel) or hasattr(_local(model), "_orig_mod"):
        return None
    return getattr(language_model(model), "get_output_embeddings", lambda: None)()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no graph. Afterwards each module has the mode it had, and a sharded one holds only its shards."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            yield
        sharding.reshard(model)
    finally:
        for module in training:
            module.training = True


@contextmanager
def replaced(head: nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """The model's own call still runs, so DDP, FSDP and autocast see an ordinary forward pass."""
    with swapped(vars(head), forward=forward):
        yield


def returns_head_output(model: nn.Module, head: nn.Module, device: torch.device) -> bool:
    """False for a model that caps, scales, casts down or gathers its logits after the head."""
    known = _known.setdefault(language_model(model), {})
    if "plain head" not in known:
        marked = torch.tensor([[[-900.1, -0.3, 7.7, 500.3]]], device=device)
        try:
            with evaluating(model), replaced(head, lambda states: marked.clone()):
                logits = _local(model)(input_ids=torch.ones(1, 1, dtype=torch.long, device=device)).logits
            # FSDP2's mixed precision casts every output down, which is not the model's doing.
            dtypes = (torch.float32, torch.bfloat16, torch.float16) if sharding.is_sharded(model) else (torch.float32,)
            known["plain head"] = any(torch.equal(logits.to(marked), marked.to(dtype).to(marked)) for dtype in dtypes)
        except (RuntimeError, IndexError):  # it treats the last axis as the vocabulary
            known["plain head"] = False
    return known["plain head"]


def require_isolation(model: nn.Module, device: torch.device) -> None:
    """Refuse a model in which a packed sequence can see the one before it."""
    inner = language_model(model)
    attention = getattr(getattr(inner, "config", None), "_attn_implementation", None)
    known = _known.setdefault(inner, {})
    if ("leak", attention) not in known:
        known["leak", attention] = _carried_state(inner) or _observed_leak(model, device)
    if reason := known["leak", attention]:
        raise ValueError(
            f"{type(inner).__name__} cannot keep packed sequences apart: {reason}. "
            "Use padded batches (padding_free=False)."
        )


def _carried_state(inner: Any) -> str | None:
    # Not left to the trial: a path whose weights start at 0 would only leak once it is trained.
    config = inner.config.get_text_config() if hasattr(getattr(inner, "config", None), "get_text_config") else None
    if others := sorted(set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS):
        return f"its {', '.join(others)} layers carry state from token to token"
    return "it carries a recurrent state from token to token" if getattr(inner, "_is_stateful", False) else None


def _observed_leak(model: nn.Module, device: torch.device) -> str | None:
    """Put two different sequences in front of a third, and see if its logits move."""
    positions = torch.tensor([[*range(12), 0, 1]], device=device)
    packs = [torch.tensor([[*first * 6, 2, 3]], device=device) for first in ([2, 3], [4, 5])]
    try:
        with evaluating(model):
            one, other = (
                _local(model)(input_ids=ids, position_ids=positions, use_cache=False).logits[0, -2:].float()
                for ids in packs
            )
    except TypeError as error:
        return f"it does not take a packed batch ({error})"
    moved = float((one - other).norm() / (one - one.mean(-1, keepdim=True)).norm().clamp(min=1e-30))
    # Experts batch the tokens that are routed to them, so rounding does depend on a token's neighbours.
    allowed = 0.03 if any("expert" in name for name, _ in model.named_modules()) else 1e-5
    return None if moved <= allowed else f"changing one sequence moved the next one's logits by {moved:.2%}"


def _local(model: nn.Module) -> nn.Module:
    """A call through DDP is a collective."""
    return model.module if isinstance(model, DistributedDataParallel) else model
