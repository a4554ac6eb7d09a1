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
        #: The meeting that is still to be held, whether this call has had one, and whether any has been held.
        self._meeting: Rendezvous | None = None
        self._is_shared = self._have_met = False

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
            self._record = root_of(self.folder()), Record(self.folder(), self._setup.notices)
        return self._record[1]

    def begin_training(self, resume: Resume | None) -> None:
        self._examples.close()
        if self.is_main:
            self.current = self.record.begin_training(self._config(), resume)
        self._share()

    def begin_evaluation(self) -> None:
        """Within training, or after another evaluation of the same call, it goes on with that attempt."""
        if not self._is_shared:
            self.for_a_log()
            self._share()

    def for_a_log(self) -> Attempt | None:
        """One rank may log alone, so this involves no other."""
        if self.is_main and self.current is None:
            self.current = self.record.begin_evaluation(self._config())
        return self.current

    def meet(self) -> None:
        """Call this where all ranks have just been together."""
        if self._meeting is not None:
            meeting, self._meeting = self._meeting, None
            attempt, self._have_met = meeting.wait(self._have_met), True
            self._examples.open(attempt and attempt.at(self.folder()))

    def shared(self) -> Attempt | None:
        """The main process's attempt, as far as this rank knows it by now."""
        return self.current

    def close(self) -> None:
        self.current, self._meeting, self._is_shared = None, None, False
        try:
            self._examples.close()
        finally:
            if self._record is not None:
                self._record[1].close()

    def _share(self) -> None:
        self._meeting, self._is_shared = Rendezvous(self._setup.ranks, self.current), True

    def _config(self) -> dict[str, Any]:
        return config_of(self._trainer(), self._settings, self.method)
