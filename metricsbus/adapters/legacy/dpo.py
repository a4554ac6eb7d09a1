"""DPO in TRL 0.22 to 0.24, whose batch has the prompt and the two completions apart, and whose loss returns values."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from metricsbus.adapters.call_log import CallLog, Calls
from metricsbus.adapters.forward import held
from metricsbus.adapters.generic import Generic
from metricsbus.adapters.module_functions import wrapped_functions
from metricsbus.common.swapping import Wrapper
from metricsbus.observations.offline import Pairs, UnscoredPairs
from metricsbus.observations.tokens import Scored
from metricsbus.tensors.layout import SequenceLayout

#: In these losses a pair's value depends on the other pairs of its batch, or on earlier batches.
_BATCH_LOSSES = frozenset(("aot", "aot_pair", "bco_pair", "sft"))
#: For one forward pass, at each position: the next token's log-prob, and the mean logit.
_Pass = tuple[Tensor, Tensor]


class LegacyDPO(Generic):
    method = "dpo"
    needs = ("_stored_metrics", "get_batch_loss_metrics", "concatenated_forward", "dpo_loss", "loss_weights")
    knows_the_keys = gathers_examples = True

    def wrappers(self) -> Mapping[str, Wrapper]:
        self._call_log = CallLog()
        # Evaluation does not go through compute_loss.
        return {"get_batch_loss_metrics": self._batch_loss, **self._call_log.wrappers("dpo_loss")}

    def _batch_loss(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.collector.in_microbatch:  # a callback's own call
            return compute(*args, **kwargs)
        batch = args[1] if len(args) > 1 else kwargs.get("batch")
        passes: list[_Pass] = []

        def from_logits(look_up: Callable[..., Tensor], logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            logprobs = look_up(logits, *args, **kwargs)
            passes.append((held(logprobs), logits.detach().mean(-1)))
            return logprobs

        def from_hidden_states(look_up: Callable[..., _Pass], *args: Any, **kwargs: Any) -> _Pass:
            logprobs, mean_logits = result = look_up(*args, **kwargs)
            passes.append((held(logprobs), held(mean_logits)))
            return result

        lookups: dict[str, Wrapper] = {
            "selective_log_softmax": from_logits,
            "_unsloth_dpo_hidden_logps": from_hidden_states,
        }
        with self._call_log.calls() as calls, wrapped_functions(self.trainer, "concatenated_forward", **lookups):
            result = compute(*args, **kwargs)
        self._observe(Pairs, self._pairs, batch, calls, passes)
        if Pairs in self.failures:
            self._observe(UnscoredPairs, self._unscored, batch)
        return result

    def _pairs(self, batch: Mapping[str, Tensor], calls: Calls, passes: list[_Pass]) -> Pairs:
        trainer = self.trainer
        if not (terms := calls["dpo_loss"]):
            raise ValueError("it does not work out log-probs where we can see them")
        weights = trainer.loss_weights or [1.0] * len(trainer.loss_type)
        chosen, rejected, ref_chosen, ref_rejected = map(self._detached, terms[0].arguments[:4])
        losses = None
        if self.collector.evaluating and self._loss_is_known():
            losses = torch.stack([x * term.result[0] for x, term in zip(weights, terms, strict=True)]).sum(0)
        return Pairs(
            tokens=self._tokens(batch, passes),
            max_length=self._max_length(),
            logps=torch.cat([chosen, rejected]),
            ref_logps=torch.cat([ref_chosen, ref_rejected]).to(chosen.device),
            # The trainer adds the rewards up over its losses, as it does the losses.
            beta=trainer.beta * sum(weights),
            losses=losses,
        )

    def _unscored(self, batch: Mapping[str, Tensor]) -> UnscoredPairs:
        return UnscoredPairs(tokens=self._tokens(batch, []), max_length=self._max_length())

    def _loss_is_known(self) -> bool:
        trainer = self.trainer
        has_extras = trainer.args.rpo_alpha is not None or trainer.use_weighting or trainer.aux_loss_enabled
        return not has_extras and _BATCH_LOSSES.isdisjoint(trainer.loss_type)

    def _max_length(self) -> int | None:
        return None if self.trainer.is_encoder_decoder else self.trainer.max_length

    def _tokens(self, batch: Mapping[str, Tensor], passes: list[_Pass]) -> Scored:
        """Each prompt with its completion. What the trainer has cut off is treated as padding."""
        trainer = self.trainer
        ids, attended = _joined(batch, "input_ids"), _joined(batch, "attention_mask") != 0
        if (limit := self._max_length()) is not None:
            so_far = attended.cumsum(1)
            is_kept = so_far <= limit if trainer.truncation_mode == "keep_start" else so_far > so_far[:, -1:] - limit
            attended = attended & is_kept
        counted = attended.clone()
        counted[:, : batch["prompt_input_ids"].shape[1]] = False
        tokens = Scored(SequenceLayout(attended, len(ids)), ids, counted, torch.empty(0))
        if trainer.is_encoder_decoder or len(passes) != (1 if "ref_chosen_logps" in batch else 2):
            return tokens
        # The trainer leaves a sequence's first token out of its sum, even if that is one of the completion's.
        unscored = ~counted | (attended.cumsum(1) == 1)
        (policy, mean_logits), *others = passes
        tokens.logprobs = _at_tokens(policy, attended).masked_fill(unscored, 0)
        tokens.mean_logits = _at_tokens(mean_logits, attended)
        for reference, _ in others:
            tokens.ref_logprobs = _at_tokens(reference, attended).masked_fill(unscored, 0)
        return tokens


def _joined(batch: Mapping[str, Tensor], field: str) -> Tensor:
    """``[2 * pairs, time]``: the prompts with the chosen completions, then with the rejected."""
    sides = [batch[f"{side}_{field}"] for side in ("chosen", "rejected")]
    width = max(side.shape[1] for side in sides)
    completions = torch.cat([pad(side, (0, width - side.shape[1])) for side in sides])
    return torch.cat([batch[f"prompt_{field}"].repeat(2, 1), completions], 1)


def _at_tokens(values: Tensor, attended: Tensor) -> Tensor:
    """A pass's values, each moved from the position that predicts a token to that token's own in ``attended``.

    The model was given the sequences without their left padding or, if padding-free, end to end in one row. It may
    have returned only the last positions.
    """
    values = values.flatten(1)
    is_one_row = len(values) == 1
    so_far = (attended.view(1, -1) if is_one_row else attended).cumsum(1)
    left_out = so_far.max() - values.shape[1]
    return values.gather(1, (so_far - 2 - left_out) % values.shape[1]).view_as(attended)
