"""Tells a live run from a dead one."""

import socket
import time
from pathlib import Path

import psutil

from metricsbus.store import lines
from metricsbus.store.facts import HEARTBEAT_TIMEOUT, Heartbeat, heartbeat_path


def is_alive(folder: Path, attempt: str) -> bool | None:
    """None if the attempt has no heartbeat."""
    path = heartbeat_path(folder, attempt)
    try:
        beat, modified = lines.parse(path.read_bytes(), Heartbeat), path.stat().st_mtime
    except OSError:
        return None
    if beat is not None and beat.host == socket.gethostname() and not _is_running(beat.pid):
        return False
    return time.time() - (modified if beat is None else beat.time) < HEARTBEAT_TIMEOUT


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)
