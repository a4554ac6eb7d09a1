"""Listens to the forward passes that a trainer makes anyway."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def outputs_for(input_ids: Any, modules: Iterable[Any]) -> Iterator[list[Any]]:
    """The outputs, in order, of the calls to ``modules`` that are given this very tensor, or with None, of all.

    A wrapper such as DDP and the model inside it count as one call. The hooks are there for the block only, so the
    model can be copied and saved at any other time, and inside compiled code they trace to nothing.
    """
    outputs: list[Any] = []
    open_calls: list[bool] = []

    def before(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            open_calls.append(input_ids is None or kwargs.get("input_ids", args[0] if args else None) is input_ids)

    def after(module: Any, args: tuple[Any, ...], output: Any) -> None:
        if not torch.compiler.is_compiling() and open_calls.pop() and not open_calls:
            outputs.append(output)

    handles = []
    try:
        for module in {id(module): module for module in modules if isinstance(module, torch.nn.Module)}.values():
            handles.append(module.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
            handles.append(module.register_forward_hook(after))
        yield outputs
    finally:
        for handle in handles:
            handle.remove()


def per_token(output: Any, ids: Tensor, counted: Tensor, extras: bool = True) -> dict[str, Tensor]:
    """A pass's values for ``ids`` from the second token on, as the fields of ``Scored``."""
    width = ids.shape[1] - 1
    if getattr(output, "log_probs", None) is not None:
        fused = {"logprobs": "log_probs", "entropy": "entropy", "mean_logits": "mean_logits", "top1": "is_top1"}
        found = {ours: getattr(output, theirs, None) for ours, theirs in fused.items() if extras or ours == "logprobs"}
        return {
            name: x.detach() if x.shape[1] == width else x[:, -width:] for name, x in found.items() if x is not None
        }

    # Before its fused head, TRL works from logits. Its own helpers give the very values that its loss saw.
    from trl.trainer.utils import entropy_from_logits, selective_log_softmax

    if getattr(output, "logits", None) is None:
        raise ValueError("the model gives neither logits nor log-probs")
    logits, targets = output.logits[:, -width - 1 : -1], ids[:, 1:]
    values = {"logprobs": selective_log_softmax(logits, targets.clamp(min=0)).masked_fill(counted[:, 1:] == 0, 0)}
    if extras:
        values |= {"entropy": entropy_from_logits(logits), "mean_logits": logits.mean(-1)}
        values["top1"] = logits.argmax(-1) == targets
    return values
