"""Writes a whole run at once, as an import or a rescoring does."""

import os
import secrets
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from metricsbus.common.entry import Entry, Example
from metricsbus.store import folder as names
from metricsbus.store import lines
from metricsbus.store.facts import Facts, facts_path

_ROWS_PER_BATCH = 1000


def write_run(
    path: str | os.PathLike[str],
    config: Mapping[str, Any],
    entries: Iterable[Entry | tuple[Entry, str | None]],
    examples: Iterable[Example],
    facts: Facts | None = None,
) -> Path:
    """Write ``<path>/metricsbus``, all or nothing, and return it. Raises FileExistsError if it is there already.

    An entry may come paired with the label that its examples have in ``evaluation``. ``examples`` is read to its end,
    then ``entries``, then ``config`` and ``facts``. The first two may be generators of any length.
    """
    target = Path(path).expanduser() / names.FOLDER
    if target.exists():
        raise FileExistsError(f"{target} exists already; choose another folder.")
    created = [folder for folder in target.parents if not folder.exists()]
    draft, attempt = target.with_name(f".{names.FOLDER}-{secrets.token_hex(4)}"), names.new_attempt_id()
    try:
        draft.mkdir(parents=True)
        _write_examples(draft, attempt, examples)
        _write_entries(draft, attempt, entries)
        if facts is not None:
            lines.append(facts_path(draft, attempt), lines.encode(msgspec.to_builtins(facts)))
        lines.write_manifest(draft, names.Manifest((names.Link(attempt),), dict(config)))
        draft.rename(target)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            for folder in created:
                folder.rmdir()
        raise
    return target


def _write_examples(folder: Path, attempt: str, examples: Iterable[Example]) -> None:
    from metricsbus.store.shard import Shard

    shard, remaining = Shard(folder, attempt, 0, {attempt}), iter(examples)
    for number, batch in enumerate(iter(lambda: list(islice(remaining, _ROWS_PER_BATCH)), [])):
        shard.add({number: batch})
        if shard.is_full:
            shard.flush()
    shard.flush()


def _write_entries(folder: Path, attempt: str, entries: Iterable[Entry | tuple[Entry, str | None]]) -> None:
    with (folder / names.METRICS).open("wb") as metrics, (folder / names.SAMPLES).open("wb") as samples:
        for number, item in enumerate(entries):
            entry, evaluation = item if isinstance(item, tuple) else (item, None)
            metrics.write(lines.encode_metrics(entry, lines.log_id(attempt, number), evaluation))
            samples.write(lines.encode_samples(entry, lines.log_id(attempt, number)))
