"""Follows a trainer of GRPO's shape from each rollout to the updates that use it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metricsbus.bus.adapters.base import Adapter
from metricsbus.bus.adapters.later import Later, join
from metricsbus.layout import SequenceLayout
from metricsbus.measures import grpo, rollouts
from metricsbus.measures.tokens import Scored, report_work
from metricsbus.recording import keys
from metricsbus.recording.batch import Batch
from metricsbus.recording.rows import RESERVED

#: Rides through TRL's shuffle of a rollout, to say which of its rows each microbatch has.
_PLACES = "metricsbus_places"
#: Older releases work the sampler correction out with the rollout, and pass it on under this name.
CORRECTED = "importance_sampling_ratio"
_NEEDED = (
    *("prompt_mask", "completion_ids", "completion_mask", "tool_mask", "advantages", "old_logps", CORRECTED),
    *("old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"),
)
_HEARD = ("_generate", "_calculate_rewards", "_get_per_token_logps_and_entropies")

#: For each heard method, the arguments and the result of each call.
Calls = dict[str, list[tuple[Any, Any]]]


class Rollout(NamedTuple):
    prompts: list[Any]
    completions: list[Any]
    completion_ids: list[list[int]]
    prompt_ids: list[list[int]]
    #: For each completion, which tokens the model wrote, if a tool wrote others.
    written: list[list[int]] | None
    #: ``[completions of all ranks, functions]``, and each function's weight.
    rewards: Tensor
    weights: Tensor
    advantages: Tensor
    group: int
    beta: float
    mask: Tensor
    #: The log-probs of each pass over the completions.
    passes: list[Tensor]


def _joined(run: list[Rollout], start: int) -> Rollout:
    """Rollouts of one size as one, with the rewards from ``start`` of each. ``mask`` and ``passes`` are the first's."""
    size = len(run[0].completion_ids)
    listed = ("prompts", "completions", "completion_ids", "prompt_ids", *(["written"] if run[0].written else []))
    lists: dict[str, Any] = {name: [item for one in run for item in getattr(one, name)] for name in listed}
    return run[0]._replace(
        **lists,
        rewards=torch.stack([one.rewards for one in run])[:, start : start + size].flatten(0, 1),
        weights=torch.stack([one.weights for one in run]).repeat_interleave(size, 0),
        advantages=torch.cat([one.advantages for one in run]),
    )


class Rollouts(Adapter):
    exact = True
    nan_is_none = True
    #: Whether several rollouts may be measured as one.
    _joins = False

    _calls: Calls | None = None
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

    def _heard(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, Calls]:
        """The method's result, and the calls that it made."""
        calls: Calls = {name: [] for name in _HEARD}
        outer, self._calls = self._calls, calls
        try:
            return method(*args, **kwargs), calls
        finally:
            self._calls = outer

    def _roll_out(self, roll_out: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output, calls = self._heard(roll_out, *args, **kwargs)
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
            self.eager = True
            self.settle()
            self.recorder._rows(batch, {column: list(values)})

    def _compute_loss(self, compute: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        places = inputs.get(_PLACES) if isinstance(inputs, Mapping) else None
        if places is not None:
            inputs = {name: value for name, value in inputs.items() if name != _PLACES}
        whole = self._rollout
        batch = self._cut(inputs) if places is None or whole is None or whole.plain is None else whole.shuffled(places)
        with self.recorder._in(batch):
            result, calls = self._heard(compute, model, inputs, *args, **kwargs)
            self._observe(self._report_update, inputs, calls["_get_per_token_logps_and_entropies"])
        return result

    def _report_rollout(self, calls: Calls, output: dict[str, Any]) -> Later:
        trainer = self.trainer
        [(_, generated)] = calls["_generate"]
        [((_, prompts, completions, completion_ids), rewards)] = calls["_calculate_rewards"]
        seen = Rollout(
            prompts,
            completions,
            completion_ids,
            generated[0],
            self._written(generated),
            # Copies, since a subclass may go on to change its rollout, or a callback the weights.
            rewards.clone(),
            trainer.reward_weights.clone(),
            output["advantages"].clone(),
            trainer.num_generations_eval if self.recorder._context.evaluating else trainer.num_generations,
            trainer.beta,
            output["completion_mask"],
            [result[0] for _, result in calls["_get_per_token_logps_and_entropies"]],
        )
        # Joined, rollouts keep only this rank's rewards, and each completion is taken to be used once.
        size = len(completion_ids)
        alone = size % seen.group or trainer.num_iterations > 1 or callable(self.recorder._context.correct)
        kind = None if alone or not self._joins else (size, seen.group, seen.written is None)
        return Later(self._measure_rollouts, seen, seen.mask.numel(), kind, leads=True)

    def _measure_rollouts(self, run: list[Rollout]) -> None:
        trainer, recorder, seen = self.trainer, self.recorder, run[0]
        start = recorder._ranks.index * len(seen.completion_ids)
        if len(run) > 1:
            seen, start = _joined(run, start), 0
        size, ids = len(seen.completion_ids), seen.completion_ids
        assert recorder._batch is not None and size == recorder._batch.size == len(seen.advantages)
        lengths = [len(own) for own in ids] if seen.written is None else [sum(flags) for flags in seen.written]
        tokenizer = trainer._tokenizer
        ends = {*(getattr(trainer, "eos_token_ids", None) or [tokenizer.eos_token_id]), tokenizer.pad_token_id}
        reasons = ["stop" if own[-1] in ends else "length" for own in ids]
        rollouts.report_completions(recorder, seen.prompts, seen.prompt_ids, ids, reasons, seen.completions, lengths)

        names = rollouts.reward_names(trainer.reward_func_names)
        for ours, theirs in zip(names, map(keys.clean, trainer.reward_func_names), strict=True):
            for statistic in ("mean", "std") if ours != theirs else ():
                self.renamed.add(f"rewards/{ours}/{statistic}")
                self.superseded.add(f"rewards/{theirs}/{statistic}")
        plain = self._groups_decide()
        rollouts.report_rewards(
            recorder, names, seen.rewards, seen.weights, seen.group, start, seen.advantages, lengths, plain
        )
        self._measure_more(seen, slice(start, start + size))

    def _report_update(self, given: dict[str, Any], passes: list[tuple[Any, Any]]) -> Later:
        seen = {name: given[name] for name in _NEEDED if given.get(name) is not None}  # no images
        seen["logprobs"], seen["entropy"] = map(self._taken, passes[0][1][:2])
        objective, (rows, width) = self._objective(seen), seen["completion_mask"].shape
        places = rows * (width + seen["prompt_mask"].shape[1])
        kind = (objective, rows, *seen) if self.recorder._batch and self.recorder._batch.size == rows else None
        return Later(partial(self._measure_updates, objective), seen, places, kind)

    def _measure_updates(self, objective: grpo.Objective, run: list[dict[str, Tensor]]) -> None:
        recorder, inputs = self.recorder, {name: join([seen[name] for seen in run]) for name in run[0]}
        masks = ("prompt_mask", "completion_mask")
        places = sum(seen[name].numel() for seen in run for name in masks)
        report_work(recorder, torch.cat([inputs[name] for name in masks], 1), new=False, places=places)
        mask = inputs["completion_mask"] != 0
        mask = mask & (inputs["tool_mask"] != 0) if "tool_mask" in inputs else mask
        scored = Scored(
            SequenceLayout._by_row(mask),
            inputs["completion_ids"],
            mask,
            inputs["logprobs"],
            inputs["entropy"],
            ref_logprobs=inputs.get("ref_per_token_logps"),
        )
        exact_loss = recorder._context.evaluating and not self.trainer.aux_loss_enabled and self._defined(inputs)
        grpo.report_update(recorder, objective, scored, self._terms(objective, scored, inputs), exact_loss)

    def _written(self, generated: Any) -> Any:
        return None

    def _groups_decide(self) -> bool:
        """Whether TRL's ``frac_reward_zero_std`` is about each group's own total rewards."""
        raise NotImplementedError

    def _measure_more(self, seen: Rollout, mine: slice) -> None:
        pass

    def _objective(self, inputs: dict[str, Any]) -> grpo.Objective:
        raise NotImplementedError

    def _terms(self, objective: grpo.Objective, scored: Scored, inputs: dict[str, Any]) -> grpo.Terms:
        raise NotImplementedError

    def _defined(self, inputs: dict[str, Any]) -> bool:
        """Whether the terms make up the trainer's loss, whatever the split."""
        raise NotImplementedError
