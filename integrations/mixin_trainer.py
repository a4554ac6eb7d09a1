"""A Trainer of your own, which records through the mixin. It is a language model on the data's prompt column."""

from dataclasses import dataclass
from typing import Any

from datasets import Dataset
from torch.nn.functional import cross_entropy
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorWithPadding,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)

from metricsbus import MetricsMixin


@dataclass
class Inputs:
    model: str
    data: str


class LanguageTrainer(MetricsMixin, Trainer):
    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        outputs = model(**inputs)
        logits, targets, mask = outputs.logits[:, :-1], inputs["input_ids"][:, 1:], inputs["attention_mask"][:, 1:]
        losses = cross_entropy(logits.transpose(1, 2), targets, reduction="none") * mask

        self.metrics.mean("loss", losses, mask=mask)  # makes eval_loss exact
        self.metrics.mean("accuracy", logits.argmax(-1) == targets, mask=mask)
        self.metrics.max("longest", inputs["attention_mask"].sum(1))
        self.metrics.samples(prompt=inputs["input_ids"], score=-losses.sum(1) / mask.sum(1))

        loss = losses.sum() / mask.sum()
        return (loss, outputs) if return_outputs else loss


def main() -> None:
    inputs, args = HfArgumentParser((Inputs, TrainingArguments)).parse_args_into_dataclasses()
    args.prediction_loss_only = True
    tokenizer = AutoTokenizer.from_pretrained(inputs.model, padding_side="right")
    data = (
        Dataset.from_json(inputs.data).map(lambda row: tokenizer(row["prompt"])).train_test_split(0.1, seed=args.seed)
    )
    trainer = LanguageTrainer(
        AutoModelForCausalLM.from_pretrained(inputs.model),
        args,
        DataCollatorWithPadding(tokenizer),
        train_dataset=data["train"],
        eval_dataset=data["test"],
        processing_class=tokenizer,
    )
    trainer.can_return_loss, trainer.label_names = True, []  # the loss needs no labels column
    trainer.train()
    trainer.evaluate()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
