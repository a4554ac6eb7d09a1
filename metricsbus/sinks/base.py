"""What a sink is."""

from typing import Protocol

from metricsbus.entry import Entry


class Sink(Protocol):
    """An output. Both methods run on the main process only, one call at a time, off the training thread."""

    def write(self, entry: Entry) -> None:
        """Take one log, after the Trainer's own reporters have had its scalars. Training does not wait for this."""

    def close(self) -> None:
        """Finish writing: ``train``, ``evaluate`` or ``predict`` is returning. A later call writes again."""


class BesideReporter:
    """Marks a sink that shares a writer or a run with one of the Trainer's reporters, so the two must take turns."""
