"""Unsloth's losses work from hidden states, so the model's outputs say nothing of single tokens. This gets the rest."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from metricsbus.adapters.forward import held
from metricsbus.adapters.generic import inputs_of
from metricsbus.adapters.module_functions import wrapped_functions
from metricsbus.adapters.offline import DPO, SFT
from metricsbus.adapters.online import GRPO
from metricsbus.measures.declared import Values, metric
from metricsbus.measures.work import FILLER_IN_LOSS, TOKEN_LOSS
from metricsbus.observations.base import Observation
from metricsbus.observations.offline import HiddenSupervised, Pairs, Supervised
from metricsbus.observations.online import PolicyUpdate


@dataclass(frozen=True, kw_only=True, eq=False)
class BatchLoss(Observation):
    """An evaluation batch's loss, known only as a mean over the tokens on this rank."""

    mean: Tensor
    #: ``[examples]``: the tokens of each that are in the mean.
    lengths: Tensor

    def __len__(self) -> int:
        return self.lengths.shape[0]


@metric(TOKEN_LOSS, BatchLoss, sliced=False)
def token_loss(seen: BatchLoss) -> Values:
    return seen.mean.expand(len(seen)), seen.lengths


@metric(FILLER_IN_LOSS, BatchLoss, "sum", per_example=False)
def filler_in_loss(seen: BatchLoss) -> Values:
    return torch.tensor(int(0 < seen.examples.real < seen.examples.size))


class UnslothGRPO(GRPO):
    @classmethod
    def fits(cls, trainer: Any) -> bool:
        return super().fits(trainer) and _is_unsloths(trainer, "compute_loss")

    def _compute_loss(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = super()._compute_loss(compute, *args, **kwargs)
        if self.collector.evaluating and self.collector.in_microbatch and PolicyUpdate in self.failures:
            self._observe(BatchLoss, self._loss, inputs_of(args, kwargs), loss)
        return loss

    def _loss(self, inputs: Mapping[str, Any], loss: Tensor) -> BatchLoss | None:
        """None for a mean over completions, which the size of its batch weighs rightly."""
        trainer, tool_mask = self.trainer, inputs.get("tool_mask")
        tokens = (inputs["completion_mask"] * (1 if tool_mask is None else tool_mask)).sum(1)
        if not self._advantages_follow_totals():
            return None
        if trainer.loss_type == "bnpo":
            return _batch_loss(loss, tokens)
        if trainer.loss_type in ("dapo", "cispo"):
            divisor = inputs["num_items_in_batch"] / trainer.accelerator.num_processes
            return _batch_loss(loss, self._in_the_divisor(tokens), divisor)
        return None

    def _in_the_divisor(self, tokens: Tensor) -> Tensor:
        """Each completion's part of ``num_items_in_batch``, given its tokens that carry loss."""
        return tokens


class UnslothSFT(SFT):
    needs = ("_metrics", "completion_only_loss")

    @classmethod
    def fits(cls, trainer: Any) -> bool:
        return super().fits(trainer) and _is_unsloths(trainer, "compute_loss")

    def _compute_loss(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._tokens: Tensor | None = None
        result = super()._compute_loss(compute, *args, **kwargs)
        if self.collector.evaluating and self._tokens is not None and self._loss_is_plain():
            self._observe(BatchLoss, self._loss, result, self._tokens, kwargs.get("num_items_in_batch"))
        return result

    def _seen(self, inputs: dict[str, Any], outputs: list[Any]) -> Supervised | HiddenSupervised:
        seen = super()._seen(inputs, outputs)
        if self.collector.evaluating and isinstance(seen, HiddenSupervised):
            self._tokens = seen.lengths
        return seen

    def _loss(self, result: Any, tokens: Tensor, items_in_batch: Any) -> BatchLoss | None:
        trainer, loss = self.trainer, result[0] if isinstance(result, tuple) else result
        if items_in_batch is None or not trainer.model_accepts_loss_kwargs:
            return _batch_loss(loss, tokens)
        ranks = trainer.accelerator.num_processes if trainer.args.average_tokens_across_devices else 1
        return _batch_loss(loss, tokens, items_in_batch / ranks)

    def _say_the_loss_is_hidden(self) -> None:
        self.collector.setup.notices.warn(
            "adapter", "Unsloth's loss shows no per-token log-probs, so the rows have no loss and no token view."
        )


class UnslothDPO(DPO):
    @classmethod
    def fits(cls, trainer: Any) -> bool:
        return super().fits(trainer) and _is_unsloths(trainer, "_compute_loss")

    def _compute_loss(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        #: What the loss has worked out from each pass's hidden states, as TRL's fused head would give it.
        self._projected: list[Any] = []
        with wrapped_functions(self.trainer, "_compute_loss", _unsloth_dpo_loss_stats=self._project):
            return super()._compute_loss(compute, *args, **kwargs)

    def _project(self, project: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = project(*args, **kwargs)
        values = result if isinstance(result, tuple) else (result,)  # the reference has only log-probs
        named = zip(("log_probs", "entropy", "mean_logits", "is_top1"), values, strict=False)
        self._projected.append(SimpleNamespace(**{n: held(x).flatten(1) for n, x in named if isinstance(x, Tensor)}))
        return result

    def _seen(self, inputs: dict[str, Any], outputs: list[Any]) -> Pairs:
        # The reference gives hidden states only if the policy has, so those passes come first.
        return super()._seen(inputs, [*self._projected, *outputs[len(self._projected) :]])


def wraps_the_stock_loop(evaluation_loop: Any) -> bool:
    """Unsloth's wrapper calls the loop that Trainer had at import, before any bus could wrap that one."""
    return str(getattr(evaluation_loop, "__globals__", {}).get("__name__")).startswith("unsloth.")


def _is_unsloths(trainer: Any, method: str) -> bool:
    """Unsloth writes each trainer out again, in a module such as ``UnslothSFTTrainer``. An override is not its."""
    function = getattr(type(trainer), method, None)
    return inspect.isfunction(function) and str(inspect.unwrap(function).__module__).startswith("Unsloth")


def _batch_loss(loss: Tensor, tokens: Tensor, divisor: Any = None) -> BatchLoss | None:
    """``divisor`` is what the trainer divided the sum over these tokens by, if not by their number."""
    if loss.ndim:  # DataParallel gives one for each device
        return None
    scale = 1.0 if divisor is None else divisor / tokens.sum()
    return BatchLoss(mean=loss.detach().float() * scale, lengths=tokens)
