"""A check for your own metrics: do they stay the same when the batches and ranks change?"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from metricsbus.collecting.collector import Collector, Setup
from metricsbus.collecting.recorder import Recorder, TrainerRecorder
from metricsbus.common.notices import Notices
from metricsbus.measures.declared import finish
from metricsbus.recording.exchange import Ranks
from metricsbus.recording.render import Renderer
from metricsbus.recording.statistics import Table

__all__ = ["assert_split_invariant"]


def assert_split_invariant(
    record: Callable[[Recorder, Any], object],
    examples: Sequence[Any],
    *,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    batch_sizes: Sequence[int] = (1, 2, 3, 5),
    ranks: Sequence[int] = (1, 2, 3),
    rel_tol: float = 1e-5,
) -> dict[str, float]:
    """Run ``record(metrics, batch)`` over ``examples`` in one batch, and then in each split, filler included.

    The ranks are simulated in this process. Gives the logged values, or raises an ``AssertionError`` that names
    each key whose value changed.
    """
    if len(examples) < 2 or min(*batch_sizes, *ranks, 1) < 1 or not (batch_sizes and ranks):
        raise ValueError("give at least two examples, and batch sizes and rank counts of 1 or more.")
    expected = _logs(record, examples, collate_fn, len(examples), 1)
    if not expected:
        raise AssertionError("the function recorded nothing, so there is nothing to compare.")
    changed: dict[str, str] = {}
    for count in ranks:
        for size in batch_sizes:
            found = _logs(record, examples, collate_fn, size, count)
            for key in sorted(expected.keys() | found.keys()):
                one, other = expected.get(key, math.nan), found.get(key, math.nan)
                if not math.isclose(one, other, rel_tol=rel_tol, abs_tol=rel_tol * 1e-3):
                    split = f"in batches of {size} on {count} rank{'s' * (count > 1)}"
                    changed.setdefault(key, f"  {key}: {one:.6g} in one batch, {other:.6g} {split}")
    if changed:
        raise AssertionError(
            "these keys depend on how the examples are split:\n"
            + "\n".join(changed.values())
            + "\nRecord a value for each example or token, with its mask, and let the recorder reduce it."
        )
    return expected


def _logs(record: Any, examples: Sequence[Any], collate_fn: Any, size: int, count: int) -> dict[str, float]:
    tables = []
    for rank in range(count):
        ranks, notices = Ranks(), Notices()
        ranks.count, ranks.shard, ranks.shards = 1, rank, count
        collector = Collector(Setup(ranks, notices))
        recorder = TrainerRecorder([collector], Renderer(None, notices))
        batches: Any = BatchSampler(SequentialSampler(examples), size, drop_last=False)
        batches = BatchSamplerShard(batches, count, rank) if count > 1 else batches
        dataset: Any = examples
        loader = _Shard(dataset, batch_sampler=batches, collate_fn=collate_fn, generator=torch.Generator())
        for batch in recorder.track(loader):
            record(recorder, batch)
        tables.append(collector.window.table())
    return dict(finish(Table.merge(tables), frozenset(), Notices()))


class _Shard(DataLoader):
    """Marks its last batch as Accelerate's loaders do."""

    remainder = -1
    end_of_dataloader = False

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        for number, batch in enumerate(super().__iter__(), 1):
            self.end_of_dataloader = number == len(self)
            yield batch
