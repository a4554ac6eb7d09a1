"""The adapter for TRL's Online DPO, which generates, scores and learns in one ``training_step``."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from metricsbus.adapters.call_log import CallLog, Calls
from metricsbus.adapters.generic import Generic, inputs_of
from metricsbus.common.swapping import Wrapper
from metricsbus.observations.online import OnlinePairs
from metricsbus.observations.tokens import Scored
from metricsbus.recording.values import copied
from metricsbus.tensors.layout import SequenceLayout

_SCORE = "_calculate_rewards_from_functions"


class OnlineDPO(Generic):
    method = "online_dpo"
    needs = ("stats", "_forward", _SCORE)
    knows_the_keys = gathers_examples = True

    def wrappers(self) -> Mapping[str, Wrapper]:
        self._call_log = CallLog()
        return {"training_step": self._training_step, _SCORE: self._score, **self._call_log.wrappers("_forward")}

    def _training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        inputs = inputs_of(args, kwargs)
        prompts = copied(inputs.get("prompt")) if isinstance(inputs, Mapping) else None  # a reward may edit them
        with self._call_log.calls() as calls:
            result = step(*args, **kwargs)
        self._observe(OnlinePairs, self._pairs, prompts, calls)
        return result

    def _score(self, score: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The reward functions see each prompt's first completion, then each one's second."""
        batch = self.collector.batch
        with self.collector.about(batch and replace(batch, paired=True)):
            return self._call_log.record(_SCORE, score, *args, **kwargs)

    def _pairs(self, prompts: Any, calls: Calls) -> OnlinePairs:
        (arguments, policy), (_, reference) = calls["_forward"]
        # By now the trainer has taken its penalty for a missing end token off these very scores.
        [(_, scores)] = calls[_SCORE]
        first, second = scores.chunk(2)
        pairs = torch.arange(len(first), device=scores.device)
        second_wins = ~(first >= second)
        order = torch.cat([pairs + len(first) * second_wins, pairs + len(first) * ~second_wins])
        prompt_ids, prompt_mask, ids, mask = (tensor[order] for tensor in arguments[1:5])
        policy, reference, mask = self._detached(policy)[order], self._detached(reference)[order], mask != 0

        def after_prompt(values: Tensor) -> Tensor:
            return pad(values, (prompt_ids.shape[1], 0))

        layout = SequenceLayout(torch.cat([prompt_mask != 0, mask], 1), len(order))
        tokens = Scored(layout, torch.cat([prompt_ids, ids], 1), after_prompt(mask), after_prompt(policy))
        ends = getattr(self.trainer, "eos_token_ids", None) or [self.tokenizer.eos_token_id]
        return OnlinePairs(
            prompts=prompts,
            tokens=replace(tokens, ref_logprobs=after_prompt(reference)),
            logps=(policy * mask).sum(1),
            ref_logps=(reference * mask).sum(1),
            padded_sums=(policy.sum(1), reference.sum(1)),
            beta=self.trainer.beta,
            scores=scores[order],
            finished=torch.stack([(ids == end).any(1) for end in ends]).any(0),
        )
