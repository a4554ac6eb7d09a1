"""Runs a sink on a thread of its own, so that one which raises or stalls cannot stop training."""

import queue
import threading
from collections.abc import Callable
from functools import partial

from metricsbus.entry import Entry
from metricsbus.notices import Notices
from metricsbus.sinks.base import Sink

#: Seconds that training waits for a sink. One that takes longer is not waited for again until it has caught up.
PATIENCE = 20.0
MAX_QUEUED = 1_000


class Guarded:
    def __init__(self, sink: Sink, notices: Notices) -> None:
        self._sink, self._notices = sink, notices
        self._name = type(sink).__name__
        self._jobs: queue.SimpleQueue[tuple[Callable[[], None], threading.Event]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._waiting = 0
        self._error: Exception | None = None

    def write(self, entry: Entry) -> None:
        if self._waiting >= MAX_QUEUED:
            self._warn("behind", f"is {MAX_QUEUED} logs behind, and misses the next ones")
        else:
            self._run(partial(self._sink.write, entry), wait=not self._waiting)

    def close(self) -> None:
        self._run(self._sink.close, wait=True)

    def _run(self, job: Callable[[], None], wait: bool) -> None:
        done = threading.Event()
        with self._lock:
            self._jobs.put((job, done))
            self._waiting += 1
            if self._waiting == 1:
                # A daemon, so that a sink which never returns does not keep the process alive.
                threading.Thread(target=self._work, name=f"metricsbus {self._name}", daemon=True).start()
        if wait and not done.wait(PATIENCE):
            self._warn("stalled", f"took more than {PATIENCE:g} seconds; training goes on without waiting for it")
        if self._error is not None:
            self._warn("failed", f"raised {self._error!r}")

    def _work(self) -> None:
        while True:
            job, done = self._jobs.get()
            try:
                job()
            except Exception as error:
                self._error = error
            with self._lock:
                self._waiting -= 1
                done.set()
                if not self._waiting:
                    return

    def _warn(self, topic: str, what: str) -> None:
        self._notices.warn(f"{topic}/{id(self)}", f"{self._name} {what}. The local record still has everything.")
