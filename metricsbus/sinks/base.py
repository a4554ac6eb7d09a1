"""What a sink is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from metricsbus.common.entry import Entry


class Sink(Protocol):
    """An output. Both methods run on the main process only, one call at a time, off the training thread."""

    def write(self, entry: Entry) -> None:
        """Take one log, after the Trainer's own reporters have had its scalars. Training does not wait for this."""

    def close(self) -> None:
        """Finish writing: ``train``, ``evaluate`` or ``predict`` is returning. A later call writes again."""


class BesideReporter:
    """Marks a sink that shares a writer or a run with one of the Trainer's reporters, so the two must take turns."""


class RunSink(BesideReporter, ABC):
    """Writes to a tracker's active run. By the time a queued log is written, another run may be active, or none."""

    @abstractmethod
    def bind(self, entry: Entry) -> Callable[[], None]:
        """The job that writes this log. Call it on the training thread, the only one that knows the run."""

    def write(self, entry: Entry) -> None:
        self.bind(entry)()

    def close(self) -> None:
        """Nothing is held back, and the run is not ours to finish."""
