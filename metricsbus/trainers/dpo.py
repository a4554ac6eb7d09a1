"""DPO on the core."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from metricsbus.core import PreferenceCollator, dpo_loss
from metricsbus.core.collators import PAIR_COLUMNS
from metricsbus.core.losses import check_pair_objective
from metricsbus.core.objectives import PairObjective
from metricsbus.tensors.layout import SequenceLayout
from metricsbus.trainers.base import CoreTrainer, refuse
from metricsbus.trainers.configs import DPOConfig
from metricsbus.trainers.data import tokenized_pairs


class DPOTrainer(CoreTrainer):
    """Called as TRL's ``DPOTrainer`` is. Its gradient does not depend on the microbatch split or the ranks."""

    _config = DPOConfig

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: DPOConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: None = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: None = None,
        peft_config: Any = None,
        *,
        objective: PairObjective | None = None,
    ) -> None:
        refuse(compute_metrics=compute_metrics, quantization_config=quantization_config)
        config, tokenizer = self._settings(model, args, processing_class)
        if objective is not None:
            check_pair_objective(
                objective, [config.loss_type] if isinstance(config.loss_type, str) else config.loss_type
            )
        if config.reference_free and (objective is None or ref_model is not None):
            raise ValueError("reference_free=True needs an objective that uses no reference, and takes no ref_model.")
        self.objective = objective
        collator = data_collator or PreferenceCollator(
            tokenizer.pad_token_id,
            padding_free=config.padding_free,
            max_length=config.max_length,
            truncation_mode=config.truncation_mode,
            pad_to_multiple_of=self._pad_multiple(config),
        )
        if data_collator is not None and config.padding_free:
            raise ValueError("padding_free=True is an option of the default collator; a data_collator packs or pads.")
        super().__init__(
            model,
            ref_model,
            config,
            tokenizer,
            peft_config,
            reference=not config.reference_free,
            data_collator=collator,
            train_dataset=_tokenized(train_dataset, tokenizer, config),
            eval_dataset=_tokenized(eval_dataset, tokenizer, config),
            callbacks=callbacks,
            optimizers=optimizers,
        )
        self._signature_columns = list(PAIR_COLUMNS)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        return super().get_eval_dataloader(_tokenized(eval_dataset, self.processing_class, self.args))

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return super().get_test_dataloader(_tokenized(test_dataset, self.processing_class, self.args))

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        batches, masks = self._fetch(
            epoch_iterator, num_batches, lambda batch: len(SequenceLayout.from_batch(batch)) // 2
        )
        tokens: Any = 0
        for batch, real in zip(batches, masks, strict=True):
            batch["pair_mask"] = real
            if "sft" in self.args.loss_type:
                layout = SequenceLayout.from_batch(batch)
                lengths = layout.sum(layout.positions > 0, batch["completion_mask"])
                tokens += lengths[: int(real.sum())].sum()
        return batches, self._per_rank(sum(real.sum() for real in masks), tokens)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        refuse(return_outputs=return_outputs or None)
        args = self.args
        reference = None if args.reference_free else self._reference_scores(inputs)
        pairs, chosen_tokens = (None, None) if num_items_in_batch is None else num_items_in_batch
        return dpo_loss(
            self._scores(model, inputs),
            reference,
            objective=self.objective,
            beta=args.beta,
            loss_type=args.loss_type,
            loss_weights=args.loss_weights,
            label_smoothing=args.label_smoothing,
            pair_mask=inputs.get("pair_mask"),
            num_pairs=pairs,
            num_chosen_tokens=chosen_tokens,
        )


def _tokenized(data: Any, tokenizer: Any, args: DPOConfig) -> Any:
    """A dataset or a dict of them; the name of one, or None, passes through."""
    if isinstance(data, Mapping):
        return {name: tokenized_pairs(dataset, tokenizer, args) for name, dataset in data.items()}
    return data if data is None or isinstance(data, str) else tokenized_pairs(data, tokenizer, args)
