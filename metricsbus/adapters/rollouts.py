"""Follows a trainer of GRPO's shape from each rollout to the updates that use it."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from metricsbus.adapters.call_log import Call, CallLog, Calls
from metricsbus.adapters.generic import Generic, inputs_of
from metricsbus.common.reward_columns import named_columns, uses_kwargs
from metricsbus.common.swapping import Wrapper
from metricsbus.measures.grpo_loss import Objective, Terms, policy_update
from metricsbus.observations.batch import Batch, count_rows
from metricsbus.observations.online import HiddenUpdate, PolicyUpdate, Rollouts
from metricsbus.observations.tokens import Scored
from metricsbus.recording.values import copied
from metricsbus.tensors.devices import HostCopy
from metricsbus.tensors.layout import SequenceLayout
from metricsbus.text import keys

#: Rides through the trainer's shuffle of a rollout, to say which of its rows each microbatch has.
_INDICES = "metricsbus_indices"
LOGPROBS = "_get_per_token_logps_and_entropies"


class RollingOut(Generic):
    knows_the_keys = nan_is_none = True
    needs: ClassVar[tuple[str, ...]] = (
        *("_metrics", "_generate_and_score_completions", "_generate", "_calculate_rewards"),
        *("reward_weights", "reward_func_names", "num_generations"),
    )

    def wrappers(self) -> Mapping[str, Wrapper]:
        self._call_log = CallLog()
        #: The examples of the rollout that training is using.
        self._in_use: Batch | None = None
        wrappers: dict[str, Wrapper] = {
            "compute_loss": self._compute_loss,
            "_generate_and_score_completions": self._roll_out,
            "_log_completion_extra": self._log_extra,
            # A reward function may edit the prompts and completions that it is given.
            "_calculate_rewards": partial(self._call_log.record_copies, "_calculate_rewards", 1),
        }
        return wrappers | self._call_log.wrappers("_generate", LOGPROBS)

    def _roll_out(self, roll_out: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        has_environments = any(getattr(self.trainer, name, None) for name in ("environment_factories", "environments"))
        dataset_rows = copied(args[0] if args else kwargs.get("inputs")) if has_environments else None
        with self._call_log.calls() as calls:
            output = roll_out(*args, **kwargs)
        if not self.collector.in_microbatch:  # a callback's own rollout
            return output
        self._observe(Rollouts, self._rollouts, calls, output, dataset_rows)
        self._observe_more(calls, output)
        if Rollouts not in self.failures and not self.collector.evaluating:
            self._in_use = self.collector.batch
            output[_INDICES] = torch.arange(len(output["advantages"]))
        return output

    def _log_extra(self, log_extra: Callable[..., Any], column: str, values: Any) -> None:
        """What a reward function gives the trainer's table, it gives ours. The values may be an iterator."""
        self._call_log.record("log_extra", log_extra, column, list(values))

    def _rollouts(self, calls: Calls, output: dict[str, Any], dataset_rows: Any) -> Rollouts:
        trainer, collector = self.trainer, self.collector
        prompt_ids, written = self._generated(calls, output)
        [((_, prompts, completions, completion_ids), rewards)] = calls["_calculate_rewards"]
        size, names = len(completion_ids), keys.distinct(trainer.reward_func_names)
        if collector.batch is None or collector.batch.size != size:
            raise ValueError(f"its {size} completions are not one for each row of the batch")
        self.unlogged |= {
            f"rewards/{n}/{x}" for n in set(names) - set(trainer.reward_func_names) for x in ("mean", "std")
        }
        start = collector.setup.ranks.index * size
        group_size = self._group_size()
        # Copies, since a subclass may go on to change its rollout, or a callback the weights.
        rewards, weights = rewards.clone(), trainer.reward_weights.clone()
        ends = self._end_tokens()
        return Rollouts(
            prompts=prompts,
            completions=completions,
            completion_ids=completion_ids,
            truncated=[not len(ids) or ids[-1] not in ends for ids in completion_ids],
            prompt_ids=prompt_ids,
            written=written,
            tools=self._tools(),
            tasks=None if dataset_rows is None else list(map(_task, trainer.environments, dataset_rows)),
            extras=_extras(calls["log_extra"], size),
            rewards=dict(zip(names, rewards.unbind(1), strict=True)),
            weights=weights,
            advantages=output["advantages"].clone(),
            group_size=group_size,
            start=start,
            masked=~output["completion_mask"].any(1) if getattr(trainer, "mask_truncated_completions", 0) else None,
            advantages_follow_totals=self._advantages_follow_totals(),
            flat=self._flat_groups(calls, output, rewards[start : start + size], group_size),
        )

    def _generated(self, calls: Calls, output: dict[str, Any]) -> tuple[Any, Any]:
        """The prompts' ids, and which of the completions' tokens the model wrote."""
        [(_, generated)] = calls["_generate"]
        return generated[0], self._written(generated)

    def _group_size(self) -> int:
        return self.trainer.num_generations_eval if self.collector.evaluating else self.trainer.num_generations

    def _end_tokens(self) -> set[int]:
        trainer, tokenizer = self.trainer, self.tokenizer
        return {*(getattr(trainer, "eos_token_ids", None) or [tokenizer.eos_token_id]), tokenizer.pad_token_id}

    def _tools(self) -> set[str] | None:
        """None with a ``rollout_func``, which may have tools of its own."""
        tools = getattr(self.trainer, "tools", None) or ()
        if not tools and getattr(self.trainer, "rollout_func", None) is not None:
            return None
        return {tool.__name__ for tool in tools}

    def _compute_loss(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        inputs, collector = inputs_of(args, kwargs), self.collector
        with collector.about(self._examples_in(inputs)):
            if isinstance(inputs, dict) and _INDICES in inputs:
                inputs = {name: value for name, value in inputs.items() if name != _INDICES}
                args, kwargs = (
                    ((args[0], inputs, *args[2:]), kwargs) if args[1:] else (args, kwargs | {"inputs": inputs})
                )
            with self._call_log.calls() as calls:
                result = compute(*args, **kwargs)
            if collector.in_microbatch:
                self._observe(PolicyUpdate, self._update, inputs, calls[LOGPROBS])
                if PolicyUpdate in self.failures:
                    self._observe(HiddenUpdate, lambda: HiddenUpdate(size=count_rows(inputs["advantages"]) or 0))
        return result

    def _examples_in(self, inputs: Any) -> Batch | None:
        indices, whole = inputs.get(_INDICES) if isinstance(inputs, Mapping) else None, self._in_use
        if indices is None or whole is None or whole.real < whole.size:
            return super()._examples_in(inputs)
        return whole.subset(HostCopy(indices).read().tolist())

    def _update(self, inputs: dict[str, Any], passes: list[Call]) -> PolicyUpdate:
        if not passes or passes[0].result[0] is None:
            raise ValueError("it does not work out per-token log-probs where we can see them")
        logprobs, entropy = passes[0].result[:2]
        logprobs, entropy = self._detached(logprobs), None if entropy is None else self._detached(entropy)
        attended = inputs["completion_mask"] != 0
        mask = attended if inputs.get("tool_mask") is None else attended & (inputs["tool_mask"] != 0)
        layout, reference = SequenceLayout(attended, len(attended)), inputs.get("ref_per_token_logps")
        tokens = Scored(layout, inputs["completion_ids"], mask, logprobs, entropy, ref_logprobs=reference)
        objective = self._objective(inputs)
        has_aux_loss = getattr(self.trainer, "aux_loss_enabled", False)
        is_whole_loss = self.collector.evaluating and not has_aux_loss and self._loss_is_known(inputs)
        return policy_update(
            objective, tokens, self._terms(objective, tokens, inputs), is_whole_loss, inputs["prompt_mask"]
        )

    def _written(self, generated: Any) -> Any:
        """For each token, whether the model wrote it; None if it wrote all."""
        return None

    def _flat_groups(self, calls: Calls, output: dict[str, Any], rewards: Tensor, group_size: int) -> Tensor | None:
        return None

    def _observe_more(self, calls: Calls, output: dict[str, Any]) -> None:
        """What else the trainer measures with a rollout."""

    def _advantages_follow_totals(self) -> bool:
        """Whether a group's advantages depend on its own total rewards alone."""
        raise NotImplementedError

    def _objective(self, inputs: dict[str, Any]) -> Objective:
        raise NotImplementedError

    def _terms(self, objective: Objective, tokens: Scored, inputs: dict[str, Any]) -> Terms:
        raise NotImplementedError

    def _loss_is_known(self, inputs: dict[str, Any]) -> bool:
        """Whether the terms make up the trainer's loss, however the examples are split."""
        raise NotImplementedError


def _task(environment: Any, row: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The dataset's row, if more than its prompt makes the task: it picks an environment, or ``reset`` reads it."""
    hidden = row.keys() - {"prompt", "image", "images"}
    names, reads_kwargs = _reset_reads(getattr(type(environment), "reset", None))
    return row if "environment" in hidden or hidden & names or (hidden and reads_kwargs) else None


@cache
def _reset_reads(reset: Any) -> tuple[set[str], bool]:
    return set(named_columns(reset)), uses_kwargs(reset)


def _extras(calls: list[Call], size: int) -> dict[str, list[Any]]:
    """The columns that have a value for each completion. One may be given in several parts."""
    columns: dict[str, list[Any]] = defaultdict(list)
    for (column, values), _ in calls:
        columns[str(column)] += values
    return {column: values for column, values in columns.items() if len(values) == size}
