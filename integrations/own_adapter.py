"""An adapter for a trainer that metricsbus does not know, and that you would rather not edit.

python integrations/own_adapter.py HuggingFaceTB/SmolLM2-135M-Instruct runs/adapter
"""

import argparse
import copy

import torch
from datasets import Dataset
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from metricsbus import MetricsBus
from metricsbus.adapters import Pairs


class TheirTrainer(Trainer):
    """Stands for someone else's DPO trainer. It logs nothing but its loss."""

    beta = 0.1

    def __init__(self, model, **kwargs):
        super().__init__(model, data_collator=self.collate, **kwargs)
        self.reference = copy.deepcopy(self.model).eval().requires_grad_(False)

    def collate(self, rows):
        texts = [row["prompt"] + row[side] for side in ("chosen", "rejected") for row in rows]
        return dict(self.processing_class(texts, padding=True, padding_side="right", return_tensors="pt"))

    def score(self, model, inputs):
        """Each sequence's log-prob under the policy, and under the reference."""

        def summed(model):
            logits, targets = model(**inputs).logits[:, :-1], inputs["input_ids"][:, 1:]
            losses = cross_entropy(logits.transpose(1, 2), targets, reduction="none")
            return -(losses * inputs["attention_mask"][:, 1:]).sum(1)

        return summed(model), summed(self.reference)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logps, ref_logps = self.score(model, inputs)
        chosen, rejected = (logps - ref_logps).chunk(2)
        loss = -logsigmoid(self.beta * (chosen - rejected)).mean()
        return (loss, {}) if return_outputs else loss


class TheirAdapter:
    def wrappers(self, trainer, observe):
        def score(method, *args, **kwargs):
            logps, ref_logps = method(*args, **kwargs)
            chosen, rejected = (logps - ref_logps).chunk(2)
            # The losses are optional. They make eval_loss exact, and the bus checks them against the trainer's.
            losses = -logsigmoid(trainer.beta * (chosen - rejected))
            observe(Pairs(logps=logps, ref_logps=ref_logps, beta=trainer.beta, losses=losses))
            return logps, ref_logps

        return {"score": score}


def sums(numbers):
    pairs = [(f"{a} + {b} =", a + b) for a in numbers for b in range(5)]
    return Dataset.from_list([{"prompt": x, "chosen": f" {y}", "rejected": f" about {y + 1}"} for x, y in pairs])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a causal language model's name or folder")
    parser.add_argument("output_dir")
    given = parser.parse_args()

    trainer = TheirTrainer(
        AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32),
        args=TrainingArguments(
            given.output_dir,
            num_train_epochs=1,
            logging_steps=2,
            eval_strategy="epoch",
            save_strategy="no",
            use_cpu=not torch.accelerator.is_available(),
            remove_unused_columns=False,
            label_names=["input_ids"],  # the Trainer only evaluates the loss of a batch that has labels
            prediction_loss_only=True,
        ),
        train_dataset=sums(range(6)),
        eval_dataset=sums(range(6, 9)),
        processing_class=AutoTokenizer.from_pretrained(given.model),
    )
    trainer.add_callback(MetricsBus(adapter=TheirAdapter()))
    trainer.train()


if __name__ == "__main__":
    main()
