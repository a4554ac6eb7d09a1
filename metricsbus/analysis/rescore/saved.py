"""Keeps each call's results on disk until the new run is written, so that a rescoring that stops can go on."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from metricsbus.common.notices import Notices
from metricsbus.store import lines
from metricsbus.store.folder import FORMAT, Versioned

FOLDER = "unfinished-rescore"


class SavedCall(Versioned):
    """What one function made of some whole groups."""

    #: Of the function's code, and of the dataset that the user supplied.
    fingerprint: str | None
    example_ids: list[str]
    #: As text, since JSON has no NaN or inf.
    values: list[str]
    #: What it gave ``log_metric`` and ``log_extra``.
    metrics: list[tuple[str, str]] = msgspec.field(default_factory=list)
    extras: dict[str, list[Any]] = msgspec.field(default_factory=dict)


class SavedCalls:
    """One function's."""

    def __init__(self, output: Path, name: str) -> None:
        self.path = output / FOLDER / f"{quote(name, safe='', errors='backslashreplace')}.jsonl"

    def read(self) -> Iterator[SavedCall]:
        return (call for call, _ in lines.read_lines(self.path, SavedCall, Notices()))

    def add(self, **fields: Any) -> SavedCall:
        call = SavedCall(FORMAT, **fields)
        lines.append(self.path, lines.encode(msgspec.structs.asdict(call)))
        return call

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        with suppress(OSError):  # other functions' scores are left
            self.path.parent.rmdir()
