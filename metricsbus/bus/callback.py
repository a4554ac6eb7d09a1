"""The two ways in: a callback for any trainer, and a mixin that installs it."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from transformers import TrainerCallback

from metricsbus.adapters.protocol import Adapter
from metricsbus.bus import patching
from metricsbus.bus.session import Session
from metricsbus.bus.settings import Settings, diagnostics_from, directory_from, names, sinks_from
from metricsbus.checks.live import thresholds_from
from metricsbus.collecting.recorder import IDLE, Recorder
from metricsbus.common.notices import Notices
from metricsbus.observations.correct import Correct
from metricsbus.recording.render import MAX_CHARS
from metricsbus.sinks.base import Sink

_DEFAULT = "_default_bus"


class MetricsBus(TrainerCallback):
    """Exact metrics, tables and examples for the trainer that holds it: ``trainer.add_callback(MetricsBus())``.

    Args:
        max_samples: The rows in each log's table; 0 turns tables off.
        slice_by: A dataset column to break the metrics down by.
        audit: Also log TRL's own value of each key, as ``stock/<key>``.
        columns: Dataset columns to show in the tables.
        redact: Maps each text to what may be written. It runs after secrets have been taken out.
        max_chars: Longer table cells are cut in the middle.
        console: Also print each log.
        sinks: Outputs of your own, besides those chosen by ``report_to``.
        diagnostics: True, False, the groups to keep, or a mapping such as ``{"throughput": False}``.
        correct: What counts as a right completion: the name of the reward function that must be above 0, or a
            function from ``{"reward": total, name: values, ...}`` to booleans. By default it is the one function
            whose name says correct or accuracy, or else the total.
        alerts: True, False, the names of those to keep, or thresholds by name, with None for one to turn off.
        stop_on: The alerts that stop training.
        resume: Take up the open window and the totals when training resumes from a checkpoint.
        keep: What to store of every example: "text", "numbers" or None. By default it is "text", or "numbers" for
            SFT and with ``max_samples=0``.
        disk_budget_gb: Once the stored examples take this much, only their numbers are kept.
        adapter: Follows a trainer that metricsbus does not know.
        directory: Keep the record in this folder, not in ``output_dir``. Commands then take it as RUN.
    """

    def __init__(
        self,
        *,
        max_samples: int = 32,
        slice_by: str | None = None,
        audit: bool = False,
        columns: Sequence[str] = (),
        redact: Callable[[str], str] | None = None,
        max_chars: int = MAX_CHARS,
        console: bool = False,
        sinks: Sequence[Sink] = (),
        diagnostics: bool | Collection[str] | Mapping[str, bool] = True,
        correct: Correct = None,
        alerts: bool | Collection[str] | Mapping[str, float | None] = True,
        stop_on: Collection[str] = (),
        resume: bool = True,
        keep: str | None = "auto",
        disk_budget_gb: float = 20.0,
        adapter: Adapter | None = None,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        stop_on = names("stop_on", stop_on)
        settings = Settings(
            max_samples=max_samples,
            slice_by=slice_by,
            audit=audit,
            columns=names("columns", columns),
            redact=redact,
            max_chars=max_chars,
            console=console,
            sinks=sinks_from(sinks),
            diagnostics=diagnostics_from(diagnostics),
            correct=correct,
            thresholds=thresholds_from(alerts, stop_on),
            stop_on=stop_on,
            resume=resume,
            keep=keep,
            disk_budget_gb=disk_budget_gb,
            adapter=adapter,
            directory=directory_from(directory),
        )
        self.slot = _Slot(settings)
        patching.install(_session_of)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        patching.install(_session_of)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (session := self._serving(state)) is None or not session.is_open:
            message = "this bus records no training, since its trainer has a training loop of its own."
            Notices().warn("unbound", f"{message} The trainer's own values are untouched; see Recorder for such loops.")

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if (session := self._serving(state)) is not None and not session.is_open:
            session.outputs.write_between_calls(logs or {})

    @property
    def _session(self) -> Session | None:
        return self.slot.session

    def _serving(self, state: Any) -> Session | None:
        return self._session if getattr(getattr(self._session, "trainer", None), "state", None) is state else None


class _Slot:
    """Holds a bus's session with the trainer that it last served. A copy or a pickle of it holds none."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.session: Session | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Slot, (self._settings,)

    def session_for(self, trainer: Any) -> Session:
        if self.session is None or self.session.trainer is not trainer:
            self.session = Session(trainer, self._settings)
        return self.session


class MetricsMixin:
    """Gives a trainer ``self.metrics``, and a :class:`MetricsBus` unless it is given one. List it before Trainer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        add_default_bus(self)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = [base.__name__ for base in cls.__mro__]
        if "Trainer" in order[1 : order.index("MetricsMixin")]:
            raise TypeError(f"list MetricsMixin before the trainer: class {cls.__name__}(MetricsMixin, Trainer).")

    @property
    def metrics(self) -> Recorder:
        """The recorder of whichever phase is running. Once the bus is removed, one that does nothing."""
        session = _session_of(self)
        return IDLE if session is None else session.recorder


def add_default_bus(trainer: Any, **options: Any) -> None:
    """Give the trainer a bus if it has none. It gives way to one that is added later."""
    if not _buses(trainer):
        trainer.add_callback(vars(trainer).setdefault(_DEFAULT, MetricsBus(**options)))


def _session_of(trainer: Any) -> Session | None:
    buses = _buses(trainer)
    if len(buses) > 1 and (default := vars(trainer).get(_DEFAULT)) in buses:
        trainer.remove_callback(default)
        buses.remove(default)
    if len(buses) > 1:
        raise ValueError(f"this trainer has {len(buses)} MetricsBus callbacks; keep one, and give it all the settings.")
    return buses[0].slot.session_for(trainer) if buses else None


def _buses(trainer: Any) -> list[MetricsBus]:
    callbacks = getattr(getattr(trainer, "callback_handler", None), "callbacks", ())
    return [callback for callback in callbacks if isinstance(callback, MetricsBus)]
