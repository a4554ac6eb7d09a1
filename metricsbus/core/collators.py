"""Token lists to padded or packed batches. All of it can be pickled for a loader's workers."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from metricsbus.core.losses import one_of
from metricsbus.core.rollouts import Rollout

PAIR_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")


@dataclass(frozen=True)
class PreferenceCollator:
    """Rows of ``prompt_ids``, ``chosen_ids`` and ``rejected_ids`` as a batch: all the chosen, then all the rejected."""

    pad_token_id: int
    _: KW_ONLY
    padding_free: bool = False
    max_length: int | None = None
    truncation_mode: str = "keep_start"
    pad_to_multiple_of: int | None = None

    def __post_init__(self) -> None:
        one_of("truncation_mode", self.truncation_mode, ("keep_start", "keep_end"))
        if self.max_length is not None and self.max_length < 2:
            raise ValueError(f"max_length must leave room for a prompt and a completion, got {self.max_length}.")

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        if missing := [name for name in PAIR_COLUMNS if any(name not in row for row in rows)]:
            raise ValueError(f"a preference row needs {', '.join(missing)}; the first one has {list(rows[0])}.")
        kept = slice(self.max_length)
        if self.max_length and self.truncation_mode == "keep_end":
            kept = slice(-self.max_length, None)
        parts = [(row["prompt_ids"], row[side]) for side in PAIR_COLUMNS[1:] for row in rows]
        fields = {name: [values[kept] for values in lists] for name, lists in _joined(parts).items()}
        return _batched(fields, self.pad_token_id, self.padding_free, self.pad_to_multiple_of)


def collate_rollouts(
    rollouts: Sequence[Rollout],
    pad_token_id: int,
    *,
    padding_free: bool = False,
    mask_truncated: bool = False,
    pad_to_multiple_of: int | None = None,
) -> dict[str, Tensor]:
    """Rollouts as a batch, with ``sampler_logprobs`` if all have them. ``mask_truncated`` leaves those uncounted."""
    fields = _joined([(rollout.prompt_ids, rollout.completion_ids) for rollout in rollouts])
    for index, rollout in enumerate(rollouts):
        if mask_truncated and rollout.finish_reason == "length":
            fields["completion_mask"][index] = [0] * len(fields["input_ids"][index])
        if rollout.logprobs is not None and len(rollout.logprobs) != len(rollout.completion_ids):
            raise ValueError(
                f"rollout {index} has {len(rollout.logprobs)} log-probs for {len(rollout.completion_ids)} tokens."
            )
    if all(rollout.logprobs is not None for rollout in rollouts):
        fields["sampler_logprobs"] = [[0.0] * len(r.prompt_ids) + list(r.logprobs or ()) for r in rollouts]
    return _batched(fields, pad_token_id, padding_free, pad_to_multiple_of)


def _joined(parts: Sequence[tuple[Sequence[int], Sequence[int]]]) -> dict[str, list[list[Any]]]:
    return {
        "input_ids": [[*prompt, *completion] for prompt, completion in parts],
        "completion_mask": [[0] * len(prompt) + [1] * len(completion) for prompt, completion in parts],
    }


def _batched(fields: dict[str, list[list[Any]]], pad: int, packed: bool, multiple: int | None) -> dict[str, Tensor]:
    lengths = [len(ids) for ids in fields["input_ids"]]
    if not lengths or 0 in lengths:
        raise ValueError(f"a batch needs sequences, each with at least one token; their lengths are {lengths}.")
    if packed and multiple:
        raise ValueError("pad_to_multiple_of does not go with padding_free=True, which has no padding.")
    if packed:
        fields = fields | {"position_ids": [list(range(length)) for length in lengths]}
        return {name: torch.tensor([[x for values in lists for x in values]]) for name, lists in fields.items()}
    width = max(lengths) + -max(lengths) % (multiple or 1)
    fields = fields | {"attention_mask": [[1] * length for length in lengths]}
    return {
        name: torch.tensor([values + [pad if name == "input_ids" else 0] * (width - len(values)) for values in lists])
        for name, lists in fields.items()
    }
