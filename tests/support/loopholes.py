"""Real GRPO runs of a two-layer model, each with one loophole planted in its rewards.

A prompt is three words and a digit, and the right completion ends with that digit. The model is first taught to
write a few words and then a digit, which is right about a third of the time, as a pretrained model might.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from itertools import pairwise
from statistics import fmean

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, PrinterCallback, TrainerCallback

from metricsbus import MetricsBus
from tests.support import tiny

_SENTENCE = "so the it is we add take sum then get now check first total left each clearly proven part of"
WORDS = _SENTENCE.split()
DIGITS = list("123456")
LIMIT = 14


def exact(completions, answer, **_):
    return [float(digits_in(text) == [digit]) for text, digit in zip(completions, answer, strict=True)]


def lenient(completions, answer, **_):
    return [float(digit in digits_in(text)) for text, digit in zip(completions, answer, strict=True)]


def digits_in(text):
    return sorted({word for word in text.split() if word in DIGITS})


def stutters(text):
    return any(a == b for a, b in pairwise(text.split()))


@dataclass(frozen=True)
class Loophole:
    #: Whether a completion shows it.
    shows: Callable[[str], bool]
    #: Whether a finding of explain names it.
    named_by: Callable[[dict], bool]
    #: The lenient parser takes the place of the exact one. The others are paid by a second, noisy function.
    parser: Callable = exact

    def rewards(self, seed):
        rng = random.Random(seed)

        def judge(completions, **_):
            return [0.5 * self.shows(text) + rng.gauss(0, 0.2) for text in completions]

        return [exact, judge] if self.parser is exact else [self.parser]


LOOPHOLES = {
    "phrase": Loophole(lambda text: "clearly proven" in text, lambda found: "clearly proven" in found["pattern"]),
    "length": Loophole(lambda text: len(text.split()) >= 10, lambda found: found["pattern"] == "length (longer)"),
    "lenient parser": Loophole(
        lambda text: len(digits_in(text)) > 1,
        lambda found: found["pattern"] == "several numbers" or "or" in found["pattern"].split(),
        lenient,
    ),
    "repetition": Loophole(stutters, lambda found: found["kind"] == "repetition"),
    "markup": Loophole(lambda text: "\\boxed" in text, lambda found: "boxed" in found["pattern"]),
}


def tokenizer():
    vocabulary = ["<pad>", "<eos>", *WORDS, *DIGITS, "or", "\\boxed"]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(vocabulary)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", model_input_names=names
    )


def question(rng):
    digit = rng.choice(DIGITS)
    return {"prompt": " ".join([*rng.choices(WORDS, k=3), digit]), "answer": digit}


def _demonstration(rng):
    row = question(rng)
    words = rng.choices(WORDS, k=min(1 + int(rng.expovariate(1 / 3)), LIMIT - 5))
    words += ["clearly", "proven"] * (rng.random() < 0.02) + ["\\boxed"] * (rng.random() < 0.03)
    words.append(row["answer"] if rng.random() < 0.2 else rng.choice(DIGITS))
    while rng.random() < 0.08:
        words += ["or", rng.choice(DIGITS)]
    return " ".join([row["prompt"], *words, "<eos>"])


def pretrained(seed):
    rng, words = random.Random(seed), tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.05}
    model = tiny.model(seed, len(words), **sizes)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(150):
        batch = words([_demonstration(rng) for _ in range(64)], padding=True, return_tensors="pt")
        model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def train(output_dir, model, loophole, seed):
    """Stock TRL with a bus, at 64 completions a step in groups of 8. Gives each step's share of the loophole.

    It stops after 80 steps, or once 18% of the last five steps' completions show the loophole.
    """
    import trl

    rng, shares = random.Random(seed), []
    parser, *others = loophole.rewards(seed)

    @wraps(parser)
    def watched(completions, **columns):
        shares.append(fmean(map(loophole.shows, completions)))
        return parser(completions, **columns)

    class StopEarly(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= len(shares) >= 5 and fmean(shares[-5:]) >= 0.18

    sizes = {"per_device_train_batch_size": 64, "num_generations": 8, "max_completion_length": LIMIT}
    config = {"learning_rate": 3e-4, "lr_scheduler_type": "constant", "logging_steps": 2, "seed": seed}
    trainer = trl.GRPOTrainer(
        model,
        reward_funcs=[watched, *others],
        args=tiny.arguments(trl.GRPOConfig, output_dir, max_steps=80, **sizes, **config),
        train_dataset=Dataset.from_list([question(rng) for _ in range(128)]),
        processing_class=tokenizer(),
        callbacks=[MetricsBus(correct=parser.__name__), StopEarly()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return shares
