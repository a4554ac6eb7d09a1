"""The user's front to a window: local calls during it, and one exchange at its end."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from metricsbus.collecting.collector import Collector, Setup
from metricsbus.common.notices import Notices
from metricsbus.measures.declared import finish
from metricsbus.recording import alignment, user_rows, values
from metricsbus.recording.exchange import Parcel, Ranks, exchange
from metricsbus.recording.loader import Follower, Tracked
from metricsbus.recording.logs import Logs
from metricsbus.recording.render import Renderer
from metricsbus.recording.rows import RESERVED
from metricsbus.recording.samples import final
from metricsbus.recording.statistics import Table
from metricsbus.recording.values import backward_pass, owned
from metricsbus.recording.window import SliceBy, Stat
from metricsbus.text import keys

T = TypeVar("T")

_compiling = torch.compiler.is_dynamo_compiling


# As torch.compiler.disable, without importing the compiler.
@torch._disable_dynamo  # noqa: SLF001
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
        collector = self._collectors[-1]
        window, batch = collector.window, collector.batch
        if type(key) is not str or window.reductions.get(key) != name:
            keys.check_users_key(key)
            window.declare(key, name)
        # The usual call: one tensor with a value for each example, and nothing to leave out.
        if (
            type(value) is Tensor
            and mask is weight is slice_by is window.slice_by is None
            and batch is not None
            and value.shape == batch.plain
            and value.dtype in _PLAIN_TYPES
            and backward_pass() == -1
        ):
            window.add_copy(key, value)
        else:
            self._record(collector, name, key, value, mask, weight, per_example, slice_by)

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
        check_table_arguments(max_samples, slice_by)
        if accelerator is not None and not hasattr(accelerator, "num_processes"):
            raise TypeError(
                f"accelerator is an Accelerator, or None; got {accelerator!r}. The other arguments are keywords."
            )
        if tokenizer is not None and not hasattr(tokenizer, "decode"):
            raise TypeError(f"tokenizer is an object with decode(); got {tokenizer!r}.")
        setup = Setup(Ranks(accelerator), Notices(), slice_by, max_samples)
        #: The last of these takes the values. A trainer's evaluation puts one of its own on top.
        self._collectors = [Collector(setup)]
        self._renderer = Renderer(tokenizer, setup.notices)
        self._loader_state = getattr(accelerator, "gradient_state", None)
        self._position = 0

    mean = _reduction("mean", "The weighted mean.")
    sum = _reduction("sum", "The sum over the window.")
    min = _reduction("min", "The smallest value.")
    max = _reduction("max", "The largest value.")
    std = _reduction("std", "The standard deviation, with n - 1; weights count as repeats.")
    histogram = _reduction("histogram", "A histogram, and the quantiles p10, p50 and p90 to within 1%.")

    def samples(self, **columns: Any) -> None:
        """Add a table row for each example, or more columns to the batch's rows. ``score`` ranks them."""
        if self is IDLE:
            return
        if _compiling():
            return _untraced(self.samples, **columns)
        if taken := [name for name in columns if name in RESERVED]:
            raise ValueError(f"samples(): a row has its own {taken[0]!r}; give that column another name.")
        collector = self._collectors[-1]
        if collector.wants_rows and not values.recomputing():
            if collector.batch is None:
                self._warn_if_untracked(collector)
            batch = collector.batch or collector.unbatched(user_rows.length(columns))
            collector.add_rows(user_rows.user_rows(columns, batch), batch)

    def track(self, loader: Iterable[T]) -> Tracked[T]:
        """Iterate over a prepared loader, leaving out the rows that only fill its last batch."""
        return Tracked(loader, iter if self is IDLE else self._tracking)

    def flush(self) -> Logs:
        """End the window. Every rank must call this, and gets the same result."""
        if self is IDLE:
            return Logs()
        collector = self._collectors[-1]
        collector.observe_fallbacks()
        collector.samples.add(collector.rows.end_call(0, rollout_goes_on=True))
        setup, rows = (
            collector.setup,
            self._renderer.redacted(collector.samples.end_window(spare=collector.setup.ranks.count > 1)),
        )
        parcels = exchange(Parcel([collector.end_window().table()], rows), setup.ranks, setup.max_samples)
        logs = finish(Table.merge(parcel.tables[0] for parcel in parcels), setup.diagnostics, setup.notices)
        kept = final([row for parcel in parcels for row in parcel.rows], setup.max_samples)
        logs.samples = [row.cells for row in self._renderer.finished(kept)]
        return logs

    def _tracking(self, loader: Iterable[T]) -> Iterator[T]:
        collector, pad_token_id = self._collectors[-1], getattr(self._renderer.decoder.tokenizer, "pad_token_id", None)
        setup = collector.setup
        follower = Follower(loader, setup.ranks, setup.notices, pad_token_id, wanted=[setup.slice_by or ""])
        # A pass into an empty window numbers its rows from 0, and so draws the same ones as the last such pass.
        follower.position = self._position if collector.rows or collector.samples else 0
        with made_current(self, self._collectors), collector.about(None):
            for data, collector.batch in follower():
                self._position = follower.position
                yield data
                collector.observe_fallbacks()
                collector.samples.add(collector.rows.end_microbatch(0))

    def _record(
        self,
        collector: Collector,
        reduction: str,
        key: str,
        value: Any,
        mask: Any,
        weight: Any,
        per_example: bool,
        slice_by: SliceBy,
    ) -> None:
        if value is None or values.recomputing():
            return
        batch = collector.batch if per_example else None
        if batch is None and per_example:
            self._warn_if_untracked(collector)
        if type(value) in (float, int, bool) and mask is weight is slice_by is None:
            collector.window.add_number(key, reduction, value, batch)
            return
        numbers, weights = values.weighed(key, value, mask, weight)
        if batch is not None and numbers.ndim and not alignment.check_shape(key, numbers, batch):
            batch = None
        if batch is not None and not numbers.ndim and weight is None and weights is not None:
            weights = weights * batch.real if reduction not in ("sum", "min", "max") else weights  # only a mask
        weights = None if weights is None else owned(weights)
        collector.window.add(Stat(key, reduction, owned(numbers), weights, batch, slice_by))

    def _warn_if_untracked(self, collector: Collector) -> None:
        state = self._loader_state
        if collector.setup.ranks.shards > 1 and state is not None and state.end_of_dataloader and state.remainder > 0:
            collector.setup.notices.warn(
                "untracked",
                "the loader's last batch is filled up with repeated rows, and they are being counted. "
                "Iterate over recorder.track(loader), or pass per_example=False for a value that is not per example.",
            )


class TrainerRecorder(Recorder):
    """The front to collectors that a bus owns. Every batch is tracked, so a value outside one is not filler."""

    def __init__(self, collectors: list[Collector], renderer: Renderer) -> None:
        self._collectors, self._renderer = collectors, renderer
        self._loader_state, self._position = None, 0

    def flush(self) -> Logs:
        raise RuntimeError("a trainer's recorder is flushed by its MetricsBus, at each log; do not call flush().")


def check_table_arguments(max_samples: Any, slice_by: Any) -> None:
    if isinstance(max_samples, bool) or not isinstance(max_samples, int) or max_samples < 0:
        raise ValueError(f"max_samples is a whole number, and 0 turns tables off; got {max_samples!r}.")
    if not isinstance(slice_by, str | None):
        raise TypeError(f"slice_by is the name of a dataset column; got {slice_by!r}.")


class _Current(NamedTuple):
    recorder: Recorder
    collectors: list[Collector]


#: What ``current()`` gives when nothing records. It does nothing.
IDLE = Recorder.__new__(Recorder)
# Not a context variable: DataParallel's threads and async reward functions must see it too.
_stack = [_Current(IDLE, [])]


def current() -> Recorder:
    """The running trainer's recorder, or the one inside ``track()``, or else one that does nothing."""
    return _stack[-1].recorder


def current_collector() -> Collector | None:
    """The collector behind ``current()``."""
    collectors = _stack[-1].collectors
    return collectors[-1] if collectors else None


@contextmanager
def made_current(recorder: Recorder, collectors: list[Collector]) -> Iterator[None]:
    _stack.append(entry := _Current(recorder, collectors))
    try:
        yield
    finally:
        # Not always the last: a generator that is dropped part-way may be closed at any time.
        _stack[:] = [one for one in _stack if one is not entry]
