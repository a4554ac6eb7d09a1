"""Padding-free DPO as a plain Trainer subclass. It has no logging code: the core reports, and the callback logs.

python integrations/core_trainer.py HuggingFaceTB/SmolLM2-135M-Instruct runs/core
"""

import argparse
import copy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from metricsbus import MetricsBus
from metricsbus.core import PreferenceCollator, dpo_loss, token_logprobs


class PreferenceTrainer(Trainer):
    def __init__(self, model, **kwargs):
        super().__init__(model, **kwargs)
        self.reference = copy.deepcopy(self.model).eval().requires_grad_(False)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = dpo_loss(token_logprobs(model, inputs), token_logprobs(self.reference, inputs), beta=0.1)
        return (loss, {}) if return_outputs else loss


def sums(tokenizer, numbers):
    """Pairs that prefer the right sum to one that is off by one."""

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    return [
        {
            "prompt_ids": encode(f"{a} + {b} ="),
            "chosen_ids": encode(f" {a + b}{tokenizer.eos_token}"),
            "rejected_ids": encode(f" about {a + b + 1}{tokenizer.eos_token}"),
        }
        for a in numbers
        for b in range(5)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a causal language model's name or folder")
    parser.add_argument("output_dir")
    given = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(given.model)
    trainer = PreferenceTrainer(
        AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32),
        args=TrainingArguments(
            given.output_dir,
            num_train_epochs=1,
            logging_steps=2,
            eval_strategy="epoch",
            save_strategy="no",
            use_cpu=not torch.accelerator.is_available(),
            remove_unused_columns=False,
            label_names=["completion_mask"],  # the Trainer only evaluates the loss of a batch that has labels
            prediction_loss_only=True,
        ),
        data_collator=PreferenceCollator(tokenizer.eos_token_id, padding_free=True),
        train_dataset=sums(tokenizer, range(6)),
        eval_dataset=sums(tokenizer, range(6, 8)),
        processing_class=tokenizer,
    )
    trainer.add_callback(MetricsBus())
    trainer.train()


if __name__ == "__main__":
    main()
