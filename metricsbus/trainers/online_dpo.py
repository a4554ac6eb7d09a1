"""Online DPO on the core."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from metricsbus.core import collate_rollouts
from metricsbus.core.losses import check_pair_objective
from metricsbus.core.objectives import PairObjective
from metricsbus.core.online import online_dpo_loss, rank_pairs
from metricsbus.trainers.base import refuse
from metricsbus.trainers.configs import OnlineDPOConfig, betas
from metricsbus.trainers.sampling import SamplingTrainer


class OnlineDPOTrainer(SamplingTrainer):
    """Called as TRL's ``OnlineDPOTrainer`` is. It also evaluates, on prompts alone."""

    _config = OnlineDPOConfig

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        reward_funcs: Any = None,
        args: OnlineDPOConfig | None = None,
        data_collator: None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        peft_config: Any = None,
        compute_metrics: None = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        preprocess_logits_for_metrics: None = None,
        *,
        objective: PairObjective | None = None,
    ) -> None:
        refuse(data_collator=data_collator, compute_metrics=compute_metrics)
        refuse(preprocess_logits_for_metrics=preprocess_logits_for_metrics)
        config, tokenizer = self._settings(model, args, processing_class)
        if objective is not None:
            check_pair_objective(objective, [config.loss_type])
        self.objective = objective
        super().__init__(
            model,
            ref_model,
            config,
            tokenizer,
            peft_config,
            reference=True,
            reward_funcs=reward_funcs,
            reward_processing_classes=reward_processing_classes,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        self._real_rows: list[Tensor] = []

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        self._restart_seeds(self.state.global_step)
        batches, self._real_rows = self._fetch(epoch_iterator, num_batches, len)
        return batches, self._per_rank(sum(real.sum() for real in self._real_rows))[0]

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        refuse(return_outputs=return_outputs or None)
        args, schedule = self.args, betas(self.args)
        rollouts = self._generate(inputs, 2)
        pairs = rank_pairs(rollouts, inputs, self._rewards, args.missing_eos_penalty or 0.0, trainer_state=self.state)
        # A sequence that is too long loses the start of its prompt.
        cut = [replace(r, prompt_ids=r.prompt_ids[len(r.completion_ids) - args.max_length :]) for r in pairs.rollouts]
        batch = collate_rollouts(cut, self.processing_class.pad_token_id, padding_free=args.padding_free)
        batch = self._prepare_inputs(batch)
        reference = self._reference_scores(batch)
        return online_dpo_loss(
            self._scores(model, batch),
            reference,
            pairs,
            beta=schedule[min(int(self.state.epoch or 0), len(schedule) - 1)],
            loss_type=args.loss_type,
            objective=self.objective,
            pair_mask=None if num_items_in_batch is None else self._real_rows.pop(0),
            num_pairs=num_items_in_batch,
        )
