"""Follows a data loader, and describes each batch as it is fetched."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, IterableDatasetShard, SkipBatchSampler

from metricsbus.common.notices import Notices
from metricsbus.common.swapping import swapped
from metricsbus.observations.batch import RANK_BIT, SEQUENCE_BIT, Batch, count_rows
from metricsbus.observations.columns import Columns, Source
from metricsbus.recording.exchange import Ranks
from metricsbus.recording.loader_hooks import Fetched, LoaderHooks
from metricsbus.tensors.devices import send_layout
from metricsbus.tensors.layout import BOUNDARY_FIELDS, SequenceLayout

T = TypeVar("T")


class Tracked(Generic[T]):
    """A loader, iterated through ``passes``; its length and attributes are the loader's."""

    def __init__(self, loader: Any, passes: Callable[[Any], Iterator[T]]) -> None:
        self._loader, self._passes = loader, passes

    def __iter__(self) -> Iterator[T]:
        return self._passes(self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that ``isinstance`` says what it says of the loader."""
        return self._loader.__class__


def untracked(loader: Any) -> Any:
    return vars(loader)["_loader"] if type(loader) is Tracked else loader


class Follower:
    """One pass over one loader. The batches go through untouched."""

    def __init__(
        self,
        loader: Any,
        ranks: Ranks,
        notices: Notices,
        pad_token_id: int | None = None,
        dataset: Any = None,
        wanted: Collection[str] = (),
    ) -> None:
        """``dataset`` is the loader's own before columns were dropped from it. ``wanted`` columns will be read."""
        self.loader, self.ranks, self.notices, self.pad_token_id = loader, ranks, notices, pad_token_id
        #: Rows dealt to all ranks so far.
        self.position = 0
        self._base = getattr(loader, "base_dataloader", loader)
        self._dispatched = isinstance(loader, DataLoaderDispatcher) and ranks.count > 1
        loaded = getattr(self._base, "dataset", None)
        self._source = Source(loaded if dataset is None else dataset)
        self._shard = loaded if isinstance(loaded, IterableDatasetShard) else None
        for sampler in (getattr(self._base, "sampler", None), getattr(self._base, "batch_sampler", None)):
            while isinstance(sampler, SkipBatchSampler):
                sampler = sampler.batch_sampler
            if isinstance(sampler, BatchSamplerShard):
                self._shard = sampler
        self._counted: _Counted | None = None
        skipped = getattr(loader, "skip_batches", 0)
        self._hooks = LoaderHooks(None if self._dispatched else self._base, skipped, not self._source.arrow, wanted)

    def __call__(self, iterator: Iterator[Any] | None = None) -> Iterator[tuple[Any, Batch | None]]:
        """``iterator`` is one over the loader that has not been started."""
        with ExitStack() as stack:
            stack.enter_context(self._hooks.starting())
            if isinstance(self._shard, IterableDatasetShard) and not self._base.num_workers:
                self._counted = _Counted(self._shard.dataset)
                stack.enter_context(swapped(vars(self._shard), dataset=self._counted))
            iterator = iter(self.loader) if iterator is None else iterator
            first = [data for _, data in zip(range(1), iterator, strict=False)]
        if first:
            yield self._described(first.pop())
        yield from map(self._described, iterator)

    def _described(self, data: Any) -> tuple[Any, Batch | None]:
        try:
            return data, self._describe(data, self._hooks.next())
        except Exception as error:  # a batch may be anything
            self.notices.warn(
                "batch", f"cannot tell a batch's examples apart ({error!r}); any filler in it is counted."
            )
            return data, None

    def _layout(self, data: Any) -> SequenceLayout | None:
        """Set if the batch is packed."""
        if isinstance(data, Mapping) and any(torch.is_tensor(data[name]) for name in BOUNDARY_FIELDS if name in data):
            try:
                layout = SequenceLayout.from_batch(data, self.pad_token_id)
                return layout if layout.packed else None
            except ValueError as error:  # a model may mean something else by these fields
                self.notices.warn("layout", f"each row of a batch counts as one example, since {error}")
        return None

    def _describe(self, sent: Any, fetched: Fetched) -> Batch | None:
        # Reading the batch on the host spares a wait for the device.
        data = sent if fetched.on_host is None else fetched.on_host
        indices, collated = fetched.indices, fetched.rows
        columns, layout = Columns(data, collated, self._source, indices), self._layout(data)
        first_axis = count_rows(data)
        size = first_axis if layout is None else len(layout)
        rows = len(indices or collated or ()) or self._expected_rows(first_axis, size)
        if size is None or not rows:
            return Batch.of(rows, self.position) if rows else None
        if isinstance(data, list | tuple) and size != rows:
            size = rows

        first = self.position + self.ranks.shard * rows
        self.position += self.ranks.shards * rows
        if self.ranks.shards > 1 and not self._dispatched and rows != self._even_rows():
            first += self.ranks.shard + 1 << RANK_BIT  # other ranks' batches have other sizes, so ids would overlap
        real = self._real_rows(rows) if getattr(self.loader, "end_of_dataloader", False) else rows
        counts = None
        if layout is not None and size != rows:
            if first_axis == rows > 1:
                counts = ((layout.positions == 0) & layout.mask).sum(1).tolist()
            elif columns.has("seq_lengths"):
                counts = [len(lengths) for lengths in columns.values("seq_lengths")]
        if layout is not None:
            layout = send_layout(
                layout, next(sent[name] for name in BOUNDARY_FIELDS if torch.is_tensor(sent.get(name))).device
            )
        paired = size == 2 * rows and counts is None and (layout is None or "completion_mask" in data)
        if size == rows or paired:
            return Batch(range(first, first + rows), real, columns, layout=layout, paired=paired)
        if counts is None or sum(counts) != size:
            if 0 < real < rows:
                self._unidentified(f"its {rows} rows became {size} examples")
            counts, real = [size], min(real, 1)
        ids = [first + row + (n << SEQUENCE_BIT) for row, count in enumerate(counts) for n in range(count)]
        origins = [row for row, count in enumerate(counts) for _ in range(count)]
        return Batch(ids, sum(counts[:real]), columns, origins, layout)

    def _expected_rows(self, first_axis: int | None, size: int | None) -> int | None:
        """The dataset rows in a batch whose making was not fetched."""
        if self._dispatched:
            return first_axis
        return (getattr(self._shard, "even_batches", self._shard is not None) and self._even_rows()) or size

    def _even_rows(self) -> int | None:
        """The rows in a full batch, if the loader has such a number."""
        size = getattr(self._base if self._shard is None else self._shard, "batch_size", None)
        return size // self.ranks.shards if size and getattr(self._shard, "split_batches", False) else size

    def _real_rows(self, rows: int) -> int:
        """How many rows of this rank's last batch are not filler."""
        shard = self._shard
        if self._dispatched:
            left = self.loader.remainder
            return rows if self.loader._drop_last or left <= 0 else self._share(left, rows)  # noqa: SLF001
        balancing: Any = getattr(shard, "batch_sampler", None)  # the Trainer's batch_rebalance repeats rows by itself
        if getattr(balancing, "has_tail", False) and balancing.remainder < balancing.dp_size * balancing.grad_accum:
            self._unidentified("its batch sampler shuffles them in")
        if shard is None or shard.num_processes == 1 or shard.drop_last or not getattr(shard, "even_batches", True):
            return rows
        if isinstance(shard, BatchSamplerShard) and shard.batch_size is None:
            left = len(shard.batch_sampler) % shard.num_processes  # batches of any size are repeated whole
            return rows if left == 0 or shard.process_index < left else 0
        length = self._length()
        if length is None:
            self._unidentified("the data has no length")
            return rows
        left = length % (rows * shard.num_processes)
        return self._share(left, rows) if left else rows

    def _share(self, left: int, rows: int) -> int:
        """This rank's part of the ``left`` real rows."""
        return min(max(left - self.ranks.shard * rows, 0), rows)

    def _length(self) -> int | None:
        if self._counted is not None:
            return self._counted.count
        shard = self._shard
        assert shard is not None
        try:
            if isinstance(shard, IterableDatasetShard):
                return len(shard.dataset)
            sampler = getattr(shard.batch_sampler, "sampler", None)
            return len(self._base.dataset if sampler is None else sampler)
        except TypeError:
            return None

    def _unidentified(self, reason: str) -> None:
        self.notices.warn(
            "filler",
            f"cannot tell which rows only fill the loader's last batch, since {reason}; they are counted. "
            "Set drop_last, or use a dataset whose length divides by the global batch.",
        )


class _Counted:
    """An iterable dataset that finds its own length by the end of a pass."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.count = dataset, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Iterator[Any]:
        for row in self._dataset:
            self.count += 1
            yield row
