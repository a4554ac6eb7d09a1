"""Writes one attempt's facts, and its heartbeat. What the disk refuses never raises."""

import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import msgspec

from metricsbus.store import facts, lines
from metricsbus.store.attempt import Attempt
from metricsbus.store.folder import FORMAT, replacing


class FactsFile:
    def __init__(self, attempt: Attempt) -> None:
        self.path = facts.facts_path(attempt.folder, attempt.id)
        #: Lines that the disk has refused so far.
        self._unwritten = b""

    def add(self, **fields: Any) -> None:
        self._unwritten += lines.encode(msgspec.to_builtins(facts.Facts(FORMAT, **fields)))
        self.flush()

    def flush(self) -> None:
        if self._unwritten:
            with suppress(OSError):  # the record says so when its logs are refused
                lines.append(self.path, self._unwritten)
                self._unwritten = b""

    def has_ending(self) -> bool:
        with suppress(OSError):
            found = (lines.parse(line, facts.Facts) for line in self.path.read_bytes().splitlines())
            return any(line is not None and line.ending is not None for line in found)
        return False


class HeartbeatThread(threading.Thread):
    """A thread of its own, since one step or one evaluation may take longer than the timeout."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(name="metricsbus-heartbeat", daemon=True)
        self._attempt = attempt
        self._path = facts.heartbeat_path(attempt.folder, attempt.id)
        self._stopping = threading.Event()
        self._beat()

    def run(self) -> None:
        while not self._stopping.wait(facts.HEARTBEAT_SECONDS):
            self._beat()

    def stop(self) -> None:
        self._stopping.set()
        self.join(timeout=5)
        with suppress(OSError):
            self._path.unlink()

    def _beat(self) -> None:
        if not self._attempt.can_rename:  # each try would leave a file behind
            return
        beat = facts.Heartbeat(FORMAT, time.time(), socket.gethostname(), os.getpid())
        with suppress(OSError), replacing(self._attempt.folder, self._path) as path:
            path.write_bytes(msgspec.json.encode(beat))
