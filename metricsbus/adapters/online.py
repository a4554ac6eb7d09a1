"""What differs between GRPO and RLOO."""

from typing import Any

from torch import Tensor

from metricsbus.adapters.call_log import Calls
from metricsbus.adapters.rollouts import LOGPROBS, RollingOut
from metricsbus.measures.grpo_loss import CLIPPED, Objective, Terms, clipped_loss, token_terms
from metricsbus.measures.rollouts import no_signal
from metricsbus.observations.online import ReferenceGap, total_reward
from metricsbus.observations.tokens import Scored

#: Older releases work the sampler correction out with the rollout, and pass it on under this name.
_CORRECTED = "importance_sampling_ratio"


class GRPO(RollingOut):
    method = "grpo"
    needs = (*RollingOut.needs, "scale_rewards", "loss_type")

    def _written(self, generated: Any) -> Any:
        return generated[2]

    def _advantages_follow_totals(self) -> bool:
        aggregation = getattr(self.trainer, "multi_objective_aggregation", "sum_then_normalize")
        return self.trainer.scale_rewards != "batch" and aggregation == "sum_then_normalize"

    def _objective(self, inputs: dict[str, Any]) -> Objective:
        trainer, args = self.trainer, self.trainer.args
        corrected = trainer.use_vllm and trainer.vllm_importance_sampling_correction
        return Objective(
            trainer.loss_type,
            trainer.epsilon_low,
            trainer.epsilon_high,
            args.delta,
            trainer.importance_sampling_level,
            trainer.beta,
            args.use_bias_correction_kl,
            trainer.max_completion_length,
            trainer.vllm_importance_sampling_mode if corrected and _CORRECTED not in inputs else None,
            args.vllm_importance_sampling_clip_min,
            args.vllm_importance_sampling_clip_max,
        )

    def _terms(self, objective: Objective, tokens: Scored, inputs: dict[str, Any]) -> Terms:
        earlier = (inputs.get("old_per_token_logps"), inputs.get("sampling_per_token_logps"))
        unmoved = all(x is None for x in (*earlier, objective.delta)) and objective.loss_type in CLIPPED
        if unmoved and not objective.beta and not self.collector.evaluating:
            return Terms(tokens.logprobs[:0], None, inputs["advantages"])  # TRL's default, in which no term is logged
        return token_terms(objective, tokens, inputs["advantages"], *earlier)

    def _loss_is_known(self, inputs: dict[str, Any]) -> bool:
        trainer = self.trainer
        masked = trainer.top_entropy_quantile < 1 or trainer.off_policy_mask_threshold is not None
        has_extras = masked or trainer._entropy_bonus_enabled or _CORRECTED in inputs  # noqa: SLF001
        is_a_mean = trainer.loss_type in ("grpo", "dr_grpo", "dapo", "cispo")
        return is_a_mean and self._advantages_follow_totals() and not has_extras


class RLOO(RollingOut):
    """It takes its KL with the rollout, and off the reward."""

    method = "rloo"
    needs = (*RollingOut.needs, "normalize_advantages", "reward_clip_range")

    def _advantages_follow_totals(self) -> bool:
        return not self.trainer.beta and not self.trainer.reward_clip_range

    def _gaps(self, calls: Calls) -> Tensor:
        old, reference = (self._detached(call.result[0]) for call in calls[LOGPROBS])
        return old - reference

    def _observe_more(self, calls: Calls, output: dict[str, Any]) -> None:
        if self.trainer.beta:
            self._observe(
                ReferenceGap, lambda: ReferenceGap(gaps=self._gaps(calls), mask=output["completion_mask"] != 0)
            )

    def _flat_groups(self, calls: Calls, output: dict[str, Any], rewards: Tensor, group_size: int) -> Tensor | None:
        # The penalties of other ranks are out of reach, so nothing can be said of a group that spans ranks.
        if self._advantages_follow_totals() or len(rewards) % group_size:
            return None
        trainer = self.trainer
        totals = total_reward(rewards, trainer.reward_weights)
        totals = totals.clamp(*trainer.reward_clip_range) if trainer.reward_clip_range else totals
        if trainer.beta:
            totals = totals - trainer.beta * (self._gaps(calls) * output["completion_mask"]).sum(1)
        return no_signal(totals.view(-1, group_size))[:, None].expand(-1, group_size).flatten()

    def _objective(self, inputs: dict[str, Any]) -> Objective:
        return Objective("grpo", self.trainer.epsilon_low, self.trainer.epsilon_high, level="sequence")

    def _terms(self, objective: Objective, tokens: Scored, inputs: dict[str, Any]) -> Terms:
        ratio = ((tokens.logprobs * tokens.mask).sum(1) - inputs["old_logps"]).exp()
        return Terms(clipped_loss(objective, ratio, ratio, inputs["advantages"]), ratio, inputs["advantages"])

    def _loss_is_known(self, inputs: dict[str, Any]) -> bool:
        return not self.trainer.normalize_advantages
