"""Stock TRL trainers with the default callback, and without it.

A shared machine's speed drifts by more than the overhead that is to be measured. So the two runs are alive at once,
in processes of their own, and take turns, an optimizer step each. They have one seed, and so do the same work.
"""

import contextlib
import io
import os
import random
import resource
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback, set_seed

from metricsbus import MetricsBus
from tests.support import tiny
from tests.support.ranks import context, run_ranks

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOG_EVERY = 10  # TRL's default


class Turns(TrainerCallback):
    """Times each step with its fetch and its log, and waits out the other run's."""

    def __init__(self, barrier, second):
        self.barrier, self.second, self.seconds = barrier, second, []
        #: For each step: the CPU seconds that this run's threads, such as the store's, took from the other's turn.
        self.borrowed = []

    def on_train_begin(self, *args, **kwargs):
        self._wait(1 + self.second)

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step:
            self.seconds.append(time.perf_counter() - self.started)
            before = time.process_time()
            self._wait(2)
            self.borrowed.append(time.process_time() - before)

    def on_train_end(self, *args, **kwargs):
        self._wait(2 - self.second)

    def _wait(self, turns):
        for _ in range(turns):
            self.barrier.wait(600)
        self.started = time.perf_counter()


def pairs(count, longest):
    rng, columns = random.Random(0), ("prompt", "chosen", "rejected")
    return Dataset.from_list([{name: tiny.words(rng, longest) for name in columns} for _ in range(count)])


def vowels(completions, **_):
    return [sum(map(text.count, "aeiou")) + len(text) / 100 for text in completions]


def build(name, steps):
    """The small model has two layers of width 64 and 258 tokens."""
    options = {"max_steps": steps, "logging_steps": LOG_EVERY}
    if name.startswith("smollm"):
        torch.set_num_threads(2)
        options["report_to"] = ["wandb", "tensorboard"]
    if name == "smollm-dpo":
        args = tiny.arguments(trl.DPOConfig, "out", per_device_train_batch_size=2, **options)
        return trl.DPOTrainer(SMOLLM, args=args, train_dataset=pairs(2 * steps, 96))
    if name == "smollm-grpo":
        options |= {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 16}
        args = tiny.arguments(trl.GRPOConfig, "out", **options)
        return trl.GRPOTrainer(SMOLLM, vowels, args=args, train_dataset=pairs(steps, 96).select_columns("prompt"))
    sizes = {"vocab_size": 258, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    parts = {"train_dataset": pairs(1536, 32), "processing_class": tiny.tokenizer(None)}
    options["gradient_accumulation_steps"] = 4
    if name == "dpo":
        args = tiny.arguments(trl.DPOConfig, "out", per_device_train_batch_size=4, **options)
        return trl.DPOTrainer(tiny.model(**sizes), tiny.model(**sizes), args=args, **parts)
    args = tiny.arguments(trl.GRPOConfig, "out", per_device_train_batch_size=8, max_completion_length=16, **options)
    return trl.GRPOTrainer(tiny.model(**sizes), vowels, args=args, **parts)


def pin(rank):
    """Virtual cores differ in speed, so a rank of either run gets the same one."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[rank % len(cores)]})


def side(name, windows, watched, turns, pinned):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        trainer = build(name, LOG_EVERY * windows + 1)
        for callback in [turns, *[MetricsBus()] * watched]:
            trainer.add_callback(callback)
        if pinned:
            pin(trainer.args.process_index)
        set_seed(trainer.args.process_index)
        trainer.train()
        if name.startswith("smollm"):
            import wandb

            wandb.finish()
    by_window = np.reshape([turns.seconds, turns.borrowed], (2, windows, LOG_EVERY)).sum(2)
    return *by_window, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def compare(name, ranks, windows=6, launches=4, pinned=True, control=False):
    """Medians over logging windows and launches. Which run goes first flips with each launch.

    As a `control`, neither run has the callback, so the ratio shows the method's own error.
    """
    found = {"ours": [], "peer": [], "ratio": [], "ours_mib": [], "peer_mib": []}
    for launch in range(launches):
        barrier = context.Barrier(2 * ranks)

        def run(ours, launch=launch, barrier=barrier):
            turns = Turns(barrier, (launch + ours) % 2)
            return run_ranks(ranks, side, name, windows, ours and not control, turns, pinned, timeout=3600)

        with ThreadPoolExecutor(2) as pool:
            (ours, we_took, ours_mib), (peer, peer_took, peer_mib) = (own[0] for own in pool.map(run, (True, False)))
        ours, peer = ours + we_took - peer_took, peer + peer_took - we_took
        for key, values in zip(found, (ours, peer, ours / peer, [ours_mib], [peer_mib]), strict=True):
            found[key].extend(values)
    medians = {key: statistics.median(values) for key, values in found.items()}
    return medians | {"total": sum(found["ours"]) / sum(found["peer"])}
