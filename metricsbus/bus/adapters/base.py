"""What every trainer gets, and what the exact adapters build on."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor

from metricsbus.bus.adapters.later import Later, Waiting
from metricsbus.bus.adapters.store import Store
from metricsbus.measures.context import SettingError
from metricsbus.recording.batch import Batch, count_rows
from metricsbus.recording.columns import ColumnError
from metricsbus.recording.recorder import Recorder
from metricsbus.recording.window import Window


class Adapter:
    """Records nothing itself: the trainer's own values are re-weighted, and the loss core reports its own."""

    #: Whether the adapter works TRL's keys out for itself, and so has to be checked against them.
    exact: ClassVar[bool] = False
    #: Whether a NaN among the trainer's values stands for a reward of None.
    nan_is_none: ClassVar[bool] = False

    def __init__(self, trainer: Any, recorder: Recorder, audit: bool, stock: type | None) -> None:
        self.trainer, self.recorder, self.audit, self.stock = trainer, recorder, audit, stock
        self.name = type(trainer).__name__
        self.store = Store(trainer, stock)
        #: Why the adapter has stopped.
        self.failure: str | None = None
        #: Whether an exchange has shown that it agrees with the trainer on all ranks. Changes only at an exchange.
        self.confirmed = False
        self.tolerance = 1e-3
        #: Keys of ours that TRL has under another name, and those other names.
        self.renamed: set[str] = set()
        self.superseded: set[str] = set()
        #: Set once the user adds table columns, which have to meet the rows of their own batch.
        self.eager = False
        self._probe: Window | None = None
        self._waiting = Waiting()

    def wrappers(self) -> dict[str, Callable[..., Any]]:
        """Methods of the trainer to wrap. Each wrapper takes the method, then its arguments."""
        return {"compute_loss": self._compute_loss} if self.stock is not None else {}

    def counted(self, tokens: int, training: bool) -> None:
        """Told the run's token count at each log."""

    @contextmanager
    def probing(self, probe: Window | None) -> Iterator[None]:
        """With a probe, this microbatch's values will be compared with the trainer's."""
        if probe is not None:
            self.settle()
        self._probe = probe
        outer, self.recorder._probe = self.recorder._probe, None if self.exact else probe
        try:
            yield
        finally:
            self._probe, self.recorder._probe = None, outer

    def _compute_loss(self, compute: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self.recorder._in(self._cut(inputs)):
            return compute(model, inputs, *args, **kwargs)

    def _cut(self, inputs: Any) -> Batch | None:
        """The batch in hand, unless the trainer has cut a rollout into microbatches of another size."""
        batch = self.recorder._batch
        size = count_rows(inputs) if isinstance(inputs, Mapping) and "advantages" in inputs else None
        return batch if size is None or (batch is not None and batch.size == size) else self.recorder._fitted(size)

    def settle(self) -> None:
        """Do the measuring that was put off."""
        recorder = self.recorder
        # Joined batches keep only the columns that are cheap to reach.
        for batch, run in self._waiting.runs(joining=recorder._slice_by is None and not recorder._columns):
            with recorder._in(batch), torch.inference_mode():
                self._guarded(run[0].measure, [later.seen for later in run])

    def forget(self) -> None:
        self._waiting.clear()
        self.store.drain()

    def _observe(self, report: Callable[..., Later | None], *args: Any) -> None:
        """Run ``report``, and any measuring that it gives back either now or with that of later microbatches."""
        later = self._guarded(report, *args)
        if later and (self._waiting.add(self.recorder._batch, later) or self.eager or self._probe is not None):
            self.settle()

    def _guarded(self, report: Callable[..., Any], *args: Any) -> Any:
        """If the trainer is not as we know it, stop reporting, and let training go on."""
        if self.failure is not None:
            return None
        self.recorder._probe = self._probe
        try:
            return report(*args)
        except (ColumnError, SettingError):
            raise
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}"
            return None
        finally:
            self.recorder._probe = None

    def _taken(self, tensor: Tensor) -> Tensor:
        """One of the trainer's tensors without its graph. If it is coarse, so is the trainer's own mean of it."""
        if tensor.dtype in (torch.bfloat16, torch.float16):
            self.tolerance = 5e-2
        return tensor.detach() if tensor.requires_grad else tensor
