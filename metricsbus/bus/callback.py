"""The two ways in: a callback for any trainer, and a mixin that installs it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from transformers import TrainerCallback

from metricsbus.bus import binding
from metricsbus.bus.session import Session
from metricsbus.bus.settings import Settings, diagnostics_from, names
from metricsbus.measures.alerts import thresholds_from
from metricsbus.measures.context import Correct
from metricsbus.notices import Notices
from metricsbus.recording.recorder import IDLE, Recorder
from metricsbus.recording.render import MAX_CHARS
from metricsbus.sinks.base import Sink


class MetricsBus(TrainerCallback):
    """Exact metrics and sample tables for the trainer that holds it: ``trainer.add_callback(MetricsBus())``.

    Args:
        max_samples: The rows in each log's table; 0 turns tables off.
        slice_by: A dataset column to break the metrics down by.
        audit: Also log TRL's own value of each key, as ``stock/<key>``.
        columns: Dataset columns to show in the tables.
        redact: Maps each text of a table to what may be written.
        max_chars: Longer cells are cut in the middle.
        console: Also print the tables.
        sinks: Outputs of your own, besides those chosen by ``report_to``.
        diagnostics: True, False, the groups to keep, or a mapping such as ``{"throughput": False}``.
        correct: What counts as a right completion: the name of the reward function that must be above 0, or a
            function from ``{"reward": total, name: values, ...}`` to booleans. By default, a total above 0.
        alerts: True, False, or thresholds by name, with None for an alert to turn off.
        stop_on: The alerts that stop training.
        resume: Take up the open window and the totals when training resumes from a checkpoint.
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
        alerts: bool | Mapping[str, float | None] = True,
        stop_on: Collection[str] = (),
        resume: bool = True,
    ) -> None:
        Recorder(slice_by=slice_by, max_samples=max_samples)  # checks both now, not at the first step
        self._settings = Settings(
            max_samples,
            slice_by,
            audit,
            names(columns),
            redact,
            max_chars,
            console,
            tuple(sinks),
            diagnostics_from(diagnostics),
            correct,
            thresholds_from(alerts, names(stop_on)),
            names(stop_on),
            resume,
        )
        self._session: Session | None = None
        binding.install(_session_of)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        binding.install(_session_of)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (session := self._serving(state)) is not None and session.bound:
            session.begin_training()
        else:
            Notices().warn("unbound", "this bus records nothing: its trainer's train() does not call Trainer.train().")

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (session := self._serving(state)) is not None:
            session.epoch_ended = True

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        # The user's own log between calls; during them, the binding writes the record first.
        if (session := self._serving(state)) is not None and not session.bound:
            session.outputs.send(session.outputs.write("train", logs or {}))

    def _serving(self, state: Any) -> Session | None:
        return self._session if self._session is not None and self._session.trainer.state is state else None


class MetricsMixin:
    """Gives a trainer ``self.metrics``, and a :class:`MetricsBus` unless it is given one. List it before Trainer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        trainer: Any = self
        if not _buses(trainer):
            self._default_bus = MetricsBus()
            trainer.add_callback(self._default_bus)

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


def _buses(trainer: Any) -> list[MetricsBus]:
    callbacks = getattr(getattr(trainer, "callback_handler", None), "callbacks", ())
    return [callback for callback in callbacks if isinstance(callback, MetricsBus)]


def _session_of(trainer: Any) -> Session | None:
    buses = _buses(trainer)
    if len(buses) > 1 and (default := getattr(trainer, "_default_bus", None)) in buses:
        trainer.remove_callback(default)  # the mixin's own gives way to one added later
        buses.remove(default)
    if len(buses) > 1:
        raise ValueError(f"this trainer has {len(buses)} MetricsBus callbacks; keep one, and give it all the settings.")
    if not buses:
        return None
    bus = buses[0]
    if bus._session is None or bus._session.trainer is not trainer:
        bus._session = Session(trainer, bus._settings)
    return bus._session
