"""GRPO on the core."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Sampler

from metricsbus.core import collate_rollouts, group_advantages, grpo_loss
from metricsbus.core.losses import check_token_objective
from metricsbus.core.objectives import TokenObjective
from metricsbus.core.reporting import about, examples
from metricsbus.observations.batch import Batch
from metricsbus.trainers.base import refuse
from metricsbus.trainers.configs import GRPOConfig
from metricsbus.trainers.sampling import SamplingTrainer


@dataclass
class GroupSampler(Sampler[int]):
    """Rounds of ``prompts`` rows, each row ``group`` times, each round ``repeats`` times. A short round is dropped."""

    rows: int
    group: int
    prompts: int = 1
    repeats: int = 1
    #: None keeps the dataset's order. Otherwise the order follows from the seed and the epoch, also after a resume.
    seed: int | None = None
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return (self.rows - self.rows % self.prompts) * self.group * self.repeats

    def __iter__(self) -> Iterator[int]:
        order = torch.arange(self.rows)
        if self.seed is not None:
            order = torch.randperm(self.rows, generator=torch.Generator().manual_seed(self.seed + self.epoch))
        for chosen in order[: self.rows - self.rows % self.prompts].view(-1, self.prompts):
            yield from chosen.repeat_interleave(self.group).tolist() * self.repeats


@dataclass
class _Microbatch:
    tensors: dict[str, Tensor]
    advantages: Tensor
    #: Its completions, as the recorder knows them.
    examples: Batch | None
    reference: Tensor | None = None
    old_logprobs: Tensor | None = None
    #: The completions and counted tokens of its optimizer step, for each rank.
    step_counts: Any = (None, None)


class GRPOTrainer(SamplingTrainer):
    """Called as TRL's ``GRPOTrainer`` is. Its rollouts and gradients do not depend on the split or the ranks."""

    _config = GRPOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: None = None,
        peft_config: Any = None,
        tools: None = None,
        rollout_func: None = None,
        environment_factory: None = None,
        *,
        objective: TokenObjective | None = None,
    ) -> None:
        refuse(quantization_config=quantization_config, tools=tools)
        refuse(rollout_func=rollout_func, environment_factory=environment_factory)
        config, tokenizer = self._settings(model, args, processing_class)
        if objective is not None:
            check_token_objective(objective, config.loss_type, config.importance_sampling_level, config.delta)
        self.objective = objective
        super().__init__(
            model,
            None,
            config,
            tokenizer,
            peft_config,
            reference=config.beta != 0,
            reward_funcs=reward_funcs,
            reward_processing_classes=reward_processing_classes,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        self._buffer: list[_Microbatch] = []
        self._turn = 0

    def get_train_dataloader(self) -> Any:
        """A batch is this rank's part of a whole rollout, and comes once for each microbatch that is cut from it."""
        args, self._buffer = self.args, []
        prompts, rows = args.generation_batch_size // args.num_generations, _length(self.train_dataset)
        if rows < prompts:
            raise ValueError(f"one rollout takes {prompts} prompts, and the training set has {rows}.")
        seed = (args.seed if args.data_seed is None else args.data_seed) if args.shuffle_dataset else None
        sampler = GroupSampler(rows, args.num_generations, prompts, self._uses, seed)
        size = args.per_device_train_batch_size * args.steps_per_generation
        return self._get_dataloader(self.train_dataset, "Training", size, lambda _: sampler, is_training=True)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        _length(self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset or self.eval_dataset)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        _length(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def _get_eval_sampler(self, eval_dataset: Any) -> GroupSampler:
        size, group = self.args.eval_batch_size * self.args.world_size, self._eval_group
        if size % group:
            raise ValueError(f"an eval batch of {size} over all ranks does not hold whole groups of {group}.")
        return GroupSampler(len(eval_dataset), group)

    @property
    def _uses(self) -> int:
        """The microbatches that one rollout feeds."""
        return self.args.steps_per_generation * self.args.num_iterations

    @property
    def _eval_group(self) -> int:
        return self.args.num_generations_eval or self.args.num_generations

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        self._turn = self.state.global_step * self.args.gradient_accumulation_steps % self._uses
        return self._fetch(epoch_iterator, num_batches, len)[0], num_batches

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        refuse(return_outputs=return_outputs or None)
        args = self.args
        if num_items_in_batch is None:
            [part] = self._roll_out(inputs, self._eval_group, [range(len(inputs))])
        else:
            if self._turn == 0 or not self._buffer:
                self._buffer = self._training_rollout(inputs)
            part, self._turn = self._buffer[self._turn % len(self._buffer)], self._turn + 1
        corrected = args.use_vllm and args.vllm_importance_sampling_correction
        with about(part.examples):
            return grpo_loss(
                self._scores(model, part.tensors, args.temperature, entropy_grad=self.objective is not None),
                part.advantages,
                objective=self.objective,
                reference=part.reference,
                old_logprobs=part.old_logprobs,
                sampler_logprobs=part.tensors.get("sampler_logprobs"),
                loss_type=args.loss_type,
                beta=args.beta,
                epsilon=args.epsilon,
                epsilon_high=args.epsilon_high,
                delta=args.delta,
                importance_sampling_level=args.importance_sampling_level,
                use_bias_correction_kl=args.use_bias_correction_kl,
                max_completion_length=args.max_completion_length,
                sampler_correction=args.vllm_importance_sampling_mode if corrected else None,
                sampler_clip_min=args.vllm_importance_sampling_clip_min,
                sampler_clip_max=args.vllm_importance_sampling_clip_max,
                num_sequences=part.step_counts[0],
                num_tokens=part.step_counts[1],
            )

    def _training_rollout(self, rows: Sequence[Mapping[str, Any]]) -> list[_Microbatch]:
        args, accumulated = self.args, self.args.gradient_accumulation_steps
        steps, size = args.steps_per_generation // accumulated, args.per_device_train_batch_size
        # Completions are dealt to the optimizer steps in turn, which gives each step the same ones on any ranks.
        dealt = [range(step, len(rows), steps) for step in range(steps)]
        cuts = [indices[first : first + size] for indices in dealt for first in range(0, len(indices), size)]
        self._restart_seeds(self.state.global_step)
        parts = self._roll_out(rows, args.num_generations, cuts)
        tokens = torch.stack([part.tensors["completion_mask"].sum() for part in parts]).view(steps, -1).sum(1)
        for step, count in enumerate(self._per_rank(*tokens.tolist())):
            for part in parts[step * accumulated : (step + 1) * accumulated]:
                part.step_counts = (size * accumulated, count)
        if self._uses > accumulated:  # the weights will move while this rollout is in use
            with torch.no_grad():
                for part in parts:
                    part.old_logprobs = self._scores(self.model, part.tensors, args.temperature).logprobs
        return parts

    def _roll_out(self, rows: Sequence[Mapping[str, Any]], group: int, cuts: Sequence[range]) -> list[_Microbatch]:
        """Sample and score one completion for each row, and make a microbatch of each of the ``cuts``."""
        args, batch = self.args, examples(len(rows))
        with about(batch):
            rollouts = self._generate(rows, 1)
            masked = [args.mask_truncated_completions and rollout.finish_reason == "length" for rollout in rollouts]
            advantages = group_advantages(
                replace(self._rewards(rollouts, rows, trainer_state=self.state), masked=masked),
                group,
                scale_rewards=args.scale_rewards,
                multi_objective_aggregation=args.multi_objective_aggregation,
                accelerator=self.accelerator,
            )
        parts = []
        for indices in cuts:
            tensors = collate_rollouts(
                [rollouts[index] for index in indices],
                self.processing_class.pad_token_id,
                padding_free=args.padding_free,
                mask_truncated=args.mask_truncated_completions,
                pad_to_multiple_of=self._pad_multiple(args),
            )
            tensors = self._prepare_inputs(tensors)
            reference = self._reference_scores(tensors, args.temperature).logprobs if args.beta else None
            parts.append(_Microbatch(tensors, advantages[list(indices)], batch and batch.subset(indices), reference))
        return parts


def _length(dataset: Any) -> int:
    if not isinstance(dataset, Sized) or isinstance(dataset, torch.utils.data.IterableDataset):
        raise ValueError(f"GRPO needs a dataset with a length and row numbers, got {type(dataset).__name__}.")
    return len(dataset)
