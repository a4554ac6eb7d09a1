"""Which attempt of which record the running call belongs to. The main process decides, and the other ranks learn it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from metricsbus.bus.config import config_of
from metricsbus.bus.examples import ExampleSender
from metricsbus.bus.rendezvous import Rendezvous
from metricsbus.bus.settings import Settings
from metricsbus.collecting.collector import Setup
from metricsbus.store.attempt import Attempt, root_of
from metricsbus.store.budget import Budget
from metricsbus.store.record import Record, Resume


class Attempts:
    def __init__(self, trainer: Callable[[], Any], settings: Settings, setup: Setup, examples: ExampleSender) -> None:
        self._trainer, self._settings, self._setup, self._examples = trainer, settings, setup, examples
        self.is_main: bool = trainer().is_world_process_zero()
        #: The method that the run's config names.
        self.method: str | None = None
        #: Only the main process has it, and only during a call.
        self.current: Attempt | None = None
        self._record: tuple[Path, Record] | None = None
        #: The main process's attempt, once this rank knows it.
        self.shared: Attempt | None = None
        self._rendezvous: Rendezvous | None = None
        #: How far this call has got: it has an attempt; all ranks have a bus; an exchange has confirmed the attempt.
        self._has_begun = self._has_all_ranks = self._is_confirmed = False

    def output_dir(self) -> str:
        """Where checkpoints go: the ``output_dir``, or in a hyperparameter search the trial's folder in it."""
        trainer = self._trainer()
        return trainer._get_output_dir(trial=getattr(trainer, "_trial", None))  # noqa: SLF001

    def folder(self) -> str:
        """Where the record goes: the same, unless the user gave a ``directory``."""
        if (directory := self._settings.directory) is None:
            return self.output_dir()
        return os.path.normpath(Path(directory, os.path.relpath(self.output_dir(), self._trainer().args.output_dir)))

    @property
    def record(self) -> Record:
        """It follows the trainer's folder from one call to the next."""
        if self._record is None or (self.current is None and self._record[0] != root_of(self.folder())):
            settings = self._settings
            budget = Budget.of(
                settings.disk_budget_gb, has_tables=settings.max_samples > 0, has_examples=settings.keep is not None
            )
            self._record = root_of(self.folder()), Record(self.folder(), self._setup.notices, budget)
        return self._record[1]

    def open(self) -> None:
        """At the start of a call, before anything that may be slow."""
        self._rendezvous, self.shared = Rendezvous(self._setup.ranks), None
        self._has_begun = self._has_all_ranks = self._is_confirmed = False

    def begin_training(self, resume: Resume | None) -> None:
        self._examples.close()
        if self._has_begun:
            self.open()
        if self.is_main:
            self.current = self.record.begin_training(self._config(), resume)
        self._announce()

    def begin_evaluation(self) -> None:
        """Within training, or after another evaluation of the same call, it goes on with that attempt."""
        if not self._has_begun:
            self.for_a_log()
            self._announce()

    def for_a_log(self) -> Attempt | None:
        """One rank may log alone, so this involves no other."""
        if self.is_main and self.current is None:
            self.current = self.record.begin_evaluation(self._config())
        return self.current

    def check_ranks(self) -> None:
        """Call this where all ranks have just been in a collective. It raises if one of them has no bus."""
        if self._rendezvous is not None and self._has_begun and not self._has_all_ranks:
            self._has_all_ranks = True
            self._rendezvous.require_every_rank()
            self._announce()
        self.poll()

    def poll(self) -> None:
        """Open this rank's store if the attempt is known by now. It waits for no other rank."""
        if self.shared is None and self._rendezvous is not None and self._has_begun:
            self._join(self.current or self._rendezvous.announced())

    def unconfirmed(self) -> Attempt | None:
        """What the main process brings to an exchange, for the ranks that its announcement has not reached."""
        return None if self._is_confirmed else self.current

    def confirm(self, attempt: Attempt | None) -> None:
        self._is_confirmed = True
        self._join(attempt)

    def close(self) -> None:
        self.current = self.shared = self._rendezvous = None
        try:
            self._examples.close()
        finally:
            if self._record is not None:
                self._record[1].close()

    def _announce(self) -> None:
        self._has_begun = True
        if self._rendezvous is not None and self.current is not None:
            self._rendezvous.announce(self.current)

    def _join(self, attempt: Attempt | None) -> None:
        if attempt is None or (self.shared is not None and self.shared.id == attempt.id):
            return
        if self.shared is not None:
            self._examples.close()
        self.shared = attempt.at(self.folder())
        self._examples.open(self.shared)

    def _config(self) -> dict[str, Any]:
        return config_of(self._trainer(), self._settings, self.method)
