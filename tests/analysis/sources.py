"""Files as TRL and verl write them."""

import json
import random

from tests.support import stock, tiny


def accuracy(completion_ids, **_):
    return [float(len(ids) % 2) for ids in completion_ids]


def brevity(completion_ids, number, **_):
    return [None if n == 3 else 1 / len(ids) for ids, n in zip(completion_ids, number, strict=True)]


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def trl_run(out, rewards=(accuracy, brevity), **options):
    """Trains a stock GRPOTrainer without the bus, and returns it. It writes ``out/completions``."""
    options = {"log_completions": True, "logging_steps": 1, "num_generations": 4, "seed": 0} | options
    trainer = stock.grpo(out, None, list(rewards), **{"per_device_train_batch_size": 4} | options)
    trainer.train()
    return trainer


def trl_run_with_tools(out):
    """As `trl_run`. Of each group's four completions, one calls a tool well and one makes it fail."""
    import trl
    from trl.chat_template_utils import qwen3_chat_template

    tokenizer = tiny.tokenizer(None)
    tokenizer.chat_template = qwen3_chat_template
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})

    def said(text):
        return tokenizer(text)["input_ids"] + [tokenizer.eos_token_id]

    def call(**arguments):
        return said(f"<tool_call>\n{json.dumps({'name': 'add', 'arguments': arguments})}\n</tool_call>")

    class Scripted(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *rest, **options):
            first = [call(a=2, b=3), call(a=2, b="x"), said("5"), said("6")]
            ids = first if len(prompt_ids) == 4 else [said("It is 5")] * len(prompt_ids)
            return (
                (ids, None, None) if "sampling_mask" in trl.GRPOTrainer._generate.__code__.co_varnames else (ids, None)
            )

    def correct(completions, **_):
        return [float("5" in chat[-1]["content"]) for chat in completions]

    options = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 400, "max_steps": 2}
    args = tiny.arguments(trl.GRPOConfig, out, log_completions=True, logging_steps=1, **options)
    model = tiny.model(vocab_size=len(tokenizer))
    data = tiny.prompts(2, chat=True)
    Scripted(model, correct, args, data, processing_class=tokenizer, tools=[add]).train()


def verl_dump(folder, rows, shuffle=False):
    """A file for each step, named by it. Balancing a batch over ranks shuffles a group's rows, as `shuffle` does."""
    folder.mkdir(parents=True, exist_ok=True)
    for step in sorted({row["step"] for row in rows}):
        lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows if row["step"] == step]
        if shuffle:
            random.Random(step).shuffle(lines)
        (folder / f"{step}.jsonl").write_text("".join(lines))
    return folder
