"""Appends logs to one file, and holds those that the disk refuses."""

from collections import deque
from pathlib import Path

from metricsbus.store import lines
from metricsbus.store.folder import FORMAT
from metricsbus.store.journal import Event, Journal

MAX_HELD_BYTES = 128 * 2**20


class Backlog:
    def __init__(self, path: Path, contents: str, journal: Journal) -> None:
        """``contents`` is what messages call the file's logs."""
        self._path, self.contents, self._journal = path, contents, journal
        #: The number and the lines of each log that is not in the file yet.
        self._held: deque[tuple[int, bytes]] = deque()
        self._held_bytes = 0
        self.lost = 0

    def add(self, log: int, data: bytes) -> None:
        self._held.append((log, data))
        self._held_bytes += len(data)

    def flush(self) -> str | None:
        """A warning, if the disk refuses."""
        try:
            while self._held:
                lines.append(self._path, self._held[0][1])
                self._held_bytes -= len(self._held.popleft()[1])
        except OSError as error:
            self.drop(MAX_HELD_BYTES)
            return f"cannot write to {self._path.parent} ({error}); holding its logs to try again."
        return None

    def drop(self, bytes_to_keep: int = 0) -> None:
        """Give up on the oldest logs."""
        while self._held_bytes > bytes_to_keep:
            log, data = self._held.popleft()
            self._held_bytes -= len(data)
            self.count_lost(log, "the disk refused them")

    def count_lost(self, log: int, why: str) -> None:
        self.lost += 1
        self._journal.add(Event(FORMAT, log, lost=1, what=self.contents, why=why))
