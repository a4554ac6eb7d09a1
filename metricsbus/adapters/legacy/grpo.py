"""GRPO in TRL 0.22 to 0.24. It is today's, less some options; before 0.24 it generates within its rollout method."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from torch import Tensor

from metricsbus.adapters.call_log import Call, Calls
from metricsbus.adapters.legacy.measures import LegacyRollouts, LegacyUpdate
from metricsbus.adapters.online import GRPO
from metricsbus.adapters.unsloth import UnslothGRPO
from metricsbus.measures.grpo_loss import Objective
from metricsbus.observations.online import PolicyUpdate, Rollouts
from metricsbus.tensors.devices import send


class LegacyGRPO(GRPO):
    needs = tuple(name for name in GRPO.needs if name != "_generate")

    @classmethod
    def fits(cls, trainer: Any) -> bool:
        return super().fits(trainer) and not hasattr(trainer, "num_generations_eval")

    @property
    def _generates_inline(self) -> bool:
        """As before 0.24."""
        return not hasattr(self.trainer, "_generate")

    def _observe(self, kind: type, make: Callable[..., Any], *args: Any) -> None:
        # The self-check gives up the very class that it has seen, which is a subclass here.
        if not any(issubclass(failed, kind) for failed in self.failures):
            super()._observe(kind, make, *args)

    def _rollouts(self, calls: Calls, output: dict[str, Any], dataset_rows: Any) -> Rollouts:
        seen = super()._rollouts(calls, output, dataset_rows)
        assert seen.prompt_ids is not None
        lengths = seen.lengths
        if self._generates_inline and seen.masked is not None:  # there, masked completions do not count
            lengths = lengths[seen.finished]
        return LegacyRollouts(
            **_fields_of(seen),
            scales_by_batch=self.trainer.scale_rewards == "batch",
            new_tokens=int(lengths.sum()) + sum(map(len, seen.prompt_ids)),
        )

    def _generated(self, calls: Calls, output: dict[str, Any]) -> tuple[Any, Any]:
        # The trainer has just read its rewards from the device, so this read waits for nothing.
        ids, attended = output["prompt_ids"].cpu().numpy(), output["prompt_mask"].cpu().numpy() != 0
        return [row[mask].tolist() for row, mask in zip(ids, attended, strict=True)], None

    def _group_size(self) -> int:
        return self.trainer.num_generations

    def _end_tokens(self) -> set[int]:
        trainer = self.trainer
        return {trainer.eos_token_id} if self._generates_inline else {trainer.eos_token_id, trainer.pad_token_id}

    def _update(self, inputs: dict[str, Any], passes: list[Call]) -> PolicyUpdate:
        return LegacyUpdate(**_fields_of(super()._update(inputs, passes)))

    def _objective(self, inputs: dict[str, Any]) -> Objective:
        trainer = self.trainer
        return Objective(
            trainer.loss_type,
            trainer.epsilon_low,
            trainer.epsilon_high,
            trainer.args.delta,
            trainer.importance_sampling_level,
            trainer.beta,
            correct_kl=False,
            max_completion_length=trainer.max_completion_length,
        )

    def _loss_is_known(self, inputs: dict[str, Any]) -> bool:
        trainer = self.trainer
        if trainer.top_entropy_quantile < 1 or "importance_sampling_ratio" in inputs:
            return False
        if trainer.loss_type == "dapo":  # it divides by the tokens of masked completions too
            is_a_mean = not trainer.mask_truncated_completions
        else:  # even an evaluation's loss is divided by the accumulation steps
            is_a_mean = trainer.loss_type in ("grpo", "dr_grpo") and trainer.args.gradient_accumulation_steps == 1
        return is_a_mean and self._advantages_follow_totals()


class LegacyUnslothGRPO(LegacyGRPO, UnslothGRPO):
    def _rollouts(self, calls: Calls, output: dict[str, Any], dataset_rows: Any) -> Rollouts:
        seen = super()._rollouts(calls, output, dataset_rows)
        self._lengths = seen.lengths
        return seen

    def _in_the_divisor(self, tokens: Tensor) -> Tensor:
        """Masked completions count too. An evaluation's batch is the whole of its last rollout."""
        return send(self._lengths, tokens.device)


def _fields_of(seen: Any) -> dict[str, Any]:
    return {field.name: getattr(seen, field.name) for field in fields(seen)}
