"""Adapters for the trainers that learn from a fixed dataset: DPO, KTO, SFT and Reward."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from metricsbus.adapters import gathers
from metricsbus.adapters.forward import ForwardPasses, held, per_token, shows_tokens
from metricsbus.adapters.generic import Generic, inputs_of
from metricsbus.common.swapping import Wrapper
from metricsbus.measures.dpo_loss import PAIR_LOSSES, pair_losses
from metricsbus.observations.base import Observation
from metricsbus.observations.offline import HiddenSupervised, Pairs, RatedPairs, Supervised, Unpaired
from metricsbus.observations.tokens import Scored
from metricsbus.tensors.devices import send
from metricsbus.tensors.layout import IGNORED_LABEL, SequenceLayout


def _predicted(layout: SequenceLayout, counted: Tensor) -> Tensor:
    """Nothing predicts a row's first token."""
    return pad(counted[:, 1:], (1, 0)) & layout.mask


class _Offline(Generic):
    """Records the forward passes that the trainer's loss makes."""

    knows_the_keys = True
    kind: ClassVar[type]
    #: The field whose very tensor the model is given, which tells those passes from any others.
    _passed: ClassVar[str | None] = "input_ids"

    def _compute_loss(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        inputs, model = inputs_of(args, kwargs), args[0] if args else kwargs.get("model")
        given = {**inputs} if isinstance(inputs, Mapping) else {}  # the trainer may pop fields
        # With no reference model, a PEFT model plays that part itself, called without its wrappers.
        reference = getattr(self.trainer, "ref_model", model)
        modules = () if self.kind in self.failures else {model, self.trainer.model if reference is None else reference}
        with ForwardPasses(given.get(self._passed), modules) as outputs, self._around_the_loss():
            result = compute(*args, **kwargs)
        if self.collector.in_microbatch:  # as opposed to a callback's own call
            self._observe(self.kind, self._seen, given, outputs)
        return result

    def _around_the_loss(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _seen(self, inputs: dict[str, Any], outputs: list[Any]) -> Observation:
        raise NotImplementedError

    def _next_token_values(self, inputs: dict[str, Any], outputs: list[Any]) -> dict[str, Tensor]:
        """The policy's and the reference's values for every token of a padded batch but the first."""
        if not outputs or not all(map(self._shows_tokens, outputs)):
            raise ValueError("the model gives neither logits nor log-probs")
        ids, in_completion = inputs["input_ids"], inputs["completion_mask"]
        values = per_token(outputs[0], ids, in_completion)
        if not self.trainer.precompute_ref_logps:
            values["ref_logprobs"] = per_token(outputs[1], ids, in_completion, extras=False)["logprobs"]
        self._detached(values["logprobs"])
        return values

    def _shows_tokens(self, output: Any) -> bool:
        return shows_tokens(output, self._vocabulary)

    @cached_property
    def _vocabulary(self) -> int:
        return getattr(self.tokenizer, "vocab_size", 0)

    @staticmethod
    def _scored(layout: SequenceLayout, ids: Tensor, counted: Tensor, values: Mapping[str, Tensor]) -> Scored:
        """Each value moved to its own token's place."""
        moved = {name: pad(tensor, (1, 0)) for name, tensor in values.items()}
        return Scored(layout, ids, _predicted(layout, counted), **moved)

    def _completions(self, inputs: dict[str, Any], values: Mapping[str, Tensor]) -> Scored:
        layout = SequenceLayout(inputs["attention_mask"] != 0, len(inputs["input_ids"]))
        return self._scored(layout, inputs["input_ids"], inputs["completion_mask"] != 0, values)

    def _end_token(self) -> str:
        return getattr(self.tokenizer, "eos_token", None) or ""

    def _max_length(self) -> int | None:
        return getattr(self.trainer.args, "max_length", None)


class DPO(_Offline):
    method, kind = "dpo", Pairs
    needs = ("_metrics", "loss_types", "loss_weights", "precompute_ref_logps", "ld_alpha", "beta")

    def wrappers(self) -> Mapping[str, Wrapper]:
        self._can_skip_gathers = gathers.can_skip(self.trainer)
        self._has_skipped = False
        return super().wrappers()

    def _around_the_loss(self) -> AbstractContextManager[None]:
        if not (self._can_skip_gathers and self.may_stay_local):
            return nullcontext()
        self._has_skipped = True
        return gathers.skipping(self.trainer)

    def note_total_tokens(self, tokens: int) -> None:
        if self._has_skipped:  # TRL has then counted only this rank's
            self.trainer._total_train_tokens = tokens  # noqa: SLF001

    def _seen(self, inputs: dict[str, Any], outputs: list[Any]) -> Pairs:
        trainer, values = self.trainer, self._next_token_values(inputs, outputs)
        tokens = self._completions(inputs, values)
        logps = self._summed(values["logprobs"], tokens.mask[:, 1:])
        if trainer.precompute_ref_logps:
            ref_logps = torch.cat([inputs["ref_chosen_logps"], inputs["ref_rejected_logps"]])
        else:
            ref_logps = self._summed(values["ref_logprobs"], tokens.mask[:, 1:])
        weights, losses = dict(zip(trainer.loss_types, trainer.loss_weights, strict=True)), None
        if self.collector.evaluating and self._loss_is_known(weights):
            lengths = inputs["completion_mask"].sum(1)
            losses = pair_losses(weights, logps - ref_logps, lengths, trainer.beta, trainer.label_smoothing)
        return Pairs(
            tokens=tokens,
            max_length=self._max_length(),
            logps=logps,
            ref_logps=ref_logps,
            beta=trainer.beta,
            losses=losses,
            sft_weight=weights.get("sft", 0),
        )

    def _summed(self, logprobs: Tensor, mask: Tensor) -> Tensor:
        """Summed at the trainer's own width: another would change the last bit, and so could break a tie."""
        if self.trainer.ld_alpha is None:
            return logprobs.sum(1)
        # LD-DPO discounts the tokens by which a completion outruns its partner.
        shared = torch.minimum(*mask.sum(1).chunk(2)).repeat(2)
        beyond = mask.cumsum(1) > shared[:, None]
        return logprobs.masked_fill(beyond, 0).sum(1) + self.trainer.ld_alpha * logprobs.masked_fill(~beyond, 0).sum(1)

    def _loss_is_known(self, weights: dict[str, float]) -> bool:
        trainer = self.trainer
        plain = trainer.f_divergence_type == "reverse_kl" and not (trainer.use_weighting or trainer.aux_loss_enabled)
        return plain and len(weights) == len(trainer.loss_types) and weights.keys() <= {*PAIR_LOSSES, "sft"}


class KTO(_Offline):
    method, kind = "kto", Unpaired
    needs = ("_metrics", "calculate_KL", "precompute_ref_logps", "beta")
    _passed = None  # it copies its batch

    def _seen(self, inputs: dict[str, Any], outputs: list[Any]) -> Unpaired:
        outputs = outputs[1::2] if self.trainer.calculate_KL else outputs  # each model's first pass is for the KL
        tokens = self._completions(inputs, self._next_token_values(inputs, outputs))
        ref_logps = inputs["ref_logps"] if tokens.ref_logprobs is None else tokens.layout.sum(tokens.ref_logprobs)
        desirable = send(torch.as_tensor(inputs["label"]), ref_logps.device).bool()
        beta, max_length = self.trainer.beta, self._max_length()
        return Unpaired(tokens=tokens, max_length=max_length, ref_logps=ref_logps, desirable=desirable, beta=beta)


class SFT(_Offline):
    method, kind = "sft", Supervised
    needs: ClassVar[tuple[str, ...]] = ("_metrics", "completion_only_loss", "aux_loss_enabled")

    @classmethod
    def fits(cls, trainer: Any) -> bool:
        return super().fits(trainer) and not hasattr(trainer, "teacher_model")  # distillation has a loss of its own

    def _seen(self, inputs: dict[str, Any], outputs: list[Any]) -> Supervised | HiddenSupervised:
        trainer, batch, labels = self.trainer, self.collector.batch, inputs["labels"]
        layout = batch.layout if batch is not None and batch.layout is not None else SequenceLayout.from_batch(inputs)
        labelled = labels != IGNORED_LABEL
        outputs = [output for output in outputs if self._shows_tokens(output)]
        # Unsloth's loss adds nothing to the trainer's lists, so nothing would confirm what we made of a pass.
        if not outputs or not any(trainer._metrics.values()):  # noqa: SLF001
            return self._hidden(layout, inputs["input_ids"], labelled)
        output = next((output for output in outputs if getattr(output, "log_probs", None) is not None), outputs[0])
        tokens = self._scored(layout, inputs["input_ids"], labelled, per_token(output, labels, labelled))
        losses = -self._detached(tokens.logprobs)
        if getattr(trainer.args, "loss_type", None) == "dft":
            losses = losses * tokens.logprobs.exp()
        return Supervised(
            tokens=tokens,
            max_length=self._max_length(),
            losses=losses,
            is_whole_loss=self.collector.evaluating and self._loss_is_plain(),
            end_token=self._end_token(),
        )

    def _loss_is_plain(self) -> bool:
        trainer = self.trainer
        has_aux_loss = getattr(trainer, "aux_loss_enabled", False)
        return trainer.compute_loss_func is None and trainer.label_smoother is None and not has_aux_loss

    def _hidden(self, layout: SequenceLayout, ids: Tensor, labelled: Tensor) -> HiddenSupervised:
        self._say_the_loss_is_hidden()
        tokens = Scored(layout, ids, _predicted(layout, labelled), torch.empty(0))
        return HiddenSupervised(tokens=tokens, max_length=self._max_length(), end_token=self._end_token())

    def _say_the_loss_is_hidden(self) -> None:
        loss_type = getattr(self.trainer.args, "loss_type", None)
        is_chunked = loss_type == "chunked_nll" and any(self.trainer._metrics.values())  # noqa: SLF001
        advice = ' With loss_type="nll" they are exact.' if is_chunked else ""
        self.collector.setup.notices.warn(
            "adapter",
            f"cannot follow {type(self.trainer).__name__}'s loss (it shows no per-token log-probs), so its values are "
            f"its own, re-weighted by batch size, and the rows have no loss.{advice}",
        )


class Reward(_Offline):
    method, kind = "reward", RatedPairs
    needs = ("_metrics",)

    @classmethod
    def fits(cls, trainer: Any) -> bool:
        return super().fits(trainer) and hasattr(trainer.args, "center_rewards_coefficient")

    def _seen(self, inputs: dict[str, Any], outputs: list[Any]) -> RatedPairs:
        scores = self._detached(held(outputs[0].logits)).squeeze(-1).float()
        chosen, rejected = scores.chunk(2)
        centring = self.trainer.args.center_rewards_coefficient or 0.0
        losses = -logsigmoid(chosen - rejected - inputs.get("margin", 0.0)) + centring * (chosen + rejected).square()
        return RatedPairs(
            ids=inputs["input_ids"],
            attended=inputs["attention_mask"],
            scores=scores,
            losses=losses,
            end_token=self._end_token(),
        )
