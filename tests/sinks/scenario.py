"""A real Trainer with its real reporters, whose logs are passed on to the sinks with known tables."""

import io
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from PIL import Image

from metricsbus.common.entry import Entry, Key
from metricsbus.sinks.choose import from_trainer
from tests.support import tiny
from tests.support.readback import AWKWARD

#: The environment with the oldest dependencies has no Trackio.
HAS_TRACKIO = find_spec("trackio") is not None
needs_trackio = pytest.mark.skipif(not HAS_TRACKIO, reason="Trackio is not installed")

STEPS = 150
HISTOGRAM = {"edges": [-1.0, 0.0, 0.5, 4.0], "counts": [2, 0, 5]}
ALERT = {"name": "kl_spike", "message": "KL rose to 9 at step 3; lower the learning rate."}
LONG_SPLIT = "eval_" + "openai/gsm8k " * 12
LONG_LINES = "1 < 2 & so on,  " * 40 + "\n" + "&" * 200
#: Keys that look like a pattern, a slice or a split, and are none of them.
ODD_KEYS = ["pass@1", "len>3", "len<3", "准确率", "f(x)+[1]", "rewards/by_number/mean", "test_pass_rate"]
SLICES = {f"reward/by_source/{value}": Key("train", "reward", "source", value) for value in ("x", "y/z.1")}
MIXED = [{"prompt": "p", "answer": 1, "ok": True}, {"prompt": "p", "answer": "x", "n": 2}, {"answer": None, "n": 0.5}]


def view(text):
    return {"completion": {"text": [text, "!"], "logprob": [-5.0, None], "entropy": [0.05, 3.0]}}


def jpeg(colour):
    encoded = io.BytesIO()
    Image.new("RGB", (8, 8), colour).save(encoded, "JPEG")
    return encoded.getvalue()


def rows(split, step):
    if split == "eval_a":
        return [
            {"prompt": text, "completion": text + "!", "row": i, "tokens": view(text)} for i, text in enumerate(AWKWARD)
        ]
    if split == "eval_b":
        return MIXED
    return [{"prompt": f"{split} {step}.{i}", "reward": i / 4} for i in range(4)]


def trainer_for(folder, **overrides):
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": [2, 3, 4 + i], "labels": [2, 3, 4 + i]} for i in range(2)]
    arguments = tiny.arguments(TrainingArguments, folder, **overrides)
    return Trainer(tiny.model(), arguments, train_dataset=data, eval_dataset={"a": data, "b": data})


def streams():
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))


def play(folder):
    import wandb
    from transformers import TrainerCallback

    os.environ.update(WANDB_DIR=str(folder), WANDB_DATA_DIR=str(folder / "staged"))
    settings = {"max_steps": STEPS, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": STEPS}
    trainer = trainer_for(folder, report_to=["wandb", "tensorboard"], **settings)
    sinks, disturbed, worker = from_trainer(trainer), [], ThreadPoolExecutor(1)

    def send(split, **fields):
        before = streams()
        for sink in sinks:
            worker.submit(sink.write, Entry(step=trainer.state.global_step, split=split, time=0, **fields)).result()
        disturbed.append(streams() != before)

    class PassOn(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            split, step = next((s for s in ("eval_a", "eval_b") if f"{s}_loss" in logs), "train"), state.global_step
            if "loss" not in logs and split == "train":
                return send(split, metrics=logs, keys=SLICES)
            histograms = {"margin" if split == "train" else f"{split}_margin": HISTOGRAM}
            alerts = [ALERT] if step == 3 else []
            send(split, metrics=logs, samples=rows(split, step), histograms=histograms, alerts=alerts)

    trainer.add_callback(PassOn())
    trainer.train()
    # The Trainer has closed its TensorBoard writer, and opens another for the next log.
    send("test", samples=rows("test", STEPS))
    trainer.log(dict.fromkeys([*SLICES, *ODD_KEYS], 1.0) | {"stock/loss": 3.0, "aux_loss": 4.0})
    send(LONG_SPLIT, samples=rows("long", STEPS))
    send("wide", samples=[{"prompt": LONG_LINES}])
    pictures = [[], [jpeg("red"), jpeg("blue")], [jpeg("red")]]
    send(
        "pictures",
        samples=[{"images": n} for n in range(3)],
        images=pictures,
        histograms={"pictures_len>3 准": HISTOGRAM},
    )
    for sink in sinks:
        sink.close()
    wandb.finish()
    return {"history": trainer.state.log_history, "disturbed": disturbed}
