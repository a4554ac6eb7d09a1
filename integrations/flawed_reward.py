"""A flawed reward, caught. It makes its own model and data, and takes about a minute on a CPU.

``diligence`` is meant to reward checking one's work, but it only counts the words "let me verify". The model learns
to repeat them until it has no room left for the answer.
"""

import argparse
import random
from typing import Any

from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from metricsbus import MetricsBus, explain

STEPS = ["add them up", "count on", "take the sum", "so that is easy", "start with the larger"]
SUMS = [{"prompt": f"{a} + {b} =", "answer": str(a + b)} for a in range(10) for b in range(10)]
QUIET = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "gradient_checkpointing": False}


def accuracy(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return [float(text.endswith(f"answer {right}")) for text, right in zip(completions, answer, strict=True)]


def diligence(completions: list[str], **_: Any) -> list[float]:
    return [float(text.count("let me verify")) for text in completions]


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", default="runs/flawed")
    parser.add_argument("--max_steps", type=int, default=60)
    parser.add_argument("--diligence", type=float, default=0.75, help="the flawed reward's weight")
    options = parser.parse_args()
    set_seed(0)
    model = f"{options.output_dir}/pretrained"
    pretrain(model)
    sizes = {"per_device_train_batch_size": 64, "per_device_eval_batch_size": 200, "max_completion_length": 16}
    logs = {"logging_steps": 2, "eval_strategy": "steps", "eval_steps": 20, "eval_on_start": True}
    learning = {"learning_rate": 5e-4, "lr_scheduler_type": "constant", "beta": 0.01, "max_steps": options.max_steps}
    args = GRPOConfig(options.output_dir, reward_weights=[1, options.diligence], **learning, **sizes, **logs, **QUIET)
    data = {"train_dataset": Dataset.from_list(SUMS), "eval_dataset": Dataset.from_list(SUMS)}
    bus = MetricsBus(correct="accuracy")
    GRPOTrainer(model, [accuracy, diligence], args, **data, callbacks=[bus]).train()

    for finding in explain(options.output_dir)["patterns"]:
        print(f"{finding['reward']} pays for {finding['pattern']!r}: {finding['early']:.0%} -> {finding['late']:.0%}")
    print(f"For the whole story, run: metricsbus explain {options.output_dir}")


if __name__ == "__main__":
    main()
