"""Records the forward passes that a trainer makes anyway."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

#: Our name for each of the fused head's values, and TRL's.
_FUSED = (("logprobs", "log_probs"), ("entropy", "entropy"), ("mean_logits", "mean_logits"), ("top1", "is_top1"))


class ForwardPasses:
    """Collects, in order, the outputs of the calls to ``modules`` that are given this very tensor; with None, of all.

    A wrapper such as DDP and the model inside it count as one call. The hooks are there for the block only, so the
    model can be copied and saved at any other time, and inside compiled code they trace to nothing.
    """

    def __init__(self, input_ids: Any, modules: Iterable[Any]) -> None:
        self._input_ids, self._modules = input_ids, modules
        self._outputs: list[Any] = []
        self._open_calls: list[bool] = []
        self._handles: list[Any] = []

    def __enter__(self) -> list[Any]:
        for module in self._modules:
            if isinstance(module, torch.nn.Module):
                self._handles.append(module.register_forward_pre_hook(self._before, with_kwargs=True, prepend=True))
                self._handles.append(module.register_forward_hook(self._after))
        return self._outputs

    def __exit__(self, *error: object) -> None:
        for handle in self._handles:
            handle.remove()

    def _before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            wanted = self._input_ids
            self._open_calls.append(wanted is None or kwargs.get("input_ids", args[0] if args else None) is wanted)

    def _after(self, module: Any, args: tuple[Any, ...], output: Any) -> None:
        if not torch.compiler.is_compiling() and self._open_calls.pop() and not self._open_calls:
            self._outputs.append(output)


def shows_tokens(output: Any, vocabulary: int) -> bool:
    """Whether a pass gave log-probs or logits.

    Unsloth may give hidden states as ``logits``. Looking a token up in those is an error that CUDA does not survive.
    """
    logits = getattr(output, "logits", None)
    has_logits = isinstance(logits, Tensor) and logits.ndim == 3 and logits.shape[-1] >= vocabulary
    return has_logits or getattr(output, "log_probs", None) is not None


def per_token(output: Any, ids: Tensor, counted: Tensor, extras: bool = True) -> dict[str, Tensor]:
    """A pass's values for ``ids`` from the second token on, as the fields of ``Scored``, with no graph."""
    if getattr(output, "log_probs", None) is None:
        return _from_logits(output, ids, counted, extras)
    found, width = {}, ids.shape[1] - 1
    for ours, theirs in _FUSED if extras else _FUSED[:1]:
        if (values := getattr(output, theirs, None)) is not None:
            found[ours] = held(values if values.shape[1] == width else values[:, -width:])
    return found


def held(output: Tensor) -> Tensor:
    """A model's output, fit to keep: a CUDA graph writes each pass's outputs over those of the last."""
    output = output.detach() if output.requires_grad else output
    return output if output.is_cpu else output.clone()


@torch.no_grad()
def _from_logits(output: Any, ids: Tensor, counted: Tensor, extras: bool) -> dict[str, Tensor]:
    # Before its fused head, TRL works from logits. Its own helpers give the very values that its loss saw.
    from trl.trainer.utils import entropy_from_logits, selective_log_softmax

    logits, targets = output.logits.detach()[:, -ids.shape[1] : -1], ids[:, 1:]
    values = {"logprobs": selective_log_softmax(logits, targets.clamp(min=0)).masked_fill(counted[:, 1:] == 0, 0)}
    if extras:
        values |= {"entropy": entropy_from_logits(logits), "mean_logits": logits.mean(-1)}
        values["top1"] = logits.argmax(-1) == targets
    return values
