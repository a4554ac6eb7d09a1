"""Runs each sink on a thread of its own, so that one which is slow, raises or stalls costs training nothing."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from metricsbus.common.entry import Entry
from metricsbus.common.notices import Notices
from metricsbus.sinks.base import BesideReporter, Sink

#: Seconds that one call to a sink may take before the sink counts as stalled.
PATIENCE = 20.0
#: A sink that is further behind than either of these misses logs.
MAX_QUEUED = 1_000
MAX_QUEUED_BYTES = 256 * 2**20


class Dispatcher:
    """Call it from the training thread only. That is also where its warnings are given."""

    def __init__(self, sinks: Iterable[Sink], notices: Notices) -> None:
        self._workers = [_Worker(sink) for sink in sinks]
        self._notices = notices

    def send(self, entry: Entry) -> None:
        """Queue one log for every sink, without waiting."""
        size = _size(entry) if self._workers else 0
        for worker in self._workers:
            worker.write(entry, size)
        self._warn()

    def wait_for_shared_writers(self) -> None:
        """Call this before the Trainer's reporters write or finish: it lets the sinks beside them go first."""
        deadline = time.monotonic() + PATIENCE
        for worker in self._workers:
            if isinstance(worker.sink, BesideReporter):
                worker.wait_until(deadline)
        self._warn()

    def close(self) -> None:
        """Close each sink once it has written its queue, and wait for all that have not stalled."""
        for worker in self._workers:
            worker.close()
        for worker in self._workers:
            worker.drain()
        self._warn()

    def _warn(self) -> None:
        for worker in self._workers:
            for topic, what in worker.problems.copy().items():
                message = f"{type(worker.sink).__name__} {what}. The local record still has everything."
                self._notices.warn(f"sink/{topic}/{id(worker.sink)}", message)


class _Job(NamedTuple):
    run: Callable[[], None]
    size: int = 0


class _Worker:
    """One sink's queue. Its thread lives only while there is work, so an idle worker can be freed."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        #: What has gone wrong, by topic. It is text, since an exception would keep its frames alive.
        self.problems: dict[str, str] = {}
        self._changed = threading.Condition()
        #: The first job is the one that is running, since ``_started``.
        self._jobs: deque[_Job] = deque()
        self._started = 0.0
        self._bytes = 0
        #: Set when waiting for this sink has timed out, until it has caught up.
        self._late = False

    def write(self, entry: Entry, size: int) -> None:
        if len(self._jobs) >= MAX_QUEUED or self._bytes >= MAX_QUEUED_BYTES:
            self.problems.setdefault("behind", f"is {len(self._jobs):,} logs behind, and misses logs until it has room")
            return
        try:
            bind = getattr(self.sink, "bind", None)
            self._add(_Job(partial(self.sink.write, entry) if bind is None else bind(entry), size))
        except (Exception, SystemExit) as error:
            self._failed(error)

    def close(self) -> None:
        try:
            self._add(_Job(self.sink.close))
        except Exception as error:
            self._failed(error)

    def wait_until(self, deadline: float) -> None:
        with self._changed:
            if not self._late and not self._changed.wait_for(lambda: not self._jobs, deadline - time.monotonic()):
                self._stalled()

    def drain(self) -> None:
        with self._changed:
            while self._jobs and (left := self._started + PATIENCE - time.monotonic()) > 0:
                self._changed.wait(left)
            if self._jobs:
                self._stalled()

    def _add(self, job: _Job) -> None:
        with self._changed:
            if not self._jobs:
                # A daemon, so that a sink which never returns does not keep the process alive.
                threading.Thread(target=self._work, name=f"metricsbus {type(self.sink).__name__}", daemon=True).start()
                self._started = time.monotonic()
            self._jobs.append(job)
            self._bytes += job.size

    def _work(self) -> None:
        while True:
            with self._changed:
                job = self._jobs[0]
            try:
                job.run()
            except BaseException as error:  # sys.exit() would otherwise end this thread with its queue unread
                self._failed(error)
            with self._changed:
                self._bytes -= self._jobs.popleft().size
                self._started = time.monotonic()
                self._changed.notify_all()
                if not self._jobs:
                    self._late = False
                    return

    def _failed(self, error: BaseException) -> None:
        self.problems.setdefault("failed", f"raised {error!r}")

    def _stalled(self) -> None:
        self._late = True
        self.problems.setdefault("stalled", f"took more than {PATIENCE:g} seconds, so it is left to finish by itself")


def _size(entry: Entry) -> int:
    """Roughly the bytes that a log holds. A number or a token's text takes about 50 as a Python object."""
    numbers = 4 * len(entry.metrics) + sum(2 * len(histogram["counts"]) for histogram in entry.histograms.values())
    text = sum(len(jpeg) for thumbnails in entry.images for jpeg in thumbnails)
    for row in entry.samples:
        text += sum(map(len, [cell for cell in row.values() if type(cell) is str]))
        views = row.get("tokens")
        numbers += len(row) + sum(len(view) * len(view["text"]) for view in views.values()) if views else len(row)
    return text + 50 * numbers
