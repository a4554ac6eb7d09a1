"""Adapters for the trainers that learn from their own completions: GRPO and RLOO exactly, and Online DPO."""

from collections.abc import Callable, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from metricsbus.bus.adapters.base import Adapter, Later
from metricsbus.layout import SequenceLayout
from metricsbus.measures import grpo, rollouts
from metricsbus.measures.tokens import Scored, report_work
from metricsbus.recording import keys
from metricsbus.recording.batch import Batch
from metricsbus.recording.rows import RESERVED

#: Rides through TRL's shuffle of a rollout, to say which of its rows each microbatch has.
_PLACES = "metricsbus_places"
#: Older releases work the sampler correction out with the rollout, and pass it on under this name.
_CORRECTED = "importance_sampling_ratio"
_NEEDED = (
    *("prompt_mask", "completion_ids", "completion_mask", "tool_mask", "advantages", "old_logps", _CORRECTED),
    *("old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"),
)
_HEARD = ("_generate", "_calculate_rewards", "_get_per_token_logps_and_entropies")


class _Rollouts(Adapter):
    exact = True
    nan_is_none = True

    _calls: dict[str, list[tuple[Any, Any]]] | None = None
    _rollout: Batch | None = None

    def wrappers(self) -> dict[str, Callable[..., Any]]:
        def hearing(name: str) -> Callable[..., Any]:
            def hear(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                result = method(*args, **kwargs)
                if self._calls is not None:
                    self._calls[name].append(((*args, *kwargs.values()), result))
                return result

            return hear

        own: dict[str, Any] = {
            "_generate_and_score_completions": self._roll_out,
            "_log_completion_extra": self._add_column,
        }
        return super().wrappers() | own | {name: hearing(name) for name in _HEARD}

    @contextmanager
    def _hearing(self) -> Any:
        outer, self._calls = self._calls, {name: [] for name in _HEARD}
        try:
            yield self._calls
        finally:
            self._calls = outer

    def _roll_out(self, roll_out: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._hearing() as calls:
            output = roll_out(*args, **kwargs)
        batch = self.recorder._batch
        if batch is None:  # a callback's own rollout
            return output
        self._observe(self._report_rollout, calls, output)
        if self.failure is None and not self.recorder._context.evaluating:
            self._rollout = batch
            output[_PLACES] = torch.arange(batch.size)
        return output

    def _add_column(self, log_extra: Callable[..., Any], column: str, values: Any) -> None:
        """What a reward function gives TRL's table, it gives ours."""
        log_extra(column, values)
        batch = self.recorder._batch
        if batch is not None and len(values) == batch.size and column not in ("prompt", "completion", *RESERVED):
            self.recorder._rows(batch, {column: list(values)})

    def _compute_loss(self, compute: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        places = inputs.get(_PLACES) if isinstance(inputs, Mapping) else None
        if places is not None:
            inputs = {name: value for name, value in inputs.items() if name != _PLACES}
        whole = self._rollout
        batch = self._cut(inputs) if places is None or whole is None or whole.plain is None else whole.shuffled(places)
        with self.recorder._in(batch):
            with self._hearing() as calls:
                result = compute(model, inputs, *args, **kwargs)
            self._observe(self._report_update, inputs, calls["_get_per_token_logps_and_entropies"])
        return result

    def _report_rollout(self, calls: dict[str, list[tuple[Any, Any]]], output: dict[str, Any]) -> None:
        trainer, recorder = self.trainer, self.recorder
        [(_, generated)] = calls["_generate"]
        [((_, prompts, completions, completion_ids), rewards)] = calls["_calculate_rewards"]
        size, written = len(completion_ids), self._written(generated)
        assert recorder._batch is not None and size == recorder._batch.size == len(output["advantages"])
        lengths = [len(ids) for ids in completion_ids] if written is None else [sum(flags) for flags in written]
        tokenizer = trainer._tokenizer
        ends = {*getattr(trainer, "eos_token_ids", [tokenizer.eos_token_id]), tokenizer.pad_token_id}
        reasons = ["stop" if ids[-1] in ends else "length" for ids in completion_ids]
        rollouts.report_completions(recorder, prompts, generated[0], completion_ids, reasons, completions, lengths)

        names = rollouts.reward_names(trainer.reward_func_names)
        for ours, theirs in zip(names, map(keys.clean, trainer.reward_func_names), strict=True):
            for statistic in ("mean", "std") if ours != theirs else ():
                self.renamed.add(f"rewards/{ours}/{statistic}")
                self.superseded.add(f"rewards/{theirs}/{statistic}")
        group = trainer.num_generations_eval if recorder._context.evaluating else trainer.num_generations
        start, advantages = recorder._ranks.index * size, output["advantages"].clone()
        weights, plain = trainer.reward_weights, self._groups_decide()
        rollouts.report_rewards(recorder, names, rewards.clone(), weights, group, start, advantages, lengths, plain)
        self._report_more(calls, output, rewards[start : start + size], group)

    def _report_update(self, given: dict[str, Any], passes: list[tuple[Any, Any]]) -> Later:
        logprobs, entropy = map(self._taken, passes[0][1][:2])
        inputs = {name: given[name] for name in _NEEDED if name in given}  # no images
        recorder, objective, completions = self.recorder, self._objective(inputs), self.recorder._context.completions

        def measure() -> None:
            report_work(recorder, torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1), new=False)
            mask = inputs["completion_mask"] != 0
            mask = mask & (inputs["tool_mask"] != 0) if "tool_mask" in inputs else mask
            scored = Scored(SequenceLayout._by_row(mask), inputs["completion_ids"], mask, logprobs, entropy)
            scored.ref_logprobs = inputs.get("ref_per_token_logps")
            exact_loss = recorder._context.evaluating and not self.trainer.aux_loss_enabled and self._defined(inputs)
            terms = self._terms(objective, scored, inputs)
            grpo.report_update(recorder, objective, scored, terms, exact_loss, completions)

        return measure

    def _written(self, generated: Any) -> Any:
        """For each completion, which tokens the model wrote, if a tool wrote others."""
        return None

    def _groups_decide(self) -> bool:
        """Whether TRL's ``frac_reward_zero_std`` is about each group's own total rewards."""
        raise NotImplementedError

    def _report_more(self, calls: Any, output: dict[str, Any], rewards: torch.Tensor, group: int) -> None:
        pass

    def _objective(self, inputs: dict[str, Any]) -> grpo.Objective:
        raise NotImplementedError

    def _terms(self, objective: grpo.Objective, scored: Scored, inputs: dict[str, Any]) -> grpo.Terms:
        raise NotImplementedError

    def _defined(self, inputs: dict[str, Any]) -> bool:
        """Whether the terms make up the trainer's loss, whatever the split."""
        raise NotImplementedError


class GRPO(_Rollouts):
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
            trainer.vllm_importance_sampling_mode if corrected and _CORRECTED not in inputs else None,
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
        extras = masked or trainer._entropy_bonus_enabled or _CORRECTED in inputs
        return trainer.loss_type in ("grpo", "dr_grpo", "dapo", "cispo") and self._groups_decide() and not extras


class RLOO(_Rollouts):
    def _groups_decide(self) -> bool:
        return not self.trainer.beta and not self.trainer.reward_clip_range

    def _report_more(self, calls: Any, output: dict[str, Any], rewards: torch.Tensor, group: int) -> None:
        """RLOO takes its KL with the rollout, and off the reward."""
        trainer, mask = self.trainer, output["completion_mask"] != 0
        total = rollouts.total_reward(rewards, trainer.reward_weights)
        total = total.clamp(*trainer.reward_clip_range) if trainer.reward_clip_range else total
        if trainer.beta:
            old, reference = (result[0] for _, result in calls["_get_per_token_logps_and_entropies"])
            self.recorder._own("mean", "kl", self._taken(old) - reference, mask)
            total = total - trainer.beta * ((old - reference) * mask).sum(1)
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
