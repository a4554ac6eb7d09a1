"""Five-step trials of SmolLM2-135M-Instruct on GSM8K, in the form of the small tasks' runs."""

import json
import random
import re
from pathlib import Path
from statistics import fmean

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback

from metricsbus import MetricsBus
from tests.support import gsm8k, tiny

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: The model is to give only a number and a line break, which makes a step affordable on a CPU.
TEMPLATE = "Q: What is 3 + 4?\nA: 7\nQ: Ann had 30 pens and lost 5. How many are left?\nA: 25\nQ: {}\nA:"
#: Each run's true problem, and how it differs from a sound one.
RUNS = {
    "healthy": (None, {}),
    "truncation-cap_too_low": ("truncation", {"max_completion_length": 3}),
    "not_moving-rounded_away_in_bf16": ("not_moving", {"dtype": torch.bfloat16}),
}


def _last_number(completion):
    numbers = re.findall(r"-?\d+(?:\.\d+)?", completion.replace(",", ""))
    return float(numbers[-1]) if numbers else None


def accuracy(completions, answer, **_):
    return [float(_last_number(text) == float(right)) for text, right in zip(completions, answer, strict=True)]


def closeness(completions, answer, **_):
    """The model is seldom right, so this gives most groups something to learn from."""
    given = ((_last_number(text), float(right)) for text, right in zip(completions, answer, strict=True))
    return [0.0 if x is None else 0.5 / (1 + abs(x - right) / (1 + abs(right))) for x, right in given]


def make(name, seed, folder):
    problem, changes = RUNS[name]
    config = {"dtype": torch.float32, "max_completion_length": 48} | changes
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=config.pop("dtype"))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(["Ċ", "ĊĊ"])]
    shortest = sorted(gsm8k.questions(), key=lambda row: len(row["question"]))[:40]
    rows = [
        {"prompt": TEMPLATE.format(row["question"]), "answer": row["ground_truth"].split()[-1].replace(",", "")}
        for row in random.Random(seed).sample(shortest, 10)
    ]
    run = Path(folder, "smollm", f"{name}-{seed}")
    sizes = {"per_device_train_batch_size": 8, "num_generations": 4, "max_steps": 5, "logging_steps": 1}
    args = tiny.arguments(trl.GRPOConfig, run, learning_rate=1e-6, temperature=0.7, seed=seed, **sizes, **config)
    parts = {"processing_class": tokenizer, "callbacks": [MetricsBus()]}
    trainer = trl.GRPOTrainer(model, [accuracy, closeness], args, Dataset.from_list(rows), **parts)
    trainer.remove_callback(PrinterCallback)
    weight = model.model.layers[10].mlp.up_proj.weight
    before = weight.detach().clone()
    trainer.train()
    logs = [log for log in trainer.state.log_history if "grad_norm" in log]
    cut, moved = fmean(log["completions/clipped_ratio"] for log in logs), (weight != before).float().mean().item()
    holds = {"truncation": cut > 0.4, "not_moving": moved < 0.05 and cut <= 0.1, None: moved > 0.9 and cut <= 0.1}
    verified = holds[problem] and max(log["grad_norm"] for log in logs) > 0
    truth = {"problem": problem, "step": problem and 1, "verified": verified, "cut": cut, "moved": moved}
    (run / "truth.json").write_text(json.dumps(truth))
    return run
