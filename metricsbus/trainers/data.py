"""TRL's dataset formats, text and chat, as token ids."""

import json
from collections.abc import Mapping
from typing import Any

from datasets import Dataset, IterableDataset
from trl.data_utils import common_prefix_length, extract_prompt

from metricsbus.core.collators import PAIR_COLUMNS


def require_columns(dataset: Any, *names: str) -> Mapping[str, Any]:
    """The dataset's first row, once it is seen to be text with these columns."""
    row = next(iter(dataset), None)
    if not isinstance(row, Mapping):
        raise ValueError("the dataset is empty." if row is None else f"a dataset's rows are dicts, got {row!r:.80}.")
    if missing := [name for name in names if name not in row]:
        raise ValueError(f"the dataset has no {' or '.join(map(repr, missing))} column; it has {', '.join(row)}.")
    if "image" in row or "images" in row:
        raise ValueError("the dataset has images, and the bundled trainers implement text only.")
    return row


def encode(tokenizer: Any, content: Any, is_prompt: bool, template_options: Mapping[str, Any]) -> list[int]:
    if isinstance(content, str):
        return tokenizer(content)["input_ids"]
    if not isinstance(content, list) or not content:
        raise ValueError(f"expected text or a list of chat messages, got {content!r:.80}.")
    return tokenizer.apply_chat_template(
        content, add_generation_prompt=is_prompt, return_dict=False, **template_options
    )


def tokenized_pairs(dataset: Any, tokenizer: Any, args: Any) -> Any:
    """The dataset with ``prompt_ids``, ``chosen_ids`` and ``rejected_ids`` added, unless it has them."""
    if not isinstance(dataset, Dataset | IterableDataset):
        raise TypeError(f"expected a datasets.Dataset or IterableDataset, got {type(dataset).__name__}.")
    if all(name in require_columns(dataset) for name in PAIR_COLUMNS):
        return dataset
    workers = {"num_proc": args.dataset_num_proc} if isinstance(dataset, Dataset) else {}
    with args.main_process_first():
        if "prompt" not in require_columns(dataset, "chosen", "rejected"):
            dataset = dataset.map(extract_prompt, **workers)
        dataset = dataset.map(_pair_ids, fn_kwargs={"tokenizer": tokenizer}, **workers)
        if args.max_length is not None and args.truncation_mode == "keep_start":
            dataset = dataset.filter(_leaves_room, fn_kwargs={"max_length": args.max_length}, **workers)
    if next(iter(dataset), None) is None:
        raise ValueError(f"every prompt fills max_length={args.max_length}, which leaves no completion to train on.")
    return dataset


def _pair_ids(row: Mapping[str, Any], tokenizer: Any) -> dict[str, list[int]]:
    tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
    options = {"tools": tools or None, **(row.get("chat_template_kwargs") or {})}
    prompt, wholes = row["prompt"], []
    for completion in (row["chosen"], row["rejected"]):
        if type(completion) is not type(prompt):
            raise ValueError(
                f"a prompt and its completions are all text or all chats: {prompt!r:.80}, {completion!r:.80}."
            )
        if isinstance(completion, str):
            completion = completion.removesuffix(tokenizer.eos_token) + tokenizer.eos_token
        wholes.append(encode(tokenizer, prompt + completion, False, options))
    # Tokens can merge across the end of the prompt, so it ends where the three encodings part.
    alone = encode(tokenizer, prompt, True, options)
    shared = min(common_prefix_length(alone, whole) for whole in wholes)
    return {"prompt_ids": alone[:shared], "chosen_ids": wholes[0][shared:], "rejected_ids": wholes[1][shared:]}


def _leaves_room(row: Mapping[str, Any], max_length: int) -> bool:
    return len(row["prompt_ids"]) < max_length
