"""GRPO with an entropy bonus, and an advantage for each token. The data has prompt and answer."""

from dataclasses import dataclass

import torch
from datasets import Dataset
from trl import TrlParser

from metricsbus import MetricsBus, current
from metricsbus.trainers import GRPOConfig, GRPOTrainer


@dataclass
class Inputs:
    model: str
    data: str
    #: The weight of each token's entropy.
    bonus: float = 0.01
    #: A token gets its completion's advantage times this, once for each token that follows it.
    discount: float = 0.99


def discounted_with_entropy(bonus, discount, epsilon):
    def objective(tokens):
        layout = tokens.layout
        following = layout.spread(layout.lengths - 1) - layout.positions
        advantages = tokens.advantages * discount**following
        current().mean("abs_token_advantage", advantages.abs(), mask=tokens.mask)
        ratio = (tokens.logprobs - tokens.old_logprobs).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - epsilon, 1 + epsilon) * advantages)
        return -gain - bonus * tokens.entropy

    return objective


def accuracy(completions, answer, **_):
    texts = [completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions]
    return [float(expected in text) for text, expected in zip(texts, answer, strict=True)]


def main():
    parser = TrlParser((Inputs, GRPOConfig))
    parser.set_defaults(padding_free=True)
    inputs, args = parser.parse_args_and_config()
    train, test = Dataset.from_json(inputs.data).train_test_split(0.1, seed=args.seed).values()
    trainer = GRPOTrainer(
        inputs.model,
        accuracy,
        args,
        train_dataset=train,
        eval_dataset=test,
        objective=discounted_with_entropy(inputs.bonus, inputs.discount, args.epsilon),
        callbacks=[MetricsBus(correct="accuracy")],
    )
    trainer.train(args.resume_from_checkpoint)
    trainer.evaluate()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
