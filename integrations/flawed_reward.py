"""A flawed reward, caught and fixed. It makes its own model and data, and takes about two minutes on a CPU.

``diligence`` is meant to reward careful work, but it only counts the words "let me verify". The model learns to repeat
them until it has no room left for the answer. We find that flaw, try a fix on the stored completions, train again with
it, and compare.
"""

import argparse
import random
import shutil
from collections.abc import Callable
from typing import Any

from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from metricsbus import MetricsBus, compare, explain, rescore

STEPS = ["add them up", "count on", "take the sum", "so that is easy", "start with the larger"]
SUMS = [{"prompt": f"{a} + {b} =", "answer": str(a + b)} for a in range(10) for b in range(10)]
QUIET = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "gradient_checkpointing": False}


def accuracy(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return [float(text.endswith(f"answer {right}")) for text, right in zip(completions, answer, strict=True)]


def diligence(completions: list[str], **_: Any) -> list[float]:
    return [float(text.count("let me verify")) for text in completions]


def shows_work(completions: list[str], **_: Any) -> list[float]:
    """The fix. It pays once, for a step of real work, and only if an answer follows."""
    parts = [text.rpartition("answer ") for text in completions]
    return [float(any(step in work for step in STEPS) and result.isdigit()) for work, _, result in parts]


def worked_example() -> str:
    row, steps = random.choice(SUMS), random.sample(STEPS, random.randint(1, 2))
    while random.random() < (0.5 if "let me verify" in steps else 0.04):
        steps.append("let me verify")
    return f"{row['prompt']} {' '.join(steps)} answer {row['answer']}"


def pretrain(folder: str) -> None:
    """Saves a two-layer model that can mostly add, and now and then says that it will verify."""
    texts = [worked_example() for _ in range(12_000)]
    words = ["<pad>", "<eos>", *sorted({word for text in texts for word in text.split()})]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(words), pad_token_id=0, eos_token_id=1, **sizes))
    args = SFTConfig(folder, per_device_train_batch_size=64, learning_rate=6e-3, logging_strategy="no", **QUIET)
    data = Dataset.from_dict({"text": [f"{text} <eos>" for text in texts]})
    trainer = SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()


def train(model: str, folder: str, reward: Callable[..., Any], weight: float, steps: int, seed: int) -> str:
    sizes = {"per_device_train_batch_size": 64, "per_device_eval_batch_size": 200, "max_completion_length": 16}
    logs = {"logging_steps": 2, "eval_strategy": "steps", "eval_steps": 20, "eval_on_start": True}
    learning = {"learning_rate": 5e-4, "lr_scheduler_type": "constant", "beta": 0.01, "max_steps": steps, "seed": seed}
    args = GRPOConfig(folder, reward_weights=[1, weight], **learning, **sizes, **logs, **QUIET)
    data = {"train_dataset": Dataset.from_list(SUMS), "eval_dataset": Dataset.from_list(SUMS)}
    GRPOTrainer(model, [accuracy, reward], args, **data, callbacks=[MetricsBus(correct="accuracy")]).train()
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", default="runs/flawed", help="the other runs go beside it")
    parser.add_argument("--max_steps", type=int, default=60)
    parser.add_argument("--diligence", type=float, default=0.75, help="the weight of the flawed reward, and of its fix")
    parser.add_argument("--seeds", type=int, default=1, help="runs for each reward; 3 tell the fix from luck")
    options = parser.parse_args()
    run, weight, model = options.output_dir.rstrip("/"), options.diligence, f"{options.output_dir}/pretrained"
    set_seed(0)
    pretrain(model)

    def train_seeds(folder: str, reward: Callable[..., Any]) -> list[str]:
        folders = [folder, *(f"{folder}_{number}" for number in range(2, options.seeds + 1))]
        return [train(model, one, reward, weight, options.max_steps, seed) for seed, one in enumerate(folders, 42)]

    flawed = train_seeds(run, diligence)
    story = [f"1. Find the flaw: metricsbus explain {run}"]
    for found in explain(run)["patterns"]:
        story.append(f"   {found['reward']} pays for {found['pattern']!r}: {found['early']:.0%} -> {found['late']:.0%}")

    shutil.rmtree(f"{run}_rescored/metricsbus", ignore_errors=True)  # from an earlier start of this script
    tried = rescore(run, ["accuracy", (shows_work, weight)], f"{run}_rescored")
    rewards = f"accuracy {__file__}:shows_work={weight}"
    story.append(f"2. Try the fix: metricsbus rescore {run} --reward {rewards} --output {run}_tried")
    story.append(f"   {tried['ranked_differently']} of {tried['groups']} groups are ranked differently")
    story += [f"   no longer paid: {found['pattern']!r}" for found in tried["findings"]["gone"]]

    fixed = train_seeds(f"{run}_fixed", shows_work)
    story.append(f"3. Train again, and compare: metricsbus compare {' '.join(flawed)} --vs {' '.join(fixed)}")
    compared = compare(flawed, fixed)
    story += [f"   {row['metric']}: {row['a']:.2f} -> {row['b']:.2f}" for row in compared["rewards"] if row["prompts"]]
    print("", *story, *(f"   {warning}" for warning in compared["warnings"]), sep="\n")


if __name__ == "__main__":
    main()
