"""What a sampler is asked for and what it gives back, whichever back end it has."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True)
class Rollout:
    """One completion of one prompt."""

    prompt_ids: list[int]
    #: With the end token, if there was one.
    completion_ids: list[int]
    #: Of each completion token, in the distribution that it was drawn from. None if the sampler cannot tell.
    logprobs: list[float] | None
    finish_reason: Literal["stop", "length"]
    #: The index of its prompt among those that were sent.
    group: int


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to draw completions. None of these is ever taken from the model's own generation config."""

    max_new_tokens: int
    #: Tokens that end a completion, besides the model's own.
    end_token_ids: Sequence[int] = ()
    temperature: float = 1.0
    top_p: float = 1.0
    #: 0 keeps every token.
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        rules = {
            "max_new_tokens": (isinstance(self.max_new_tokens, int) and self.max_new_tokens > 0, "a whole number > 0"),
            "temperature": (self.temperature > 0, "above 0"),
            "top_p": (0 < self.top_p <= 1, "in (0, 1]"),
            "top_k": (isinstance(self.top_k, int) and self.top_k >= 0, "a whole number >= 0"),
            "min_p": (0 <= self.min_p <= 1, "in [0, 1]"),
            "repetition_penalty": (self.repetition_penalty > 0, "above 0"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise ValueError(f"{name} must be {rule}, got {getattr(self, name)!r}.")


def reshapes(sampling: Sampling) -> bool:
    """Whether more than the temperature stands between the model's distribution and the sampled one."""
    return (sampling.top_p, sampling.top_k, sampling.min_p, sampling.repetition_penalty) != (1, 0, 0, 1)


def requested(prompts: Sequence[Sequence[int]], n: int, seed: int | None) -> tuple[list[list[int]], int]:
    """The prompt of each completion to draw, and the seed of the first. Completion ``i`` has ``seed + i``."""
    if not isinstance(n, int) or n < 1:
        raise ValueError(f"n is the number of completions for each prompt, at least 1; got {n!r}.")
    checked = []
    for index, prompt in enumerate(prompts):
        ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(ids, Sequence) or not ids or not all(isinstance(i, numbers.Integral) for i in ids):
            raise ValueError(f"prompt {index} must be a list of at least one token id, got {prompt!r:.80}.")
        checked.append([int(token) for token in ids])
    return [list(ids) for ids in checked for _ in range(n)], int(torch.randint(2**62, ())) if seed is None else seed
