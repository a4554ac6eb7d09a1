"""A batch's prompts and completions as the dataset has them. They read better than decoded tokens."""

from collections.abc import Callable, Sequence
from typing import Any

from metricsbus.observations.batch import Batch
from metricsbus.recording.cells import Indices, dataset_column, map_distinct
from metricsbus.text.content import prompt_id

#: Gives the values of some examples, with None for those that have none.
Originals = Callable[[Indices], list[Any]]


def original(batch: Batch, *names: str) -> Originals:
    """The value in the first of these columns that has one."""
    is_one_per_row = isinstance(batch.rows, range) or batch.layout is None
    columns = [column for name in names if is_one_per_row and (column := dataset_column(batch, name)) is not None]

    def values(indices: Indices) -> list[Any]:
        found: list[Any] = [None] * len(indices)
        for column in reversed(columns):
            found = [old if new is None else new for old, new in zip(found, column.take(indices), strict=True)]
        return found

    return values


def prompt_ids(prompts: Sequence[Any], images: Sequence[Any]) -> list[str | None]:
    """None for a prompt that is None."""
    if set(map(type, images)) - {type(None)}:
        pairs = zip(prompts, images, strict=True)
        return [None if prompt is None else prompt_id(prompt, pictures) for prompt, pictures in pairs]
    return map_distinct(lambda prompt: None if prompt is None else prompt_id(prompt), prompts)
