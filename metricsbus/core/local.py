"""Rollouts from the model itself, through transformers' ``generate``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from metricsbus.core import models, parts, sharding
from metricsbus.core.reporting import timed
from metricsbus.core.rollouts import Rollout, Sampling, requested
from metricsbus.tensors.devices import wide


class LocalSampler:
    """Samples from ``model`` as it is at the time, with dropout off. All ranks must call it on a sharded model."""

    def __init__(self, model: Any, sampling: Sampling) -> None:
        self._model, self._sampling = model, sampling

    @timed("generate")
    def generate(self, prompts: Sequence[Sequence[int]], *, n: int = 1, seed: int | None = None) -> list[Rollout]:
        """``n`` completions of each prompt in turn. Completion ``i`` depends on ``seed + i``, and not on the others."""
        rows, seed = requested(prompts, n, seed)
        if rows:
            rollouts = self._sample(rows, n, seed)
            parts.offer_completions(rollouts, n)
            return rollouts
        if sharding.is_sharded(self._model):
            self._sample([[0]], 1, seed)  # the other ranks need this one's shards
        return []

    def _sample(self, rows: list[list[int]], n: int, seed: int) -> list[Rollout]:
        model, sampling = getattr(self._model, "module", self._model), self._sampling
        device, models_ends = sharding.compute_device(model), model.generation_config.eos_token_id
        ends = sorted(
            {*sampling.end_token_ids, *([models_ends] if isinstance(models_ends, int) else models_ends or ())}
        )
        if (
            sharding.is_fsdp_module(model)
            and model is not models.language_model(model)
            and "generate" not in vars(model)
        ):
            from torch.distributed.fsdp import register_fsdp_forward_method

            # PEFT's generate calls the model inside it, and so would skip the hooks of the FSDP root.
            register_fsdp_forward_method(model, "generate")
        ids = pad_sequence([torch.tensor(row) for row in rows], True, -1, "left").to(device)
        # A prompt's own first token pads it, so that the repetition penalty sees nothing new.
        padded = torch.where(ids < 0, ids.new_tensor([row[:1] for row in rows]), ids)
        draw = _Draw(sampling, range(seed, seed + len(rows)), device)
        with models.evaluating(model):
            output = model.generate(
                input_ids=padded,
                attention_mask=(ids >= 0).long(),
                logits_processor=[draw],
                max_new_tokens=sampling.max_new_tokens,
                repetition_penalty=float(sampling.repetition_penalty),
                eos_token_id=ends or None,
                pad_token_id=ends[0] if ends else 0,
                do_sample=False,
                num_beams=1,
                num_return_sequences=1,
                use_cache=True,
                return_dict_in_generate=False,
                synced_gpus=sharding.is_sharded(model),  # a rank that has finished runs on until all have
            )
        drawn, logprobs = output[:, ids.shape[1] :].tolist(), torch.cat(draw.logprobs, 1).tolist()
        rollouts = []
        for index, tokens in enumerate(drawn):
            size = next((column + 1 for column, token in enumerate(tokens) if token in ends), len(tokens))
            if not np.isfinite(logprobs[index][:size]).all():
                raise FloatingPointError(f"the model's logits are not finite for prompt {index // n}.")
            reason: Any = "stop" if tokens[size - 1] in ends else "length"
            rollouts.append(Rollout(rows[index], tokens[:size], logprobs[index][:size], reason, index // n))
        return rollouts


class _Draw:
    """A logits processor that does the sampling, from a random stream for each row, and leaves one token open.

    ``generate``'s own sampling uses the global stream, so its draws change with the batch size and the ranks.
    """

    def __init__(self, sampling: Sampling, seeds: range, device: torch.device) -> None:
        from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

        self.logprobs: list[Tensor] = []
        self._temperature = sampling.temperature
        self._filters = [TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []
        self._filters += [TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []
        self._filters += [MinPLogitsWarper(sampling.min_p)] if sampling.min_p else []
        streams = (np.random.default_rng(seed % 2**64) for seed in seeds)
        levels = np.stack([1 - stream.random(sampling.max_new_tokens, dtype=np.float32) for stream in streams])
        self._levels = torch.from_numpy(levels).to(device)  # in (0, 1], so a token of probability 0 is never reached

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores = scores.float() / self._temperature
        for keep_some in self._filters:
            scores = keep_some(input_ids, scores)
        every = scores.log_softmax(-1)
        cumulative = wide(every).exp().cumsum(-1)
        level = self._levels[:, len(self.logprobs), None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, level).clamp(max=scores.shape[-1] - 1)
        self.logprobs.append(every.gather(1, tokens))
        return torch.full_like(scores, -torch.inf).scatter(1, tokens, 0.0)
