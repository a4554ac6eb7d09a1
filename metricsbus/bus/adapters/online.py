"""Adapters for the trainers that learn from their own completions: GRPO and RLOO exactly, and Online DPO."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from metricsbus.bus.adapters.base import Adapter
from metricsbus.bus.adapters.rollouts import CORRECTED, Rollout, Rollouts
from metricsbus.measures import grpo, rollouts
from metricsbus.measures.tokens import Scored


class GRPO(Rollouts):
    _joins = True

    def _written(self, generated: Any) -> Any:
        return generated[2]

    def _groups_decide(self) -> bool:
        return (
            self.trainer.scale_rewards != "batch" and self.trainer.multi_objective_aggregation == "sum_then_normalize"
        )

    def _objective(self, inputs: dict[str, Any]) -> grpo.Objective:
        trainer, args = self.trainer, self.trainer.args
        corrected = trainer.use_vllm and trainer.vllm_importance_sampling_correction
        return grpo.Objective(
            trainer.loss_type,
            trainer.epsilon_low,
            trainer.epsilon_high,
            args.delta,
            trainer.importance_sampling_level,
            trainer.beta,
            args.use_bias_correction_kl,
            trainer.max_completion_length,
            trainer.vllm_importance_sampling_mode if corrected and CORRECTED not in inputs else None,
            args.vllm_importance_sampling_clip_min,
            args.vllm_importance_sampling_clip_max,
        )

    def _terms(self, objective: grpo.Objective, scored: Scored, inputs: dict[str, Any]) -> grpo.Terms:
        earlier = (inputs.get("old_per_token_logps"), inputs.get("sampling_per_token_logps"))
        unmoved = earlier[0] is earlier[1] is objective.delta is None and objective.loss_type in grpo.CLIPPED
        if unmoved and not objective.beta and not self.recorder._context.evaluating:
            return grpo.Terms(scored.logprobs[:0], None, inputs["advantages"])  # TRL's default; no term is logged
        return grpo.token_terms(objective, scored, inputs["advantages"], *earlier)

    def _defined(self, inputs: dict[str, Any]) -> bool:
        trainer = self.trainer
        masked = trainer.top_entropy_quantile < 1 or trainer.off_policy_mask_threshold is not None
        extras = masked or trainer._entropy_bonus_enabled or CORRECTED in inputs
        return trainer.loss_type in ("grpo", "dr_grpo", "dapo", "cispo") and self._groups_decide() and not extras


class RLOO(Rollouts):
    def _groups_decide(self) -> bool:
        return not self.trainer.beta and not self.trainer.reward_clip_range

    def _measure_more(self, seen: Rollout, mine: slice) -> None:
        """RLOO takes its KL with the rollout, and off the reward."""
        trainer, mask, group = self.trainer, seen.mask != 0, seen.group
        total = rollouts.total_reward(seen.rewards[mine], seen.weights)
        total = total.clamp(*trainer.reward_clip_range) if trainer.reward_clip_range else total
        if seen.beta:
            old, reference = map(self._taken, seen.passes)
            self.recorder._own("mean", "kl", old - reference, mask)
            total = total - seen.beta * ((old - reference) * mask).sum(1)
        # The penalties of other ranks are out of reach, so a group that spans ranks leaves this key re-weighted.
        if not self._groups_decide() and len(total) % group == 0:
            flat = rollouts.no_signal(total.view(-1, group))
            self.recorder._own("mean", "frac_reward_zero_std", flat.repeat_interleave(group))

    def _objective(self, inputs: dict[str, Any]) -> grpo.Objective:
        return grpo.Objective("grpo", self.trainer.epsilon_low, self.trainer.epsilon_high, level="sequence")

    def _terms(self, objective: grpo.Objective, scored: Scored, inputs: dict[str, Any]) -> grpo.Terms:
        ratio = ((scored.logprobs * scored.mask).sum(1) - inputs["old_logps"]).exp()
        return grpo.Terms(grpo.clipped_loss(objective, ratio, ratio, inputs["advantages"]), ratio, inputs["advantages"])

    def _defined(self, inputs: dict[str, Any]) -> bool:
        return not self.trainer.normalize_advantages


class OnlineDPO(Adapter):
    """Its reward functions see each prompt's first completion, then each one's second."""

    def wrappers(self) -> dict[str, Callable[..., Any]]:
        return {"_calculate_rewards_from_functions": self._score}

    def _score(self, score: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch = self.recorder._batch
        if batch is not None:
            batch = replace(batch, paired=True)
        with self.recorder._in(batch):
            return score(*args, **kwargs)
