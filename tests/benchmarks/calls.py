"""`python -m tests.benchmarks.calls`: the Python and C calls that a default bus adds to a step, on all threads.

A small model on a GPU waits for Python, and our threads share its lock, so this count stands for the cost there. A step
has about 4,000 tokens of GSM8K's text, as chats. TensorBoard is on, and there is a log every 10 steps.
"""

import contextlib
import functools
import io
import itertools
import sys
import tempfile
import threading

import trl
from datasets import Dataset
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast, set_seed

import tests.conftest  # noqa: F401
from metricsbus import MetricsBus
from tests.support import gsm8k, stock, tiny

TARGET = 8_000
#: The tokenizer's, and the model's.
VOCABULARY, FOLDED = 4096, 32
#: A run of the shorter length is subtracted, which leaves out what is done once.
SHORT, LONG = 10, 30


@functools.cache
def tokenizer():
    backend = ByteLevelBPETokenizer()
    texts = (row[source]["solution"] + row["question"] for row in gsm8k.questions() for source in gsm8k.SOURCES)
    backend.train_from_iterator(texts, VOCABULARY, show_progress=False, special_tokens=["<pad>", "<eos>"])
    names = {"pad_token": "<pad>", "eos_token": "<eos>", "model_input_names": ["input_ids", "attention_mask"]}
    return PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, chat_template=tiny.CHAT_TEMPLATE, **names)


def model():
    """It folds the ids into a few. A full output layer would take minutes on a CPU, and change no count."""

    def fold(module, args, kwargs):
        ids = {name: kwargs[name] for name in ("input_ids", "labels", "shift_labels") if kwargs.get(name) is not None}
        return args, kwargs | {name: values.where(values < 0, values % FOLDED) for name, values in ids.items()}

    made = tiny.model(vocab_size=FOLDED, num_hidden_layers=0)
    made.register_forward_pre_hook(fold, with_kwargs=True)
    return made


def correct(completions, answer, **_):
    return [float(one[0]["content"].endswith(right)) for one, right in zip(completions, answer, strict=True)]


def build(method, out, steps):
    options = {"max_steps": steps, "logging_steps": 10, "report_to": ["tensorboard"]}
    if method == "dpo":
        args = tiny.arguments(trl.DPOConfig, out, per_device_train_batch_size=12, **options)
        data = Dataset.from_list(list(gsm8k.pairs()))
        return trl.DPOTrainer(model(), model(), args=args, train_dataset=data, processing_class=tokenizer())
    questions = {row["question"]: row for row in gsm8k.questions()}

    def rollout(prompts, trainer):
        """Each question's four recorded solutions are its group."""
        sources = zip(prompts, itertools.cycle(gsm8k.SOURCES))
        texts = [questions[prompt[0]["content"]][source]["solution"] + "<eos>" for prompt, source in sources]
        prompt_ids = [stock.encoded(tokenizer(), prompt) for prompt in prompts]
        return {"prompt_ids": prompt_ids, "completion_ids": tokenizer()(texts)["input_ids"], "logprobs": None}

    rows = [
        {"prompt": [{"role": "user", "content": question}], "answer": row["ground_truth"].rpartition("A:")[2]}
        for question, row in questions.items()
    ]
    args = tiny.arguments(trl.GRPOConfig, out, per_device_train_batch_size=24, num_generations=4, **options)
    parts = {"processing_class": tokenizer(), "rollout_func": rollout}
    return trl.GRPOTrainer(model(), correct, args, Dataset.from_list(rows), **parts)


@contextlib.contextmanager
def profiled(profile):
    threading.setprofile(profile)
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


def run(method, steps, with_bus):
    """The calls that training makes, and its tokens."""
    calls = itertools.count()

    def profile(frame, event, argument):
        if event in ("call", "c_call"):
            next(calls)

    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        set_seed(0)
        trainer = build(method, out, steps)
        if with_bus:
            trainer.add_callback(MetricsBus())
        with profiled(profile):
            trainer.train()
    return next(calls), max(log.get("num_tokens", 0) for log in trainer.state.log_history)


def added(method):
    """The calls that the bus adds to a step, those of a stock step, and a step's tokens."""
    run(method, 2, with_bus=True)  # the imports
    found = {(bus, steps): run(method, steps, bus) for bus in (False, True) for steps in (SHORT, LONG)}
    bare, ours = ((found[bus, LONG][0] - found[bus, SHORT][0]) / (LONG - SHORT) for bus in (False, True))
    return ours - bare, bare, found[False, LONG][1] / LONG


def main():
    if not gsm8k.PATH.exists():
        print("Skipped: set METRICSBUS_GSM8K to GSM8K's example_model_solutions.jsonl.")
        return
    for method in ("dpo", "grpo"):
        calls, bare, tokens = added(method)
        print(
            f"stock {method.upper()}, {tokens:,.0f} tokens a step: the bus adds {calls:,.0f} calls to {bare:,.0f}  "
            f"<= {TARGET:,} {'met' if calls <= TARGET else 'MISSED'}",
            flush=True,
        )


if __name__ == "__main__":
    main()
