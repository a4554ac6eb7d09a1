"""Exact adapters for the trainers that learn from a fixed dataset: DPO, KTO, SFT and Reward."""

import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from metricsbus.bus.adapters.base import Adapter
from metricsbus.bus.adapters.forward import Outputs, held, per_token
from metricsbus.bus.adapters.later import Later, join
from metricsbus.layout import IGNORED_LABEL, SequenceLayout
from metricsbus.measures import dpo, sequences
from metricsbus.measures.tokens import Scored, original, report_work
from metricsbus.recording.cells import TokenColumn

#: The releases of TRL in which every gather of DPO's loss is known to serve only a metric.
_METRIC_ONLY_GATHERS = ((1, 9), (1, 20))
_GATHERS = ("gather", "gather_for_metrics")


class _Listening(Adapter):
    exact = True
    #: The field whose very tensor the model is given, which tells those passes from any others.
    _passed: str | None = "input_ids"

    def _compute_loss(self, compute: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**inputs} if isinstance(inputs, Mapping) else {}  # the trainer may pop fields
        # With no reference model, a PEFT model plays that part itself, called without its wrappers.
        reference = getattr(self.trainer, "ref_model", model)
        modules = {model, self.trainer.model if reference is None else reference} if self.failure is None else ()
        with Outputs(given.get(self._passed), modules) as outputs:
            result = self._computed(compute, model, inputs, *args, **kwargs)
        self._observe(self._report, given, outputs)
        return result

    def _computed(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return compute(*args, **kwargs)

    def _report(self, inputs: dict[str, Any], outputs: list[Any]) -> Later | None:
        raise NotImplementedError

    def _seen(self, inputs: dict[str, Any], outputs: list[Any]) -> dict[str, Tensor]:
        """A padded batch's per-token tensors: its own, the policy's and the reference's."""
        ids, in_completion = inputs["input_ids"], inputs["completion_mask"]
        seen = per_token(outputs[0], ids, in_completion)
        if not self.trainer.precompute_ref_logps:
            seen["ref_logprobs"] = per_token(outputs[1], ids, in_completion, extras=False)["logprobs"]
        return seen | {"ids": ids, "attended": inputs["attention_mask"], "in_completion": in_completion}

    def _completions(
        self, places: int, ids: Tensor, attended: Tensor, in_completion: Tensor, **fields: Tensor
    ) -> tuple[Scored, TokenColumn]:
        """The completions and the prompts of what was ``_seen``."""
        report_work(self.recorder, attended, places=places)
        self._taken(fields["logprobs"])
        mask = in_completion[:, 1:] != 0
        prompts = TokenColumn(ids, attended != in_completion)
        return Scored(SequenceLayout._by_row(mask), ids[:, 1:], mask, **fields), prompts


class _Pairs(NamedTuple):
    tokens: dict[str, Tensor]
    #: The chosen and the rejected sequences' log-probs under the reference, if those come with the data.
    given: tuple[Tensor, Tensor] | None
    beta: float


class DPO(_Listening):
    def _report(self, inputs: dict[str, Any], outputs: list[Any]) -> Later:
        trainer, batch, (rows, width) = self.trainer, self.recorder._batch, inputs["input_ids"].shape
        given = (inputs["ref_chosen_logps"], inputs["ref_rejected_logps"]) if trainer.precompute_ref_logps else None
        kind = (rows, trainer.beta) if batch is not None and rows == 2 * batch.size else None
        return Later(self._measure, _Pairs(self._seen(inputs, outputs), given, trainer.beta), rows * width, kind)

    def _measure(self, run: list[_Pairs]) -> None:
        trainer, beta = self.trainer, run[0].beta
        tokens = {name: join([seen.tokens[name] for seen in run], 2) for name in run[0].tokens}
        scored, prompts = self._completions(sum(seen.tokens["ids"].numel() for seen in run), **tokens)
        # Summed before they are joined: further padding would change the last bit, and so could break a tie.
        logps = join([self._summed(seen, "logprobs") for seen in run], 2)
        references = [torch.cat(seen.given) if seen.given else self._summed(seen, "ref_logprobs") for seen in run]
        ref_logps = join(references, 2)
        weights, losses = dict(zip(trainer.loss_types, trainer.loss_weights, strict=True)), None
        if self.recorder._context.evaluating and self._loss_is_defined(weights):
            lengths = tokens["in_completion"].sum(1)
            losses = dpo.pair_losses(weights, logps - ref_logps, lengths, beta, trainer.label_smoothing)
        dpo.report_pairs(self.recorder, scored, logps, ref_logps, beta, prompts, losses, weights.get("sft", 0))

    def _summed(self, seen: _Pairs, name: str) -> Tensor:
        logprobs = seen.tokens[name]
        if self.trainer.ld_alpha is None:
            return logprobs.sum(1)
        # LD-DPO discounts the tokens by which a completion outruns its partner.
        mask = seen.tokens["in_completion"][:, 1:] != 0
        shared = torch.minimum(*mask.sum(1).chunk(2)).repeat(2)
        beyond = mask.cumsum(1) > shared[:, None]
        return logprobs.masked_fill(beyond, 0).sum(1) + self.trainer.ld_alpha * logprobs.masked_fill(~beyond, 0).sum(1)

    def _loss_is_defined(self, weights: dict[str, float]) -> bool:
        trainer = self.trainer
        plain = trainer.f_divergence_type == "reverse_kl" and not (trainer.use_weighting or trainer.aux_loss_enabled)
        return plain and len(weights) == len(trainer.loss_types) and weights.keys() <= {*dpo.PAIR_LOSSES, "sft"}

    def wrappers(self) -> dict[str, Callable[..., Any]]:
        methods = ("compute_loss", "_compute_loss", "log")
        own = (getattr(getattr(self.trainer, name, None), "__func__", None) for name in methods)
        self._unchanged = all(
            method is getattr(self.stock, name, ...) for name, method in zip(methods, own, strict=True)
        )
        self._unchanged &= vars(self.trainer.accelerator).keys().isdisjoint(_GATHERS)
        return super().wrappers()

    @cached_property
    def _release_is_known(self) -> bool:
        release = tuple(int(part) for part in version("trl").split(".")[:2])
        return _METRIC_ONLY_GATHERS[0] <= release <= _METRIC_ONLY_GATHERS[1]

    def _computed(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The bus does the real reduction, so TRL's own gathers can stay on this rank."""
        # Every term is the same on all ranks, which so skip the same gathers.
        local = self.confirmed and self._probe is None and self._unchanged and not self.audit
        if not (local and self._release_is_known):
            return compute(*args, **kwargs)
        attributes = vars(self.trainer.accelerator)
        attributes.update(self._stand_ins)
        try:
            return compute(*args, **kwargs)
        finally:
            for name in _GATHERS:
                del attributes[name]

    @cached_property
    def _stand_ins(self) -> dict[str, Callable[..., Any]]:
        accelerator, loss_code = self.trainer.accelerator, self.trainer._compute_loss.__code__

        def skipping(gather: Callable[..., Any]) -> Callable[..., Any]:
            def local(value: Any, *args: Any, **kwargs: Any) -> Any:
                # A hook or a model that gathers for itself gets the real thing.
                return value if sys._getframe(1).f_code is loss_code else gather(value, *args, **kwargs)

            return local

        return {name: skipping(getattr(accelerator, name)) for name in _GATHERS}

    def counted(self, tokens: int, training: bool) -> None:
        if training and not self.audit:
            self.trainer._total_train_tokens = tokens  # without its gathers, TRL counts this rank's only


class KTO(_Listening):
    _passed = None  # it copies its batch

    @torch.inference_mode()
    def _report(self, inputs: dict[str, Any], outputs: list[Any]) -> None:
        outputs = outputs[1::2] if self.trainer.calculate_KL else outputs  # each model's first pass is for the KL
        scored, prompts = self._completions(inputs["input_ids"].numel(), **self._seen(inputs, outputs))
        ref_logps = inputs["ref_logps"] if scored.ref_logprobs is None else scored.layout.sum(scored.ref_logprobs)
        desirable = torch.as_tensor(inputs["label"], device=ref_logps.device).bool()
        sequences.report_unpaired(self.recorder, scored, ref_logps, desirable, self.trainer.beta, prompts)


class SFT(_Listening):
    @torch.inference_mode()
    def _report(self, inputs: dict[str, Any], outputs: list[Any]) -> None:
        trainer, batch, ids = self.trainer, self.recorder._batch, inputs["input_ids"]
        layout = batch.layout if batch is not None and batch.layout is not None else SequenceLayout.from_batch(inputs)
        report_work(self.recorder, layout.mask)
        labelled = inputs["labels"] != IGNORED_LABEL
        output = next((output for output in outputs if getattr(output, "log_probs", None) is not None), outputs[0])
        fields = {name: pad(values, (1, 0)) for name, values in per_token(output, inputs["labels"], labelled).items()}
        scored = Scored(layout, ids, pad(labelled[:, 1:], (1, 0)) & layout.mask, **fields)
        losses = -self._taken(scored.logprobs)
        if trainer.args.loss_type == "dft":
            losses = losses * scored.logprobs.exp()
        plain = trainer.compute_loss_func is None and trainer.label_smoother is None and not trainer.aux_loss_enabled
        prompts = TokenColumn(ids, layout.mask & ~scored.mask, layout if layout.packed else None)
        sequences.report_supervised(self.recorder, scored, prompts, losses, plain and self.recorder._context.evaluating)


class Reward(_Listening):
    @torch.inference_mode()
    def _report(self, inputs: dict[str, Any], outputs: list[Any]) -> None:
        batch, ids, attended = self.recorder._batch, inputs["input_ids"], inputs["attention_mask"]
        assert batch is not None and batch.paired, "the batch is not made of pairs"
        report_work(self.recorder, attended)
        texts: dict[str, Any] = {"prompt": original(batch, "prompt") or [""] * batch.size}
        for first, side in ((0, "chosen"), (batch.size, "rejected")):
            texts[side] = TokenColumn(ids, attended, first=first, original=original(batch, side))
        scores = self._taken(held(outputs[0].logits)).squeeze(-1).float()
        centring = self.trainer.args.center_rewards_coefficient or 0.0
        sequences.report_scores(self.recorder, scores, inputs.get("margin", 0.0), centring, texts)
