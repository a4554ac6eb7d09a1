"""Leads from a locked folder to the one in ``concurrent/`` where its run went on.

A lock on a network disk can outlive its node, and nothing tells such a lock from that of a live run. So a run that
meets one always writes elsewhere, and leaves a note that holds only while nothing is added to the locked folder.
"""

import time
from contextlib import suppress
from pathlib import Path

import msgspec

from metricsbus.store import folder as names
from metricsbus.store.facts import HEARTBEAT_TIMEOUT, Heartbeat, heartbeat_path
from metricsbus.store.lines import parse
from metricsbus.store.lock import lock


class _Forwarding(names.Versioned):
    #: The number of the folder in ``concurrent/``.
    to: int
    #: The locked folder's last attempt, and the size of its ``metrics.jsonl``, when the note was left.
    attempt: str
    metrics_bytes: int


def current_folder(root: Path) -> Path:
    """The folder that holds the run of ``root``: mostly ``root`` itself."""
    visited = [root]
    while (following := _forwarded(root, visited[-1])) is not None and following not in visited:
        visited.append(following)
    return visited[-1]


def forward(folder: Path, to: Path) -> None:
    with suppress(OSError), names.replacing(to, folder / names.FORWARDING) as path:
        path.write_bytes(msgspec.json.encode(_Forwarding(names.FORMAT, int(to.name), *_progress(folder))))


def is_abandoned(folder: Path) -> bool:
    """Whether it is still locked, though its run's heartbeat has stopped."""
    with suppress(OSError):
        heartbeat = parse(heartbeat_path(folder, _progress(folder)[0]).read_bytes(), Heartbeat)
        if heartbeat is not None and time.time() - heartbeat.time > HEARTBEAT_TIMEOUT:
            if (held := lock(folder)) is None:
                return True
            held.close()
    return False


def _forwarded(root: Path, folder: Path) -> Path | None:
    with suppress(OSError):
        note = parse((folder / names.FORWARDING).read_bytes(), _Forwarding)
        if note is not None and (note.attempt, note.metrics_bytes) == _progress(folder):
            target = root / names.CONCURRENT / str(note.to)
            return target if (target / names.MANIFEST).exists() else None
    return None


def _progress(folder: Path) -> tuple[str, int]:
    manifest, metrics = names.read_manifest(folder), folder / names.METRICS
    attempt = manifest.ancestry[-1].attempt if manifest and manifest.ancestry else names.FORMAT_1
    return attempt, metrics.stat().st_size if metrics.exists() else 0
