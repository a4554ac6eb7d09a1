"""Saves and restores the open training window, at whichever callback event a checkpoint is made."""

import copy
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from metricsbus.bus import checkpoint
from metricsbus.bus.alert_monitor import AlertMonitor
from metricsbus.bus.attempts import Attempts
from metricsbus.bus.checkpoint import Totals
from metricsbus.bus.examples import ExampleSender
from metricsbus.bus.phase import Phase
from metricsbus.bus.self_check import SelfCheck
from metricsbus.bus.settings import Settings
from metricsbus.bus.snapshot import Snapshot
from metricsbus.recording import samples
from metricsbus.recording.render import Renderer
from metricsbus.recording.rows import Finished
from metricsbus.recording.statistics import Table
from metricsbus.store.record import Resume


class Checkpointing:
    def __init__(
        self,
        settings: Settings,
        attempts: Attempts,
        examples: ExampleSender,
        check: SelfCheck,
        monitor: AlertMonitor,
        renderer: Renderer,
    ) -> None:
        self._settings, self._attempts, self._examples = settings, attempts, examples
        self._check, self._monitor, self._renderer = check, monitor, renderer
        #: The start of the running optimizer step. None between steps.
        self._step_start: Snapshot | None = None
        #: That step's finished rows. They are kept at its end, and so after any checkpoint within it.
        self._step_rows: list[Finished] = []
        #: The loader's position at the end of the last step. The Trainer fetches before a step begins.
        self._position = 0

    @property
    def is_mid_step(self) -> bool:
        return self._step_start is not None

    def begin_step(self, phase: Phase, totals: Totals) -> None:
        if self._step_start is None:
            self._step_start = Snapshot.of(phase, replace(totals, position=self._position))

    def add_rows(self, phase: Phase, finished: Sequence[Finished]) -> None:
        """Training's rows, for the store and the table."""
        if self._step_start is None:
            phase.collector.samples.add(self._examples.add(finished, "train", None))
        else:
            self._step_rows += finished

    def end_step(self, phase: Phase, totals: Totals) -> None:
        rows, self._step_rows, self._step_start, self._position = self._step_rows, [], None, totals.position
        self.add_rows(phase, rows)

    def before_training_log(self) -> None:
        """Training that stops in mid-step logs that step's first microbatches. A resume must drop that log."""
        if self._step_start is not None and self._step_start.before_log is None:
            self._step_start.before_log = self._ancestry(), copy.deepcopy(self._monitor.alerts)

    def save(self, folder: Path, step: int, phase: Phase, totals: Totals, nan_is_none: bool, is_writer: bool) -> None:
        """It involves no other rank. ``is_writer`` is the Trainer's ``should_save``."""
        setup, record = phase.collector.setup, self._attempts.record
        if self._step_start is None:
            self.add_rows(phase, phase.collector.rows.end_call(step, rollout_goes_on=True))
        snapshot = self._step_start or Snapshot.of(phase, replace(totals, position=self._position))
        self._examples.checkpoint(step, snapshot.unused)

        table, rank_files = snapshot.merged, None
        if setup.ranks.count == 1:
            table, _ = Table.merge_alike([snapshot.unmerged(nan_is_none, self._settings.audit), table])
        elif snapshot.merged_at < step:
            rank_files = checkpoint.RankFiles(snapshot.merged_at, setup.ranks.replicas)
            if setup.ranks.counts:
                unmerged = self._check.trusted(snapshot.unmerged(nan_is_none, self._settings.audit))
                checkpoint.save_rank(unmerged, rank_files, setup.ranks.replica, folder, setup.notices)
        if not is_writer:
            return

        rows = []
        if self._attempts.current is not None:  # with save_on_each_node, processes that have no record save too
            phase.collect_rows(self._renderer)
            rows = samples.final([*snapshot.phase.rows, *snapshot.phase.unsent_rows], setup.max_samples, spare=True)
            rows = self._examples.with_ids(rows, self._attempts.current)
        ancestry, alerts = snapshot.before_log or (self._ancestry(), self._monitor.alerts)
        saved = checkpoint.Saved(
            time=time.time(),
            totals=snapshot.totals,
            table=self._check.trusted(table),
            rows=self._renderer.finished(rows),
            alerts=alerts,
            distrusted=self._check.distrusted,
            ancestry=ancestry,
            rank_files=rank_files,
            salt=setup.label.salt,
        )
        checkpoint.save(saved, folder, partial(record.save_window, step=step), setup.notices)

    def restore(self, folder: Path, state: Any, phase: Phase) -> tuple[Totals, Resume]:
        """Fills ``phase``. ``state`` is the Trainer's, as it has loaded it from ``folder``."""
        settings, setup, step = self._settings, phase.collector.setup, state.global_step
        find_rows = partial(self._attempts.record.load_window, checkpoint=folder)
        saved = checkpoint.load(folder, find_rows, settings.thresholds, setup.notices)
        if saved is None:
            logged = [log["num_tokens"] for log in state.log_history if "num_tokens" in log]
            return Totals(logged[-1] if logged and settings.resume else 0.0), Resume(step)
        resume = Resume(step, saved.ancestry, saved.time)
        if saved.salt:
            setup.label.set_salt(saved.salt)
        if not settings.resume:
            return Totals(), resume
        phase.table, phase.rows = saved.table, list(saved.rows) if settings.max_samples else []
        self._monitor.alerts = saved.alerts
        self._check.distrusted |= saved.distrusted
        if (files := saved.rank_files) is not None:
            # Each file is read by one rank, which brings it to the next exchange.
            share = range(setup.ranks.replica, files.ranks, setup.ranks.replicas) if setup.ranks.counts else ()
            phase.restored, phase.merged_at = checkpoint.load_ranks(folder, files, share, setup.notices), files.since
        return saved.totals, resume

    def _ancestry(self) -> Any:
        return None if self._attempts.current is None else self._attempts.record.ancestry()
