"""Lists of prompts, and the datasets that they filter."""

import json
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from metricsbus.analysis.text import excerpt
from metricsbus.text.content import is_chat, prompt_id, task_id

FORMAT = 1
_ID = re.compile("[0-9a-f]{16}")
_TEXT_COLUMNS = {"prompt", "chosen", "messages", "conversations", "text"}


def write_list(path: Path, prompt_ids: Iterable[str]) -> int:
    """Returns the number of prompts written."""
    ids = sorted(set(prompt_ids))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"format": FORMAT, "prompt_ids": ids}, indent=1) + "\n")
    return len(ids)


def drop_prompts(dataset: Any, prompts: str | os.PathLike[str] | Iterable[str], *, invert: bool = False) -> Any:
    """A ``datasets`` dataset without the rows that have one of these prompts; with ``invert``, with only those rows.

    ``prompts`` is the file that ``metricsbus prompts --output`` wrote, or some values of ``prompt_id``.
    """
    listed = _read_list(Path(prompts)) if isinstance(prompts, str | os.PathLike) else _checked(prompts, "prompts")
    # A set's order differs between processes, and would change the fingerprint that `datasets` caches by.
    lookup = dict.fromkeys(sorted(listed))

    def filtered(one: Any) -> Any:
        if hasattr(one, "filter"):
            return one.filter(lambda row: any(known in lookup for known in _ids_of(row)) == invert)
        if isinstance(one, Mapping):
            return {name: filtered(part) for name, part in one.items()}
        raise TypeError(f"drop_prompts takes a `datasets` dataset, or a dict of them; got {type(one).__name__}.")

    kept = filtered(dataset)
    before, after = _size(dataset), _size(kept)
    if before is None:
        _check_columns(dataset)
    elif listed and before and after == (0 if invert else before):
        _check_columns(dataset)
        warnings.warn(
            f"metricsbus: none of the {len(listed):,} listed prompts is in this dataset. Filter the dataset as the "
            "trainer gets it, after any map that changes its prompts.",
            stacklevel=2,
        )
    return kept


def _read_list(path: Path) -> set[str]:
    not_ours = f"{path} is not a list that `metricsbus prompts --output` wrote"
    try:
        stored = json.loads(path.expanduser().read_bytes())
    except ValueError as error:
        raise ValueError(f"{not_ours}, since it is not JSON: {error}.") from None
    if not (isinstance(stored, dict) and type(stored.get("format")) is int):
        raise ValueError(f"{not_ours}: it has no whole number called 'format'.")
    if stored["format"] != FORMAT:
        raise ValueError(f"{path} has format {stored['format']}; upgrade metricsbus to read it.")
    if not isinstance(stored.get("prompt_ids"), list):
        raise ValueError(f"{not_ours}: it has no list called 'prompt_ids'.")
    return _checked(stored["prompt_ids"], str(path))


def _checked(values: Iterable[Any], source: str) -> set[str]:
    """A misspelled id would match no row, and so leave its prompt in the dataset unnoticed."""
    ids = list(values)
    for one in ids:
        if not (isinstance(one, str) and _ID.fullmatch(one)):
            raise ValueError(f"{source} holds {excerpt(repr(one), 40)}, but a prompt_id is 16 digits from 0-9 and a-f.")
    return set(ids)


def _ids_of(row: Mapping[str, Any]) -> list[str]:
    """The ids that a trainer may have given this row. They must agree with those of ``measures/``."""
    # An environment that reads more than the prompt makes the whole row the task. Such a row may have no prompt.
    return [task_id(row), *_prompt_ids_of(row)]


def _prompt_ids_of(row: Mapping[str, Any]) -> list[str]:
    images = row["images"] if row.get("images") is not None else row.get("image")
    if row.get("prompt") is not None:
        return [prompt_id(row["prompt"], images)]
    from trl.data_utils import extract_prompt, maybe_convert_to_chatml

    ids = []
    if None not in (sides := [row.get("chosen"), row.get("rejected")]):
        # A reward model has no prompt, so the pair stands for it. DPO takes what the two sides start with.
        ids.append(prompt_id(sides))
        if all(sides):
            ids.append(prompt_id(extract_prompt(row)["prompt"], images))
    turns = {name: deepcopy(row[name]) for name in ("messages", "conversations") if row.get(name)}
    if is_chat(chat := maybe_convert_to_chatml(turns).get("messages")) and len(chat) > 1:
        ids.append(prompt_id(chat[:-1], images))
    elif row.get("text"):
        ids.append(prompt_id(row["text"]))
    return ids


def _size(dataset: Any) -> int | None:
    """The rows of a dataset or of a dict of them; None for a stream."""
    if isinstance(dataset, Mapping):
        sizes = list(map(_size, dataset.values()))
        return None if None in sizes else sum(filter(None, sizes))
    return getattr(dataset, "num_rows", None)


def _check_columns(dataset: Any) -> None:
    """For a stream, or a dataset in which nothing was found."""
    if isinstance(dataset, Mapping):
        for part in dataset.values():
            _check_columns(part)
    elif dataset.column_names and _TEXT_COLUMNS.isdisjoint(dataset.column_names):
        raise ValueError(
            "the dataset needs a 'prompt' column, 'chosen' and 'rejected', 'messages' or 'text'. "
            f"It has: {', '.join(dataset.column_names)}."
        )
