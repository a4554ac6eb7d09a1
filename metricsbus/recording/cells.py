"""Sample columns, from the form they are recorded in to plain data that can travel between ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from metricsbus.layout import SequenceLayout

#: No text travels with more characters than this; it is cut much shorter for show, after redaction.
MAX_TRAVELLING_CHARS = 1_000_000


class Tokens(NamedTuple):
    """A cell that is still to be decoded."""

    ids: np.ndarray
    #: Per-token ``logprob``, ``entropy`` and ``logratio``, where known.
    scores: dict[str, np.ndarray]
    #: The same content as the dataset or the trainer has it, if it does; that is shown instead of the decoded ids.
    original: Any = None


class Column:
    """A column that does work to give its items, and so gives only those asked for."""

    def read(self, places: Sequence[int]) -> list[Any]:
        raise NotImplementedError


@dataclass
class TokenColumn(Column):
    """Per-token tensors of one batch; the sequence of row ``i`` is number ``first + i``."""

    ids: Tensor
    mask: Tensor | None = None
    layout: SequenceLayout | None = None
    scores: Mapping[str, Tensor] = field(default_factory=dict)
    first: int = 0
    original: Any = None

    def read(self, places: Sequence[int]) -> list[Any]:
        ids = self.ids.cpu().numpy()
        keep = ids >= 0 if self.mask is None else self.mask.cpu().numpy() != 0
        scores = {name: values.float().cpu().numpy() for name, values in self.scores.items()}
        if "reference" in scores:
            scores["logratio"] = scores["logprob"] - scores.pop("reference")
        wheres: list[Any] = [(self.first + place, keep[self.first + place]) for place in places if self.layout is None]
        if self.layout is not None:
            owner = self.layout.spread(torch.arange(len(self.layout)), -1).numpy()[:, -ids.shape[1] :]
            wheres = [keep & (owner == self.first + place) for place in places]
        originals = [None] * len(places) if self.original is None else read(self.original, places)
        return [
            Tokens(ids[where].astype(np.int32), {name: values[where] for name, values in scores.items()}, original)
            for where, original in zip(wheres, originals, strict=True)
        ]


@dataclass
class DatasetColumn(Column):
    """A column of a ``datasets`` table, read only for the rows that are kept."""

    columns: Any
    name: str
    rows: Sequence[int]
    #: Which of a chat's messages to show.
    part: slice | None = None

    def read(self, places: Sequence[int]) -> list[Any]:
        values = self.columns.values(self.name, [self.rows[place] for place in places])
        return [plain(value if self.part is None else value[self.part]) for value in values]


def read(column: Any, places: Sequence[int]) -> list[Any]:
    if isinstance(column, Column):
        return column.read(places)
    if isinstance(column, Tensor):
        values = column.tolist()
        return [values[place] for place in places]
    return [plain(column[place]) for place in places]


def plain(value: Any, depth: int = 0) -> Any:
    """Any value as text, numbers, lists and dicts. An image becomes a placeholder."""
    if value is None or type(value) in (bool, int, float) or isinstance(value, Tokens):
        return value
    if isinstance(value, str):
        return cut(str.__str__(value), MAX_TRAVELLING_CHARS)
    if depth > 16:
        return "..."
    if isinstance(value, Mapping):
        if value.get("type") in ("image", "image_url", "video", "audio") or set(value) == {"bytes", "path"}:
            return f"[{str(value.get('type', 'image')).removesuffix('_url')}]"
        return {str(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if hasattr(value, "getpixel"):
        return f"[image {value.width}x{value.height}]"
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return plain(value.tolist(), depth + 1) if value.ndim < 2 else f"[array {'x'.join(map(str, value.shape))}]"
    return f"[{len(value)} bytes]" if isinstance(value, bytes) else plain(str(value))


def cut(text: str, limit: int) -> str:
    """Keep both ends: a prompt's question and a completion's answer come last."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[: limit - half]} [... {len(text) - limit:,} characters cut ...] {text[len(text) - half :]}"
