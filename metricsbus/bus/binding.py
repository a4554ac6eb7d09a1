"""One call of ``train``, ``evaluate`` or ``predict``: tells the session what the trainer is doing.

A log passes four of these hooks, in this order:

1. ``_maybe_log_save_evaluate`` notes that a scheduled log is due, as opposed to one of the user's.
2. ``_outermost_log`` ends the window and adds our values, before any subclass's ``log`` runs.
3. ``trainer_log`` chooses between ours and those that TRL's ``log`` has meanwhile written over them.
4. ``_on_log`` writes the record, lets the reporters run, and then queues the log for the sinks.
"""

import inspect
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from torch.utils.data import DataLoader

from metricsbus.adapters.choose import choose
from metricsbus.adapters.timing import timing
from metricsbus.adapters.unsloth import wraps_the_stock_loop
from metricsbus.bus.batches import Batches, check_columns
from metricsbus.bus.pooling import Pooling
from metricsbus.bus.result import Result
from metricsbus.bus.session import Session
from metricsbus.bus.trainer_values import TrainerValues
from metricsbus.collecting.recorder import made_current
from metricsbus.common.swapping import wrapped
from metricsbus.observations.timing import SYNC
from metricsbus.recording.loader import Tracked, untracked

Method = Callable[..., Any]


def argument(method: Method, name: str, args: Any, kwargs: Any, default: Any = None) -> Any:
    """What a call passes for one parameter."""
    if args and name not in kwargs:
        with suppress(TypeError):  # the call itself will say what is wrong with it
            return inspect.signature(method).bind_partial(*args).arguments.get(name, default)
    return kwargs.get(name, default)


class Binding:
    def __init__(self, trainer: Any, session: Session) -> None:
        self._trainer, self._session = trainer, session
        self._adapter = choose(trainer, session.settings.adapter, session.collectors, session.check.failures)
        self._values = TrainerValues(trainer, self._adapter, session.traits.not_means, session.settings.audit)
        self._batches = Batches(trainer, session, self._adapter, self._values)
        self._pooling = Pooling()
        self._stack = ExitStack()
        #: The checkpoint to resume from, while the training loop runs.
        self._checkpoint: Any = None
        self._is_scheduled = self._log_is_due = self._epoch_has_ended = self._is_in_callback = False
        #: The window that the running ``log`` call ends or reports.
        self._being_logged: Result | None = None
        #: The trainer's own keys in the log that we added at the end of training.
        self._last_values: dict[str, Any] = {}

    @contextmanager
    def bound(self) -> Iterator[None]:
        trainer, session, batches = self._trainer, self._session, self._batches
        with self._stack as stack:
            stack.enter_context(session.opened(self._adapter, self._values))
            stack.enter_context(made_current(session.recorder, session.collectors))
            check_columns(trainer, session.setup)
            stack.enter_context(wrapped(trainer, **self._adapter.wrappers()))
            methods = {
                "log": self._outermost_log,
                "get_batch_samples": batches.get_batch_samples,
                "training_step": batches.training_step,
                "prediction_step": batches.prediction_step,
                "_remove_unused_columns": batches.remove_unused_columns,
                "_maybe_log_save_evaluate": self._maybe_log_save_evaluate,
                "_save_checkpoint": self._save_checkpoint,
            }
            stack.enter_context(wrapped(trainer, **methods))
            # These come before or after all callbacks, wherever the bus stands among them.
            events = {
                "on_train_begin": self._on_train_begin,
                "on_step_begin": self._on_step_begin,
                "on_step_end": self._on_step_end,
                "on_epoch_end": self._on_epoch_end,
                "on_log": self._on_log,
                "on_predict": self._after_our_writes,
                "on_train_end": self._after_our_writes,
            }
            stack.enter_context(wrapped(trainer.callback_handler, **events))
            yield

    def train(self, loop: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._checkpoint = argument(loop, "resume_from_checkpoint", args, kwargs, self._checkpoint)
        output = loop(*args, **kwargs)
        if isinstance(metrics := getattr(output, "metrics", None), dict):
            # Without the bus, the last values would have been in this summary.
            metrics.update({key: value for key, value in self._last_values.items() if key not in metrics})
        return output

    def evaluate(self, evaluate: Method, /, *args: Any, **kwargs: Any) -> Any:
        sets = argument(evaluate, "eval_dataset", args, kwargs)
        sets = self._trainer.eval_dataset if sets is None else sets
        prefix = argument(evaluate, "metric_key_prefix", args, kwargs, "eval")
        with self._pooling.over(prefix, sets if isinstance(sets, dict) else ()):
            return evaluate(*args, **kwargs)

    def predict(self, predict: Method, /, *args: Any, **kwargs: Any) -> Any:
        output = predict(*args, **kwargs)
        self._session.outputs.write_unlogged()
        return output

    def evaluation_loop(self, loop: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Trainer's own, whose ``loss`` is a mean over batches unless ``compute_metrics`` gives another."""
        users_keys: set[str] = set()

        def compute_metrics(compute: Method, /, *args: Any, **kwargs: Any) -> Any:
            values = compute(*args, **kwargs)
            users_keys.update(values if isinstance(values, Mapping) else ())
            return values

        with wrapped(self._trainer, compute_metrics=compute_metrics):
            return self._evaluated(loop, args, kwargs, is_stock=True, users_keys=users_keys)

    def subclass_evaluation_loop(self, loop: Method, /, *args: Any, **kwargs: Any) -> Any:
        """A subclass's. If it calls another loop, that one is the evaluation."""
        if wraps_the_stock_loop(loop):
            return self.evaluation_loop(loop, *args, **kwargs)
        return self._evaluated(loop, args, kwargs, is_stock=False)

    def _evaluated(self, loop: Method, args: Any, kwargs: Any, is_stock: bool, users_keys: Container[str] = ()) -> Any:
        """``users_keys`` are those that ``compute_metrics`` has given by the end of the loop."""
        session, name = self._session, "dataloader"
        prefix = argument(loop, "metric_key_prefix", args, kwargs, "eval")
        given = untracked(args[0] if args else kwargs.get(name))
        if isinstance(given, DataLoader) or (is_stock and given is not None):  # a subclass's loop may take anything
            loader = Tracked(given, self._batches.evaluation_pass)
            args, kwargs = ((loader, *args[1:]), kwargs) if args else (args, kwargs | {name: loader})
        with session.evaluating(prefix, self._batches.dataset_of(given)) as phase:
            output = loop(*args, **kwargs)
            if not phase.has_inner_loop:
                metrics = getattr(output, "metrics", None)
                replaces_loss = is_stock and "loss" not in users_keys
                session.end_evaluation({} if metrics is None else metrics, self._pooling, replaces_loss)
        return output

    def _on_train_begin(self, event: Method, *args: Any, **kwargs: Any) -> Any:
        self._session.begin_training(self._checkpoint)
        if "time" in self._session.settings.diagnostics:
            self._stack.enter_context(timing(self._trainer, lambda: self._session.collectors[-1].clock))
        return event(*args, **kwargs)

    def _on_step_begin(self, event: Method, *args: Any, **kwargs: Any) -> Any:
        self._session.begin_step()
        return event(*args, **kwargs)

    def _on_step_end(self, event: Method, *args: Any, **kwargs: Any) -> Any:
        self._session.end_step()
        return event(*args, **kwargs)

    def _on_epoch_end(self, event: Method, *args: Any, **kwargs: Any) -> Any:
        self._epoch_has_ended = True
        return event(*args, **kwargs)

    def _maybe_log_save_evaluate(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        trainer, control = self._trainer, self._trainer.control
        epoch_has_ended, self._epoch_has_ended = self._epoch_has_ended, False
        # The last partial window is logged after the last step's checkpoint, which so holds it still open.
        is_last = epoch_has_ended and control.should_training_stop and trainer.args.logging_strategy != "no"
        control.should_log |= is_last
        if not (control.should_log or control.should_evaluate or control.should_save):
            self._last_values = {}
            return method(*args, **kwargs)
        self._log_is_due = control.should_log and trainer.state.global_step > trainer._globalstep_last_logged  # noqa: SLF001
        if self._log_is_due:  # Online DPO empties its lists before it calls log()
            self._values.note(self._session.phase.tally)
            self._values.copy_lists()
        self._is_scheduled = True
        try:
            with (
                self._session.collectors[-1].clock.span(SYNC) if self._log_is_due else nullcontext(),
                wrapped(trainer.callback_handler, call_event=self._in_callbacks),
            ):
                return method(*args, **kwargs)
        finally:
            self._is_scheduled = self._log_is_due = False
            if not is_last:
                self._last_values = {}

    def _in_callbacks(self, call: Method, *args: Any, **kwargs: Any) -> Any:
        """A callback may save on some ranks only."""
        outer, self._is_in_callback = self._is_in_callback, True
        try:
            return call(*args, **kwargs)
        finally:
            self._is_in_callback = outer

    def _outermost_log(self, log: Method, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Before a subclass's ``log``, which so sees the exact values."""
        session, is_due = self._session, self._log_is_due
        self._log_is_due = False
        if not is_due:
            self._values.note(session.phase.tally)
            self._values.copy_lists()
        if is_due or ("train_runtime" in logs and "total_flos" in logs):
            result: Result | None = session.end_training_window(logs, is_summary=not is_due)
        else:
            result = session.outputs.reported_by(logs)
        outer, self._being_logged = self._being_logged, result
        self._values.note_given(logs if result is None else result.offered)
        try:
            returned = log(logs, *args, **kwargs)
        finally:
            self._being_logged = outer
            self._values.forget_copies()
        if result is not None and result.evaluating:  # only now, so that no tracker sees the unredacted key
            session.setup.label.add_alias(logs, self._trainer.args.metric_for_best_model)
        return returned

    def trainer_log(self, log: Method, /, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """``Trainer.log`` itself: after TRL has put its own values in, and before anybody has read them."""
        if (result := self._being_logged) is None:
            self._values.keep_for_the_window(logs, self._session.phase.tally)
        else:
            stock = self._values.merge_into(logs, result)
            self._session.traits.added_keys -= stock
            if self._is_scheduled and not result.evaluating:
                self._last_values = {key: logs[key] for key in stock if key in logs}
        return log(logs, *args, **kwargs)

    def _on_log(self, event: Method, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> Any:
        """The record is written first, so that it has the log even if a reporter raises."""
        outputs = self._session.outputs
        entry = outputs.write(logs, self._being_logged, self._session.phase.split)
        self._being_logged = None
        try:
            return self._after_our_writes(event, args, state, control, logs, **kwargs)
        finally:
            outputs.send(entry)

    def _after_our_writes(self, event: Method, *args: Any, **kwargs: Any) -> Any:
        """The Trainer's reporters share their writers with our sinks."""
        self._session.outputs.wait_for_sinks()
        return event(*args, **kwargs)

    def _save_checkpoint(self, save: Method, *args: Any, **kwargs: Any) -> Any:
        # Ours goes first, so that a checkpoint which the Trainer can resume from has it.
        is_scheduled_save = self._is_scheduled and self._trainer.control.should_save and not self._is_in_callback
        folder = self._session.save(all_ranks_are_here=is_scheduled_save)
        result = save(*args, **kwargs)
        self._session.after_save(folder)
        return result
