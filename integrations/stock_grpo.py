"""TRL's own GRPOTrainer, with a metric from inside a reward function. The data has prompt and answer."""

from dataclasses import dataclass
from typing import Any

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer, TrlParser

from metricsbus import MetricsBus, current


@dataclass
class Inputs:
    model: str
    data: str


def accuracy(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    texts = [completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions]
    current().mean("empty", [not text.strip() for text in texts])
    return [float(expected in text) for text, expected in zip(texts, answer, strict=True)]


def main() -> None:
    inputs, args = TrlParser((Inputs, GRPOConfig)).parse_args_and_config()
    train, test = Dataset.from_json(inputs.data).train_test_split(0.1, seed=args.seed).values()
    bus = MetricsBus(correct="accuracy", columns=["answer"])
    trainer = GRPOTrainer(inputs.model, accuracy, args, train_dataset=train, eval_dataset=test, callbacks=[bus])
    trainer.train(args.resume_from_checkpoint)
    trainer.evaluate()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
