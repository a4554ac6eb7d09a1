"""Records what goes into each batch of a ``DataLoader``, without fetching anything a second time."""

import pickle
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from metricsbus.common.swapping import swapped

#: Accelerate fetches one batch ahead. Anything older belongs to a pass that nobody followed.
_MAX_UNCLAIMED = 8


class Fetched(NamedTuple):
    #: The batch before it was sent to the device.
    on_host: Any = None
    #: The rows that the collator was given, and their numbers in the dataset.
    rows: Sequence[Any] | None = None
    indices: Sequence[int] | None = None


class LoaderHooks:
    def __init__(self, loader: Any, skipped: int, needs_rows: bool, wanted: Collection[str]) -> None:
        """``wanted`` are columns to bring back from workers even if they are large."""
        self._loader, self._skipped, self._needs_rows, self._wanted = loader, skipped, needs_rows, wanted
        self._iterator: _Iterator | None = None

    @contextmanager
    def starting(self) -> Iterator[None]:
        """torch's iterator copies what it needs from the loader, so the loader is changed for this block only."""
        if not isinstance(self._loader, DataLoader):
            yield
            return
        if isinstance(live := getattr(self._loader, "_iterator", None), _Iterator):
            self._iterator = live  # persistent workers keep their first iterator
        with swapped(vars(self._loader), _get_iterator=self._start):
            yield

    def next(self) -> Fetched:
        return self._iterator.fetched.popleft() if self._iterator is not None and self._iterator.fetched else Fetched()

    def _start(self) -> "_Iterator":
        loader, sampler = self._loader, None
        batched = loader.batch_sampler is not None
        in_order = not loader.num_workers or getattr(loader, "in_order", True)
        with ExitStack() as stack:
            if batched and in_order and not isinstance(loader.dataset, IterableDataset):
                sampler = _Sampler(loader.batch_sampler)
                stack.enter_context(swapped(vars(loader), batch_sampler=sampler))
            if carries := batched and (self._needs_rows or sampler is None):
                stack.enter_context(swapped(vars(loader), collate_fn=_Carrying(loader.collate_fn, self._wanted)))
            self._iterator = _Iterator(type(loader)._get_iterator(loader), sampler, carries, self._skipped)  # noqa: SLF001
        return self._iterator


class _Sampler:
    """A batch sampler that also notes the row numbers it hands out."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.handed_out: deque[list[int]] = deque()

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.handed_out.clear()
        return map(self._note, self._sampler)

    def _note(self, indices: Any) -> Any:
        self.handed_out.append(list(indices))
        return indices


class _Carrying:
    """A collator that returns its rows beside the batch, so that they come back even from a worker."""

    def __init__(self, collate: Callable[[Any], Any], wanted: Collection[str]) -> None:
        self._collate, self._wanted = collate, wanted

    def __call__(self, rows: Any) -> dict[str, Any]:
        # Copies, since a collator may pop the fields of its rows.
        copies: Any = [dict(row) if isinstance(row, Mapping) else None for row in rows] if type(rows) is list else None
        if copies is not None and get_worker_info() is not None:
            copies = self._pickled(copies)
        return {"batch": self._collate(rows), "rows": copies}

    def _pickled(self, rows: list[Any]) -> bytes | None:
        def is_light(value: Any) -> bool:
            return not getattr(value, "ndim", 0) and not hasattr(value, "getpixel")

        light = [row and {name: x for name, x in row.items() if name in self._wanted or is_light(x)} for row in rows]
        with suppress(Exception):  # a row may hold anything
            return pickle.dumps(light)
        return None


class _Iterator:
    def __init__(self, iterator: Any, sampler: _Sampler | None, carries: bool, skipped: int) -> None:
        self._inner, self._sampler, self._carries, self._skipped = iterator, sampler, carries, skipped
        self.fetched: deque[Fetched] = deque(maxlen=_MAX_UNCLAIMED)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_inner"), name)

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> Any:
        batch, rows = next(self._inner), None
        if self._carries:
            batch, rows = batch["batch"], batch["rows"]
        indices = self._sampler.handed_out.popleft() if self._sampler is not None and self._sampler.handed_out else None
        self._skipped -= 1
        if self._skipped < 0:
            self.fetched.append(Fetched(batch, pickle.loads(rows) if isinstance(rows, bytes) else rows, indices))
        return batch

    def _reset(self, *args: Any, **kwargs: Any) -> None:
        """A loader with persistent workers calls this for each further pass."""
        self.fetched.clear()
        self._inner._reset(*args, **kwargs)  # noqa: SLF001
