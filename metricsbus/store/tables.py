"""Writes the sampled tables, and the rows of a checkpoint's open window, on a thread and within their disk budget."""

import json
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from metricsbus.common.entry import Entry
from metricsbus.store import lines
from metricsbus.store.attempt import Attempt
from metricsbus.store.backlog import Backlog
from metricsbus.store.budget import Budget, bytes_in_tables
from metricsbus.store.folder import FORMAT, SAMPLES, window_path
from metricsbus.store.journal import Event, Journal

#: Past this many tables that wait for the thread, new ones are counted as lost.
MAX_QUEUED = 128
#: The longest that a checkpoint, or the end of a call, waits for the disk.
WAIT_SECONDS = 60.0
#: Token views take about 20 times the room of their text, so they stop once this share of the budget is used.
TOKEN_VIEWS_SHARE = 0.5
_IDS = ("example_id", "prompt_id")


class TableWriter:
    """Call it from one thread. Its own thread lives only while there is work."""

    def __init__(self, attempt: Attempt, budget: Budget | None, journal: Journal) -> None:
        self._attempt, self._budget, self._journal = attempt, budget, journal
        self.backlog = Backlog(attempt.folder / SAMPLES, "sampled tables", journal)
        #: By topic. The caller gives them, since its warning filters may turn them into errors.
        self.warnings: dict[str, str] = {}
        self._bytes_used = bytes_in_tables(attempt.folder, attempt.manifest.ancestry)
        self._keeps_token_views = self._keeps_text = True
        self._lock = threading.Lock()
        #: The first job is the one that is running.
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._awaited: Future[Any] | None = None

    def add(self, entry: Entry, log: int) -> None:
        if not entry.samples:
            return
        if len(self._jobs) >= MAX_QUEUED:
            self.backlog.count_lost(log, "writing could not keep up with training")
        else:
            # A sink gets the same rows, and may change them.
            self._submit(partial(self._write, replace(entry, samples=list(map(dict, entry.samples))), log))

    def save_window(self, rows: Any, step: int) -> str | None:
        """The rows' name, or None if they were not written."""
        return self._wait_for(partial(self._write_window, rows, step))

    def flush(self) -> None:
        self._wait_for(self._flush)

    def finish(self) -> None:
        """Wait for the thread, and count what the disk still refuses as lost."""
        self._awaited = None
        self._wait_for(partial(self._flush, is_last=True))

    def _wait_for(self, job: Callable[[], Any]) -> Any:
        # A disk that has not got through the last wait's work is not waited for again.
        is_stuck = self._awaited is not None and not self._awaited.done()
        self._awaited = self._submit(job)
        try:
            return self._awaited.result(0 if is_stuck else WAIT_SECONDS)
        except TimeoutError:
            self.warnings["examples/stuck"] = (
                f"writing to {self._attempt.folder} is slow, and goes on in the background. "
                "If the process ends first, the latest tables and examples are lost."
            )
            return None

    def _submit(self, job: Callable[[], Any]) -> Future[Any]:
        done: Future[Any] = Future()
        with self._lock:
            if not self._jobs:
                # A daemon, unlike an executor's thread, so that a disk which hangs does not keep the process alive.
                threading.Thread(target=self._work, name="metricsbus-tables", daemon=True).start()
            self._jobs.append((job, done))
        return done

    def _work(self) -> None:
        while True:
            with self._lock:
                job, done = self._jobs[0]
            try:
                done.set_result(job())
            except Exception as error:
                self.warnings.setdefault("tables", f"a sampled table cannot be kept ({type(error).__name__}).")
                done.set_result(None)
            with self._lock:
                self._jobs.popleft()
                if not self._jobs:
                    return

    def _write(self, entry: Entry, log: int) -> None:
        data = self._encode(entry, log)
        if self._keeps_token_views and not self._fits(data, TOKEN_VIEWS_SHARE):
            self._keeps_token_views = False
            if any("tokens" in row for row in entry.samples):
                self._journal.add(Event(FORMAT, log, token_views_stopped=entry.step))
                data = self._encode(entry, log)
        if self._keeps_text and not self._fits(data):
            self._stop_text(entry.step, log)
            data = self._encode(entry, log)
        self._bytes_used += len(data)
        self.backlog.add(log, data)
        self._flush()

    def _encode(self, entry: Entry, log: int) -> bytes:
        kept = replace(entry, samples=list(map(self._kept_cells, entry.samples)))
        return lines.encode_samples(kept, lines.log_id(self._attempt.id, log))

    def _kept_cells(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self._keeps_text:
            return {name: cell for name, cell in row.items() if name in _IDS or isinstance(cell, int | float | None)}
        if not self._keeps_token_views and isinstance(row.get("tokens"), Mapping):
            return {name: cell for name, cell in row.items() if name != "tokens"}
        return row

    def _fits(self, data: bytes, share: float = 1.0) -> bool:
        return self._budget is None or self._bytes_used + len(data) <= self._budget.table_bytes * share

    def _stop_text(self, step: int, log: int) -> None:
        assert self._budget is not None
        self._keeps_text = False
        self._journal.add(Event(FORMAT, log, table_text_stopped=step))
        # The examples' writer has the same topic, so a run warns of its budget once.
        self.warnings["examples/budget"] = (
            f"the sampled tables in {self._attempt.folder} have used their share of the disk budget of "
            f"{self._budget.total_bytes / 1e9:.3g} GB. From step {step} on, only their numbers are kept. "
            "So it will be with the examples, once they have used the rest."
        )

    def _flush(self, is_last: bool = False) -> None:
        if (warning := self.backlog.flush()) is not None:
            self.warnings.setdefault("record", warning)
        if is_last:
            self.backlog.drop()
        self._journal.flush()

    def _write_window(self, rows: Any, step: int) -> str | None:
        path = window_path(self._attempt.folder, self._attempt.id)
        line = json.dumps({"format": FORMAT, "step": step, "rows": rows}).encode() + b"\n"
        if not (self._keeps_text and self._fits(line)):
            return None
        try:
            lines.append(path, line)
            self._bytes_used += len(line)
            return f"{self._attempt.id}-{path.stat().st_size - len(line)}"
        except OSError as error:
            self.warnings["window"] = f"cannot write to {path} ({error}); a resume's first table will lack rows."
            return None
