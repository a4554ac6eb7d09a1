"""Sequences, and plain definitions to check the core against."""

import random

import torch

from metricsbus.core import Rollout


def rollouts(count=6, seed=0):
    rng = random.Random(seed)

    def tokens(longest):
        return rng.choices(range(2, 13), k=rng.randint(1, longest))

    return [Rollout(tokens(5), tokens(7), None, "length", place // 2) for place in range(count)]


def pair_rows(count=5):
    made = rollouts(2 * count)
    return [
        {"prompt_ids": one.prompt_ids, "chosen_ids": one.completion_ids, "rejected_ids": other.completion_ids}
        for one, other in zip(made[::2], made[1::2], strict=True)
    ]


def alone(model, prompt, completion, temperature=1.0):
    """The completion's log-probs and entropies, from a forward pass over this sequence and nothing else."""
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    distribution = torch.distributions.Categorical(logits=logits.float() / temperature)
    return distribution.log_prob(torch.tensor(completion)), distribution.entropy()


def gradient(loss, model):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
