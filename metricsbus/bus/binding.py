"""How a callback reaches its trainer, which ``TrainerCallback`` is never handed.

Making a bus wraps ``train``, ``evaluate``, ``predict`` and ``log`` on the Trainer class; for a trainer without a
bus the wrappers only pass the call on. One with a bus gets further wrappers on the instance, for the length of the
outermost call, so nothing is left on it afterwards.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

from metricsbus.bus.session import Session
from metricsbus.recording.loader import Tracked

#: A wrapper takes the method that it wraps, then that method's arguments.
Wrapper = Callable[..., Any]

_BINDING = "_metricsbus_binding"
_WRAPPED = "_metricsbus_wrapped"


def install(session_of: Callable[[Any], Session | None]) -> None:
    for name in ("train", "evaluate", "predict", "log"):
        _wrap_class(Trainer, name, session_of)
    # Some of TRL's trainers loop over the eval sets themselves, and the pooled values need to see that loop.
    pending = Trainer.__subclasses__()
    while pending:
        subclass = pending.pop()
        pending += subclass.__subclasses__()
        if subclass.__module__.startswith("trl.") and "evaluate" in vars(subclass):
            _wrap_class(subclass, "evaluate", session_of)


def _wrap_class(owner: type, name: str, session_of: Callable[[Any], Session | None]) -> None:
    method = vars(owner)[name]
    if getattr(method, _WRAPPED, False):
        return

    @wraps(method)
    def entry(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call = method.__get__(trainer)
        if (binding := vars(trainer).get(_BINDING)) is not None:
            return getattr(binding, name)(call, *args, **kwargs)
        if name == "log" or (session := session_of(trainer)) is None:
            return call(*args, **kwargs)
        binding = Binding(session)
        with binding.bound():
            return getattr(binding, name)(call, *args, **kwargs)

    setattr(entry, _WRAPPED, True)
    setattr(owner, name, entry)


def _argument(method: Callable[..., Any], name: str, args: Any, kwargs: Any, default: Any = None) -> Any:
    if name in kwargs or not args:
        return kwargs.get(name, default)
    return inspect.signature(method).bind(*args, **kwargs).arguments.get(name, default)


class Binding:
    """Tells the session what the trainer is doing."""

    def __init__(self, session: Session) -> None:
        self.session, self.trainer = session, session.trainer
        self._scheduled = False
        self._log_due = False
        #: The keys that a TRL trainer's ``log`` is about to set, and what they held before.
        self._overwritten: dict[str, Any] = {}
        self._epoch: tuple[Any, Iterator[Any]] | None = None

    @contextmanager
    def bound(self) -> Iterator[None]:
        wrappers: dict[str, Wrapper] = {
            "log": self._outer_log,
            "get_batch_samples": self._get_batch_samples,
            "training_step": self.session.training_step,
            "prediction_step": self.session.prediction_step,
            "evaluation_loop": self._evaluation_loop,
            "_remove_unused_columns": self._remove_unused_columns,
            "_maybe_log_save_evaluate": self._maybe_log_save_evaluate,
            "_save_checkpoint": self._save_checkpoint,
        }
        attributes = vars(self.trainer)
        with ExitStack() as stack:
            stack.enter_context(self.session.running())
            wrappers |= self.session.adapter.wrappers()
            fresh = {name: self._wrapped(name, wrapper) for name, wrapper in wrappers.items()}
            fresh = {name: value for name, value in fresh.items() if value is not None} | {_BINDING: self}
            stack.callback(attributes.update, {name: attributes[name] for name in fresh if name in attributes})
            for name, value in fresh.items():
                attributes[name] = value
                stack.callback(attributes.pop, name, None)
            yield

    def _wrapped(self, name: str, wrapper: Wrapper) -> Any:
        method = getattr(self.trainer, name, None)
        return None if method is None else wraps(method)(partial(wrapper, method))

    def train(self, train: Wrapper, *args: Any, **kwargs: Any) -> Any:
        checkpoint = _argument(train, "resume_from_checkpoint", args, kwargs)
        self.session.checkpoint = (
            get_last_checkpoint(self.trainer.args.output_dir) if checkpoint is True else checkpoint
        )
        return train(*args, **kwargs)

    def evaluate(self, evaluate: Wrapper, *args: Any, **kwargs: Any) -> Any:
        sets = _argument(evaluate, "eval_dataset", args, kwargs)
        sets = self.trainer.eval_dataset if sets is None else sets
        prefix = _argument(evaluate, "metric_key_prefix", args, kwargs, "eval")
        with self.session.pooling(prefix, sets if isinstance(sets, dict) else ()):
            return evaluate(*args, **kwargs)

    def predict(self, predict: Wrapper, *args: Any, **kwargs: Any) -> Any:
        output = predict(*args, **kwargs)
        self.session.outputs.send(self.session.write(output.metrics))  # the Trainer does not log a prediction
        return output

    def _outer_log(self, log: Wrapper, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Before a subclass's ``log``, which so sees the exact values."""
        due, self._log_due = self._log_due, False
        if due or ("train_runtime" in logs and "total_flos" in logs):
            logs.update(self.session.end_train_window(summary=not due))
        self.session.harvest()
        self._overwritten = {key: logs.get(key) for key in self.session.adapter.store.keys_added_by_log()}
        try:
            return log(logs, *args, **kwargs)
        finally:
            self._overwritten = {}

    def log(self, log: Wrapper, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """``Trainer.log`` itself: after TRL has put its own values in, and before anybody has read them."""
        for key, value in self._overwritten.items():
            if value is None:
                logs.pop(key, None)
            else:
                logs[key] = value
        entry = self.session.write(logs)
        try:
            return log(logs, *args, **kwargs)
        finally:
            self.session.outputs.send(entry)

    def _maybe_log_save_evaluate(self, method: Wrapper, *args: Any, **kwargs: Any) -> Any:
        trainer, control = self.trainer, self.trainer.control
        epoch_ended, self.session.epoch_ended = self.session.epoch_ended, False
        # The last partial window is logged after the last step's checkpoint, which so holds it still open.
        if epoch_ended and control.should_training_stop and trainer.args.logging_strategy != "no":
            control.should_log = True
        self._log_due = control.should_log and trainer.state.global_step > trainer._globalstep_last_logged
        if control.should_log:
            self.session.harvest()  # Online DPO empties its lists before it calls log()
        self._scheduled = True
        try:
            return method(*args, **kwargs)
        finally:
            self._scheduled = self._log_due = False

    def _save_checkpoint(self, save: Wrapper, model: Any, trial: Any = None, **kwargs: Any) -> Any:
        # Ours goes first, so that a checkpoint which the Trainer can resume from has it.
        self.session.save(self.trainer._get_output_dir(trial=trial), together=self._scheduled)
        return save(model, trial, **kwargs)

    def _remove_unused_columns(self, remove: Wrapper, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        reduced = remove(dataset, *args, **kwargs)
        if reduced is not dataset:
            self.session.whole_datasets[reduced] = dataset
        return reduced

    def _get_batch_samples(self, fetch: Wrapper, iterator: Any, *args: Any, **kwargs: Any) -> Any:
        if self._epoch is None or self._epoch[0] is not iterator:
            # A resumed epoch runs on a loader that the Trainer keeps to itself; its iterator knows which.
            known = inspect.getgeneratorlocals(iterator) if inspect.isgenerator(iterator) else {}
            loader = known.get("self", self.trainer.callback_handler.train_dataloader)
            self._epoch = (iterator, self.session.train_batches(loader, iterator))
        return fetch(self._epoch[1], *args, **kwargs)

    def _evaluation_loop(self, loop: Wrapper, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        def batches(loader: Any) -> Iterator[Any]:
            self.trainer.callback_handler.eval_dataloader = loader  # other callbacks get the real one
            return self.session.eval_batches(loader)

        prefix = _argument(loop, "metric_key_prefix", (dataloader, *args), kwargs, "eval")
        with self.session.evaluating(prefix):
            output = loop(Tracked(dataloader, batches), *args, **kwargs)
            output.metrics.update(self.session.end_evaluation(output.metrics))
        return output
