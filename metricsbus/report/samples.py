"""A run's sample tables, packed one by one so that the page unpacks only what is looked at."""

import base64
import gzip
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from metricsbus.sinks.record import SAMPLES, Line, read_lines

#: Characters of the page that all runs together may spend on rows, and on token views.
ROW_BUDGET = 20 * 2**20
TOKEN_BUDGET = 12 * 2**20

_NOT_CELLS = ("format", "step", "split", "time", "tokens")


def pack(value: Any) -> str:
    """Gzipped JSON in base64, in which no text of a user's can be read as markup."""
    text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=4, mtime=0)).decode()


@dataclass
class _Shelf:
    """Packed items of one split: every ``stride``-th, and the last."""

    stride: int = 1
    size: int = 0
    packed: dict[int, str] = field(default_factory=dict)

    def add(self, index: int, value: Any) -> None:
        self.packed[index] = pack(value)
        self.size += len(self.packed[index])

    def halve(self) -> None:
        self.stride *= 2
        self.packed = {index: text for index, text in self.packed.items() if index % self.stride == 0}
        self.size = sum(map(len, self.packed.values()))


def read_tables(folder: Path, share: float) -> tuple[list[dict[str, Any]], list[str]]:
    """The tables that fit ``share`` of the budgets, and a note of what was left out. The file is read once."""
    rows: dict[str, _Shelf] = defaultdict(_Shelf)
    views: dict[str, _Shelf] = defaultdict(_Shelf)
    logs: dict[str, list[tuple[int, bool]]] = defaultdict(list)
    latest: dict[str, list[Line]] = {}

    def shelve(split: str, last: bool = False) -> None:
        index, lines = len(logs[split]) - 1, latest[split]
        if last or index % rows[split].stride == 0:
            rows[split].add(index, [{k: v for k, v in line.items() if k not in _NOT_CELLS} for line in lines])
            if logs[split][-1][1] and (last or index % views[split].stride == 0):
                views[split].add(index, [line.get("tokens") for line in lines])

    for (split, step), group in itertools.groupby(read_lines(folder / SAMPLES), lambda x: (x["split"], x["step"])):
        if split in latest:
            shelve(split)
            _fit(rows.values(), ROW_BUDGET * share)
            _fit(views.values(), TOKEN_BUDGET * share)
        latest[split] = list(group)
        logs[split].append((step, any(line.get("tokens") for line in latest[split])))

    tables, notes = [], []
    for split, logged in logs.items():
        shelve(split, last=True)
        kept = [
            {"split": split, "step": logged[index][0], "rows": text, "tokens": views[split].packed.get(index)}
            for index, text in rows[split].packed.items()
        ]
        tables += kept
        with_views, had_views = sum(bool(table["tokens"]) for table in kept), sum(had for _, had in logged)
        for what, shown, total in (("samples", len(kept), len(logged)), ("token views", with_views, had_views)):
            if shown < total:
                notes.append(f"This file holds the {split} {what} of {shown:,} of {total:,} logs, evenly spaced.")
    return tables, notes


def _fit(shelves: Iterable[_Shelf], budget: float) -> None:
    while sum(shelf.size for shelf in shelves) > budget:
        largest = max((shelf for shelf in shelves if len(shelf.packed) > 1), key=lambda s: s.size, default=None)
        if largest is None:
            return
        largest.halve()
