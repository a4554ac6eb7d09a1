"""The recorder: local calls during a window, and one exchange at its end."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from metricsbus.notices import Notices
from metricsbus.recording import keys, rows, values
from metricsbus.recording.batch import RANK_BIT, Batch, InBatch
from metricsbus.recording.exchange import Parcel, Ranks, exchange
from metricsbus.recording.loader import Follower, Tracked
from metricsbus.recording.logs import Logs, summarise
from metricsbus.recording.render import Renderer
from metricsbus.recording.samples import Chunk, final
from metricsbus.recording.statistics import Table
from metricsbus.recording.values import backward_pass, owned
from metricsbus.recording.window import SKETCHED, Window

T = TypeVar("T")
SliceBy = str | Mapping[str, Sequence[Any]] | None

#: As ``slice_by``: not even by the recorder's own column.
_WHOLE: SliceBy = {}

_compiling = torch.compiler.is_dynamo_compiling


@torch._disable_dynamo  # as torch.compiler.disable, without importing the compiler
def _untraced(function: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """A graph break. Traced, the recorder's changing state would have the caller recompiled at every step."""
    function(*args, **kwargs)


def _reduction(name: str, summary: str) -> Callable[..., None]:
    def record(
        self: "Recorder",
        key: str,
        value: Any,
        mask: Any = None,
        weight: Any = None,
        *,
        per_example: bool = True,
        slice_by: SliceBy = None,
    ) -> None:
        if self is IDLE:
            return
        if _compiling():
            return _untraced(record, self, key, value, mask, weight, per_example=per_example, slice_by=slice_by)
        window, batch = self._window, self._batch
        if type(key) is not str or window.reductions.get(key) != name:
            keys.check_users_key(key)
            window.declare(key, name)
        # The usual call: one tensor with a value for each example, and nothing to leave out.
        if (
            type(value) is Tensor
            and mask is weight is slice_by is self._slice_by is self._probe is None
            and batch is not None
            and value.shape == batch.plain
            and value.dtype in _PLAIN_TYPES
            and backward_pass() == -1
        ):
            window.add_copy(key, value)
        else:
            self._record(name, key, value, mask, weight, per_example, slice_by)

    record.__name__, record.__qualname__, record.__doc__ = name, f"Recorder.{name}", summary
    return record


_PLAIN_TYPES = {torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool}


class Recorder:
    """Collects values on this rank, and gives their exact statistics over all ranks at ``flush()``.

    Every reduction takes ``(key, value, mask=None, weight=None, *, per_example=True, slice_by=None)``. Inside a
    batch, a value's first axis is the examples, or it has the packed batch's shape; a scalar weighs as the batch.
    One token of KL 1 and then nine of KL 0, each passed with its mask, give a mean of 0.1.
    """

    def __init__(
        self, accelerator: Any = None, *, slice_by: str | None = None, max_samples: int = 32, tokenizer: Any = None
    ) -> None:
        if isinstance(max_samples, bool) or not isinstance(max_samples, int) or max_samples < 0:
            raise ValueError(f"max_samples is a whole number, and 0 turns tables off; got {max_samples!r}.")
        if not isinstance(slice_by, str | None):
            raise TypeError(f"slice_by is the name of a dataset column; got {slice_by!r}.")
        self._ranks = Ranks(accelerator)
        self._slice_by, self._max_samples = slice_by, max_samples
        self._notices = Notices()
        self._renderer = Renderer(tokenizer, self._notices)
        self._window = Window(max_samples)
        self._batch: Batch | None = None
        #: While set, this window gets every value too, filler and all, to compare with the trainer's own.
        self._probe: Window | None = None
        #: Dataset columns that every sample row shows.
        self._columns: Sequence[str] = ()
        #: What the measures need to know of the run; theirs to define.
        self._context: Any = None
        self._position = self._loose = 0

    mean = _reduction("mean", "The weighted mean.")
    sum = _reduction("sum", "The sum over the window.")
    min = _reduction("min", "The smallest value.")
    max = _reduction("max", "The largest value.")
    std = _reduction("std", "The standard deviation, with n - 1; weights count as repeats.")
    histogram = _reduction("histogram", "A histogram, and the quantiles p10, p50 and p90 to within 1%.")

    def samples(self, **columns: Any) -> None:
        """Add a table row for each example, or more columns to the batch's rows. ``score`` ranks them."""
        if self is not IDLE and _compiling():
            _untraced(self.samples, **columns)
        elif self._max_samples and not values.recomputing():
            batch = self._batch or self._fitted(rows.length(columns))
            self._rows(batch, *rows.checked(columns, batch))

    def track(self, loader: Iterable[T]) -> Tracked[T]:
        """Iterate over a prepared loader, leaving out the rows that only fill its last batch."""
        return Tracked(loader, self._tracking)

    def flush(self) -> Logs:
        """End the window. Every rank must call this, and gets the same result."""
        window, self._window = self._window, Window(self._max_samples)
        parcels = exchange(Parcel([window.table()], window.samples.rows()), self._ranks, self._max_samples)
        table = Table.merge(parcel.tables[0] for parcel in parcels)
        logs = summarise(table, self._notices) if self._context is None else self._context.finish(table, self._notices)
        if kept := [row for parcel in parcels for row in parcel.rows]:
            logs.samples = self._renderer.table(final(kept, self._max_samples))
        return logs

    def _follower(self, loader: Any, dataset: Any = None) -> Follower:
        pad_token_id = getattr(self._renderer.tokenizer, "pad_token_id", None)
        return Follower(loader, self._ranks, self._notices, pad_token_id, dataset)

    def _tracking(self, loader: Iterable[T]) -> Iterator[T]:
        follower = self._follower(loader)
        # A pass into an empty window numbers its rows from 0, and so draws the same ones as the last such pass.
        follower.position = self._position if self._window.samples else 0
        with self._current(), self._in(None):
            for data, self._batch in follower():
                self._position = follower.position
                yield data

    @contextmanager
    def _current(self) -> Iterator[None]:
        _active.append(self)
        try:
            yield
        finally:
            del _active[len(_active) - 1 - _active[::-1].index(self)]

    def _in(self, batch: Batch | None) -> InBatch:
        return InBatch(self, batch)

    def _rows(self, batch: Batch, columns: Mapping[str, Any], scores: Tensor | None = None) -> Chunk | None:
        if not self._max_samples or not batch.real:
            return None
        chunk = self._window.samples.chunk(batch.ids, batch.real, columns)
        passed = {name: batch.column(name) for name in self._columns if name not in chunk.columns}
        chunk.columns |= {**columns, **{name: column for name, column in passed.items() if name not in columns}}
        if scores is not None and chunk.unit_size == 1:
            chunk.scores = scores
        return chunk

    def _own(
        self, reduction: str, key: str, numbers: Tensor, weights: Tensor | None = None, sliced: bool = True
    ) -> None:
        """For the measures, whose tensors are detached, never changed, alike in shape, and masked where padded."""
        batch, window = self._batch, self._window
        if batch is None or batch.plain is None or not (self._slice_by is self._probe is None):
            sliced = sliced and reduction in ("mean", "std")  # a slice of every extreme is too much to read
            return self._record(reduction, key, numbers, None, weights, slice_by=None if sliced else _WHOLE)
        if window.reductions.get(key) != reduction:
            window.declare(key, reduction)
        if numbers.ndim > 1:
            numbers, weights = numbers.flatten(), None if weights is None else weights.flatten()
        window.add(key, numbers, weights)

    def _fitted(self, size: int) -> Batch:
        """The batch in hand as ``size`` examples: itself, each example as a group, or else examples of their own."""
        batch = self._batch
        if batch is not None and batch.size and size % batch.size == 0:
            return batch.repeated(size // batch.size)
        if batch is None:
            self._check_untracked()
        elif batch.real < batch.size:
            self._notices.warn("filler", f"cannot tell which of {size} values are filler in a batch of {batch.size}.")
        # Rows that no batch accounts for are numbered by rank.
        self._loose += size
        return Batch.of(size, (self._ranks.index + 1 << RANK_BIT) + self._loose - size)

    def _record(
        self,
        reduction: str,
        key: str,
        value: Any,
        mask: Any = None,
        weight: Any = None,
        per_example: bool = True,
        slice_by: SliceBy = None,
    ) -> None:
        window = self._window
        if window.reductions.get(key) != reduction:
            window.declare(key, reduction)
        if value is None or values.recomputing():
            return
        batch = self._batch if per_example else None
        if self._batch is None and per_example:
            self._check_untracked()
        if type(value) in (float, int, bool) and mask is weight is slice_by is None:
            share = 1 if batch is None else self._scalar_weight(reduction, key, batch, False)
            window.add_numbers(key, (value,), share)
            return

        numbers, weights = values.weighed(key, value, mask, weight)
        if batch is not None and numbers.ndim == 0:
            share = self._scalar_weight(reduction, key, batch, weight is not None)
            scaled = torch.full((), share, dtype=torch.int64, device=numbers.device)
            weights, batch = scaled if weights is None else weights * scaled, None
        elif batch is not None and not values.check_shape(key, numbers, batch):
            batch = None
        slices = None
        if slice_by is not _WHOLE and (slice_by is not None or (self._slice_by is not None and batch is not None)):
            slices = self._slices(reduction, key, numbers, batch, slice_by)
        flat = owned(numbers)
        if self._probe is not None:
            self._probe.reductions[key] = reduction
            unmasked = weights if batch is None else values.without_filler(numbers, weights, batch, batch.size)
            self._probe.add(key, flat, None if unmasked is None else owned(unmasked))
        if batch is not None:
            weights = values.without_filler(numbers, weights, batch, batch.real)
        window.add(key, flat, None if weights is None else owned(weights), slices)

    def _scalar_weight(self, reduction: str, key: str, batch: Batch, weighted: bool) -> int:
        """A scalar stands for its whole batch, so filler cannot be taken out of it."""
        averaged = reduction not in ("sum", "min", "max")
        if averaged or 0 < batch.real < batch.size:
            self._window.reweighted.add(key)
        return batch.real if averaged and not weighted else int(batch.real > 0)

    def _slices(self, reduction: str, key: str, numbers: Tensor, batch: Batch | None, slice_by: SliceBy) -> Any:
        if slice_by is None and reduction in SKETCHED:
            return None
        if reduction in SKETCHED or numbers.ndim == 0:
            raise ValueError(f"{key!r}: slice_by needs a value for each example, and does not go with histogram().")
        return values.sliced(key, numbers, batch, slice_by or self._slice_by)

    def _check_untracked(self) -> None:
        state = getattr(self._ranks.accelerator, "gradient_state", None)
        if self._ranks.shards > 1 and state is not None and state.end_of_dataloader and state.remainder > 0:
            self._notices.warn(
                "untracked",
                "the loader's last batch is filled up with repeated rows, and they are being counted. "
                "Iterate over recorder.track(loader), or pass per_example=False for a value that is not per example.",
            )


class _Idle(Recorder):
    """What ``current()`` gives when nothing is listening."""

    def __init__(self) -> None:
        self._max_samples = 0

    def _tracking(self, loader: Iterable[T]) -> Iterator[T]:
        return iter(loader)

    def flush(self) -> Logs:
        return Logs()


IDLE = _Idle()
# Not a context variable: DataParallel's threads and async reward functions must see it too.
_active: list[Recorder] = [IDLE]


def current() -> Recorder:
    """The running trainer's recorder, or the one inside ``track()``, or else one that does nothing."""
    return _active[-1]


def listening() -> Recorder | None:
    return _active[-1] if len(_active) > 1 else None
