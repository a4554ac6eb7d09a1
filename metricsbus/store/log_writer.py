"""Writes one attempt's logs: the numbers at once, and the sampled tables on a thread."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from metricsbus.common.entry import Entry
from metricsbus.common.notices import Notices
from metricsbus.store import lines
from metricsbus.store.attempt import Attempt
from metricsbus.store.backlog import Backlog
from metricsbus.store.budget import Budget
from metricsbus.store.folder import METRICS, read_manifest
from metricsbus.store.journal import Journal
from metricsbus.store.tables import TableWriter


class LogWriter:
    def __init__(self, attempt: Attempt, budget: Budget | None, notices: Notices) -> None:
        self.attempt, self._notices = attempt, notices
        #: The number of logs so far.
        self.logs = 0
        found = read_manifest(attempt.folder)
        self.has_manifest = found is not None and found.ancestry == attempt.manifest.ancestry
        self._journal = Journal(attempt.folder, attempt.id, None)
        self._metrics = Backlog(attempt.folder / METRICS, "logs", self._journal)
        self._tables = TableWriter(attempt, budget, self._journal)

    def write(self, entry: Entry, evaluation: str | None) -> None:
        log, self.logs = self.logs, self.logs + 1
        self._metrics.add(log, lines.encode_metrics(entry, lines.log_id(self.attempt.id, log), evaluation))
        try:
            self._flush_metrics()
        finally:  # after its log, which a reader then always finds
            self._tables.add(entry, log)

    def save_window(self, rows: Any, step: int) -> str | None:
        name = self._tables.save_window(rows, step)
        self._warn_of_tables()
        return name

    def note_config(self, fields: dict[str, Any]) -> None:
        # A later evaluation leaves alone the config of the run that it adds to.
        manifest = self.attempt.manifest
        is_later = len(manifest.ancestry) > 1 and not manifest.ancestry[-1].trained
        if is_later or manifest.config | fields == manifest.config:
            return
        if self.has_manifest and read_manifest(self.attempt.folder) != manifest:
            return
        self.attempt = replace(self.attempt, manifest=replace(manifest, config=manifest.config | fields))
        self.has_manifest = False
        self._flush_metrics()

    def flush(self) -> None:
        """Wait until all logs so far are on disk, with their tables."""
        self._tables.flush()
        self._flush_metrics()

    def finish(self) -> None:
        """Try what is held once more, and say what was lost. More logs may be written afterwards."""
        self._tables.finish()
        self._flush_metrics()
        self._metrics.drop()
        self._journal.flush()
        backlogs = (self._metrics, self._tables.backlog)
        lost = " and ".join(f"{backlog.lost:,} {backlog.contents}" for backlog in backlogs if backlog.lost)
        for backlog in backlogs:
            backlog.lost = 0
        if lost:
            topic = f"lost/{self.attempt.id}/{self.logs}"
            self._notices.warn(topic, f"{lost} could not be written to {self.attempt.folder}, and are lost.")

    def _flush_metrics(self) -> None:
        warning = self._metrics.flush()
        if not self.has_manifest and self.attempt.can_rename:
            with suppress(OSError):
                lines.write_manifest(self.attempt.folder, self.attempt.manifest)
                self.has_manifest = True
        self._journal.flush()
        if warning is not None:
            self._notices.warn("record", warning)
        self._warn_of_tables()

    def _warn_of_tables(self) -> None:
        for topic, message in self._tables.warnings.copy().items():
            self._notices.warn(topic, message)
