"""Stock TRL trainers with the default callback, and without it."""

import contextlib
import io
import random
import resource
import tempfile
import time

import torch
import trl
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback

from metricsbus import MetricsBus
from tests.benchmarks.timing import alternate, seconds
from tests.support import tiny

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pairs(count, longest):
    rng = random.Random(0)
    return Dataset.from_list(
        [{k: tiny.words(rng, longest) for k in ("prompt", "chosen", "rejected")} for _ in range(count)]
    )


def small_trainer(method, out, watched, steps):
    """Two layers of width 64 over 258 tokens; 4 pairs or 8 completions a microbatch; TRL's default log interval."""
    sizes = {"vocab_size": 258, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    options = {"gradient_accumulation_steps": 4, "max_steps": steps, "logging_steps": 10, "learning_rate": 1e-4}
    parts = {
        "train_dataset": pairs(2048, 32),
        "processing_class": tiny.tokenizer(None),
        "callbacks": [MetricsBus()] * watched,
    }
    if method == "dpo":
        args = tiny.arguments(trl.DPOConfig, out, per_device_train_batch_size=4, **options)
        return trl.DPOTrainer(tiny.model(**sizes), tiny.model(**sizes), args=args, **parts)

    def vowels(completions, **_):
        return [float(sum(map(text.count, "aeiou")) + len(text) / 100) for text in completions]

    args = tiny.arguments(trl.GRPOConfig, out, per_device_train_batch_size=8, max_completion_length=16, **options)
    return trl.GRPOTrainer(tiny.model(**sizes), vowels, args=args, **parts)


def small(method, steps, rounds):
    """Seconds for a whole `train()`. Runs on each rank."""
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        trainers = {name: small_trainer(method, f"{out}/{name}", name == "ours", steps) for name in ("ours", "peer")}
        return alternate({name: lambda t=trainer: seconds(t.train) for name, trainer in trainers.items()}, rounds)


def smollm(watched):
    """Seconds and peak bytes for 10 steps and their log, in a process of its own, with both reporters on."""

    class Clock(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            self.started = time.perf_counter()

    torch.set_num_threads(2)
    options = {"max_steps": 10, "per_device_train_batch_size": 2, "report_to": ["wandb", "tensorboard"]}
    clock, tokenizer = Clock(), AutoTokenizer.from_pretrained(SMOLLM)
    trainer = trl.DPOTrainer(
        SMOLLM,
        args=tiny.arguments(trl.DPOConfig, "out", **options),
        train_dataset=pairs(20, 96),
        processing_class=tokenizer,
        callbacks=[clock, *[MetricsBus()] * watched],
    )
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    taken = time.perf_counter() - clock.started  # from after the reporters' own start-up
    import wandb

    wandb.finish()
    return taken, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
