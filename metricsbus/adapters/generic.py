"""What every trainer gets, and what the other adapters build on."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor

from metricsbus.adapters.protocol import Adapter
from metricsbus.collecting.collector import Collector
from metricsbus.common.swapping import Wrapper
from metricsbus.observations.base import Observation
from metricsbus.observations.batch import Batch, count_rows
from metricsbus.observations.columns import ColumnError
from metricsbus.observations.correct import CorrectError


class Generic:
    """Observes nothing itself. Like every built-in adapter, it lives for one call of its trainer."""

    #: As the run's config names it.
    method: ClassVar[str | None] = None
    #: A trainer that has all of these attributes is followed by this adapter.
    needs: ClassVar[tuple[str, ...]] = ()
    #: Whether the trainer is known to log each key that we work out for it, so that a missing one is a warning sign.
    knows_the_keys: ClassVar[bool] = False
    #: Whether a NaN among the trainer's values stands for a reward of None.
    nan_is_none: ClassVar[bool] = False
    #: False if the trainer's values have nothing to do with the size of its batches.
    reweights: ClassVar[bool] = True
    #: Whether the trainer gathers single examples, and so loses real ones near a loader's end.
    gathers_examples: ClassVar[bool] = False

    def __init__(self, trainer: Any, collectors: list[Collector], failures: dict[type, str]) -> None:
        self.trainer, self._collectors = trainer, collectors
        #: The kinds of observation that have been given up, and why. It outlives the adapter.
        self.failures = failures
        #: Whether the trainer works in bf16 or fp16, which loosens the self-check's tolerance.
        self.half_precision = False
        #: Keys of ours that the trainer has under another name, or not at all.
        self.unlogged: set[str] = set()
        #: Whether nobody needs the trainer's own values for all ranks. It is the same on all of them.
        self.may_stay_local = False

    @classmethod
    def fits(cls, trainer: Any) -> bool:
        return all(hasattr(trainer, name) for name in cls.needs)

    @property
    def collector(self) -> Collector:
        return self._collectors[-1]

    @property
    def tokenizer(self) -> Any:
        return tokenizer_of(self.trainer)

    def wrappers(self) -> Mapping[str, Wrapper]:
        """The trainer's methods to wrap."""
        return {"compute_loss": self._compute_loss}

    def note_total_tokens(self, tokens: int) -> None:
        """Told the run's token count at each training log."""

    def _compute_loss(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.collector.about(self._examples_in(inputs_of(args, kwargs))):
            return compute(*args, **kwargs)

    def _examples_in(self, inputs: Any) -> Batch | None:
        """The batch in hand, unless the trainer has cut a rollout into microbatches of another size."""
        size = count_rows(inputs) if isinstance(inputs, Mapping) and "advantages" in inputs else None
        return self.collector.batch if size is None else self.collector.examples(size)

    def _observe(self, kind: type, make: Callable[..., Observation | None], *args: Any) -> None:
        """Observe what ``make`` gives. If the trainer is not as we know it, give that kind up, and train on."""
        if kind not in self.failures:
            with self._giving_up(kind), torch.inference_mode():
                if (seen := make(*args)) is not None:
                    self.collector.observe(seen)

    @contextmanager
    def _giving_up(self, kind: type) -> Iterator[None]:
        try:
            yield
        except (ColumnError, CorrectError):  # the user's mistakes
            raise
        except Exception as error:
            self.failures[kind] = f"{type(error).__name__}: {error}"

    def _detached(self, tensor: Tensor) -> Tensor:
        """One of the trainer's tensors without its graph. Its precision is noted."""
        self.half_precision |= tensor.dtype in (torch.bfloat16, torch.float16)
        return tensor.detach() if tensor.requires_grad else tensor


class Custom(Generic):
    """Runs the user's adapter."""

    def __init__(self, adapter: Adapter, *args: Any) -> None:
        super().__init__(*args)
        self._adapter = adapter

    def wrappers(self) -> Mapping[str, Wrapper]:
        wrappers = self._adapter.wrappers(self.trainer, self._observe_copy)
        if not isinstance(wrappers, Mapping):
            raise TypeError(f"an adapter's wrappers() returns a dict of method names to wrappers; got {wrappers!r}.")
        if unknown := [name for name in wrappers if not callable(getattr(self.trainer, name, None))]:
            raise ValueError(f"the adapter wraps {unknown[0]!r}, but {type(self.trainer).__name__} has no such method.")
        return wrappers

    def _observe_copy(self, seen: Any) -> None:
        if not isinstance(seen, Observation):
            raise TypeError(f"observe() takes Pairs, Rollouts, PolicyUpdate or Supervised; got {type(seen).__name__}.")
        self._observe(type(seen), seen.copy)


def tokenizer_of(trainer: Any) -> Any:
    """None if the trainer has nothing that decodes."""
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    return tokenizer if hasattr(tokenizer, "decode") else None


def inputs_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """The batch among the arguments of ``compute_loss`` or ``training_step``."""
    return args[1] if len(args) > 1 else kwargs.get("inputs")
