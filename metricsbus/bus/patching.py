"""How a callback reaches its trainer, which ``TrainerCallback`` is never handed.

Making a bus wraps a few methods on the Trainer class and its subclasses. For a trainer without a bus they only pass the
call on. One with a bus is bound for the length of the outermost call; see ``binding.py``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from inspect import isfunction
from typing import Any
from weakref import WeakSet

from transformers import Trainer
from transformers.trainer_utils import default_compute_objective

from metricsbus.bus.binding import Binding, argument
from metricsbus.bus.hub import uploads_without_text
from metricsbus.bus.session import Session

SessionOf = Callable[[Any], Session | None]
#: Takes the trainer, its bound method, and that method's arguments.
Handler = Callable[..., Any]

#: By the id of the trainer. Nothing is kept on the trainer itself, which can so be copied at any time.
_bindings: dict[int, Binding] = {}
_patches: WeakSet[Any] = WeakSet()


def install(session_of: SessionOf) -> None:
    def bound(name: str, trainer: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if id(trainer) in _bindings:
            return getattr(_bindings[id(trainer)], name)(method, *args, **kwargs)
        if (session := session_of(trainer)) is None:
            return method(*args, **kwargs)
        _bindings[id(trainer)] = binding = Binding(trainer, session)
        try:
            with binding.bound():
                return getattr(binding, name)(method, *args, **kwargs)
        finally:
            del _bindings[id(trainer)]

    def uploading(trainer: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if id(trainer) not in _bindings and session_of(trainer) is None:
            return method(*args, **kwargs)
        with uploads_without_text(trainer):
            return method(*args, **kwargs)

    def searching(trainer: Any, search: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if session_of(trainer) is None or argument(search, "compute_objective", args, kwargs) is not None:
            return search(*args, **kwargs)
        objective = _StockObjective(trainer, session_of)
        return (
            search(args[0], objective, *args[2:], **kwargs)
            if args[1:]
            else search(*args, **kwargs | {"compute_objective": objective})
        )

    def loading_best(trainer: Any, load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = load(*args, **kwargs)
        if (session := session_of(trainer)) is not None:
            session.facts.loaded_checkpoint = str(trainer.state.best_model_checkpoint)
        return result

    def loading(trainer: Any, load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = load(*args, **kwargs)
        if (session := session_of(trainer)) is not None:
            session.facts.loaded_checkpoint = str(argument(load, "resume_from_checkpoint", args, kwargs))
        return result

    def adding_callback(trainer: Any, add: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """``Trainer.__init__`` comes by here, which catches classes that were made or changed after the bus."""
        patch(*type(trainer).__mro__)
        return add(*args, **kwargs)

    # Not train() itself: Unsloth keeps a reference to that from before there is any bus.
    anywhere: dict[str, Handler] = {
        "_inner_training_loop": partial(bound, "train"),
        "evaluate": partial(bound, "evaluate"),
        "predict": partial(bound, "predict"),
        "_load_best_model": loading_best,
        "_load_from_checkpoint": loading,
        "push_to_hub": uploading,
        "_push_from_checkpoint": uploading,
    }
    on_subclasses = anywhere | {"evaluation_loop": partial(bound, "subclass_evaluation_loop")}
    on_trainer: dict[str, Handler] = {
        **anywhere,
        "evaluation_loop": partial(bound, "evaluation_loop"),
        "log": _logging,
        "hyperparameter_search": searching,
        "add_callback": adding_callback,
    }

    def patch(*classes: type) -> None:
        for cls in classes:
            for name, handler in (on_trainer if cls is Trainer else on_subclasses).items():
                _patch(cls, name, handler)

    patch(*_with_subclasses(Trainer))


def _patch(cls: type, name: str, handler: Handler) -> None:
    function = vars(cls).get(name)
    if not isfunction(function) or function in _patches:
        return

    @wraps(function)
    def patched(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(trainer, function.__get__(trainer), *args, **kwargs)

    _patches.add(patched)
    setattr(cls, name, patched)


def _with_subclasses(cls: type) -> list[type]:
    subclasses: list[type] = cls.__subclasses__()
    return [cls, *(found for subclass in subclasses for found in _with_subclasses(subclass))]


def _logging(trainer: Any, log: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    binding = _bindings.get(id(trainer))
    return log(*args, **kwargs) if binding is None else binding.trainer_log(log, *args, **kwargs)


@dataclass
class _StockObjective:
    """The default objective of a search is the sum of all metrics, so it must not see those that the bus adds."""

    trainer: Any
    session_of: SessionOf

    def __call__(self, metrics: dict[str, float]) -> float:
        session = self.session_of(self.trainer)
        added = () if session is None else session.traits.added_keys
        return default_compute_objective({key: value for key, value in metrics.items() if key not in added})
