"""Bundled padding-free DPO against stock TRL, on SmolLM2-135M and pairs of very uneven length.

python -m tests.benchmarks.padding_free
"""

import json
import random
import statistics
import tempfile
import time

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback

from metricsbus import trainers
from tests.support import tiny

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS_A_STEP, STEPS, ROUNDS = 4, 2, 3
WORDS = ("the", "of", "and", "to", "in", "is", "that", "for", "it", "with")


def skewed_pairs():
    """Short completions, and one long one in each batch."""
    rng = random.Random(0)

    def text(shortest, longest):
        return "".join(f" {word}" for word in rng.choices(WORDS, k=rng.randint(shortest, longest)))

    rows = [
        {"prompt": text(6, 8), "chosen": text(6, 11) if row % PAIRS_A_STEP else text(48, 52), "rejected": text(6, 11)}
        for row in range(PAIRS_A_STEP * STEPS)
    ]
    return Dataset.from_list(rows)


class Timer(TrainerCallback):
    """The seconds of each whole step: both forward passes, the backward pass and the optimizer."""

    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *args, **kwargs):
        self._started = time.perf_counter()

    def on_step_end(self, *args, **kwargs):
        self.seconds.append(time.perf_counter() - self._started)


def measure() -> dict:
    """Pairs a second of `ours` and of the `peer`, their `ratio`, and the `padding_share` of the peer's batches."""
    options = {"per_device_train_batch_size": PAIRS_A_STEP, "max_steps": STEPS, "train_sampling_strategy": "sequential"}
    sides, timers = {}, {"ours": Timer(), "peer": Timer()}
    with tempfile.TemporaryDirectory() as folder:
        for side, library in (("ours", trainers), ("peer", trl)):
            model, reference = (AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32) for _ in range(2))
            sides[side] = library.DPOTrainer(
                model,
                reference,
                tiny.arguments(library.DPOConfig, folder, padding_free=side == "ours", **options),
                train_dataset=skewed_pairs(),
                processing_class=AutoTokenizer.from_pretrained(MODEL),
                callbacks=[timers[side]],
            )
            sides[side].remove_callback(PrinterCallback)
        for _ in range(ROUNDS):
            for trainer in sides.values():
                trainer.train()
    masks = [batch["attention_mask"] for batch in sides["peer"].get_train_dataloader()]
    # The first step also makes the optimizer's state.
    speeds = {side: PAIRS_A_STEP / statistics.median(timer.seconds[1:]) for side, timer in timers.items()}
    padding_share = 1 - sum(mask.sum().item() for mask in masks) / sum(mask.numel() for mask in masks)
    return speeds | {"ratio": speeds["ours"] / speeds["peer"], "padding_share": padding_share}


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
