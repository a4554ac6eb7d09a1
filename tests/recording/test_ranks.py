import statistics

import accelerate
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from packaging.version import Version
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from metricsbus import Recorder, SequenceLayout
from tests.support.counting import counting
from tests.support.ranks import run_ranks
from tests.support.runs import no_notices, notices

VALUES = [float(n * n % 17) + n / 10 for n in range(1, 14)]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(VALUES)


class SizedStream(Stream):
    def __len__(self):
        return len(VALUES)


def prepared(loader, **config):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**config))
    return accelerator, accelerator.prepare(loader)


def through(loader, **config):
    accelerator, loader = prepared(loader, **config)
    metrics = Recorder(accelerator)
    for x in metrics.track(loader):
        for name in ("mean", "sum", "min", "max", "std"):
            getattr(metrics, name)(name, x)
        metrics.samples(x=x)
    logs = metrics.flush()
    return dict(logs), sorted(row["x"] for row in logs.samples)


def summary(values):
    reductions = {"mean": statistics.fmean, "sum": sum, "min": min, "max": max, "std": statistics.stdev}
    return pytest.approx({name: reduce(values) for name, reduce in reductions.items()}, rel=1e-12), sorted(values)


def loaders(ranks):
    with no_notices():
        for size in (1, 2, 4, 5, 16):
            assert through(DataLoader(VALUES, size, shuffle=True)) == summary(VALUES), size
            accelerator, loader = prepared(DataLoader(VALUES, size))
            peer = torch.cat([accelerator.gather_for_metrics(x) for x in loader]).mean().item()
            assert through(DataLoader(VALUES, size))[0]["mean"] == pytest.approx(peer, rel=1e-12)
        assert through(DataLoader(VALUES, 6), split_batches=True) == summary(VALUES)
        assert through(DataLoader(VALUES, 2), even_batches=False) == summary(VALUES)
        assert through(DataLoader(VALUES, 2, drop_last=True)) == summary(VALUES[:12])
        assert through(DataLoader(VALUES, 2, num_workers=1, multiprocessing_context="fork")) == summary(VALUES)
        assert through(DataLoader(VALUES, batch_sampler=BatchSampler(range(13), 4, False))) == summary(VALUES)
        uneven = [[0], [1, 2, 3], [4, 5], [6, 7, 8, 9], [10, 11, 12]]
        for even in (False, True) if Version(accelerate.__version__) >= Version("1.16") else (False,):
            assert through(DataLoader(VALUES, batch_sampler=uneven), even_batches=even) == summary(VALUES)
        twice = [n for n in range(5) for _ in range(2)]
        assert through(DataLoader(VALUES, 4, sampler=twice)) == summary([VALUES[n] for n in twice])
        for data in (VALUES, Stream(), SizedStream()):
            for dispatch in (False, True):
                assert through(DataLoader(data, 4), dispatch_batches=dispatch) == summary(VALUES), (data, dispatch)
        assert through(DataLoader(Stream(), 6), dispatch_batches=True, split_batches=True) == summary(VALUES)
    with notices() as heard:
        logs, _ = through(
            DataLoader(Stream(), 4, num_workers=1, multiprocessing_context="fork"), dispatch_batches=False
        )
    return logs["sum"] > sum(VALUES) + 1e-9, heard


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_each_example_counts_once_with_any_loader_or_there_is_a_warning(ranks):
    for filler_counted, heard in run_ranks(ranks, loaders, ranks):
        assert filler_counted == (ranks > 1) == (len(heard) == 1)
        assert all("cannot tell which rows" in text for text in heard)


def flatten(rows):
    positions = [place for row in rows for place in range(len(row["ids"]))]
    return {
        "input_ids": torch.tensor([[t for row in rows for t in row["ids"]]]),
        "position_ids": torch.tensor([positions]),
    }


def differing():
    accelerator = Accelerator(cpu=True)
    metrics, rank, out = Recorder(accelerator, max_samples=4), accelerator.process_index, {}
    for key, value in [{"a": 1, "b": 10}, {"b": 30, "c": 5}, {}][rank].items():
        metrics.mean(key, value)
    metrics.mean("tokens", torch.full(([3, 7, 0][rank],), [1.0, 2.0, 3.0][rank]))
    out["keys"] = dict(metrics.flush())
    out["nothing"] = dict(metrics.flush())

    if rank < 2:
        (metrics.mean if rank else metrics.max)("clash", 1)
    with pytest.raises(ValueError, match=r"'clash'.*max\(\).*mean\(\)"):
        metrics.flush()

    rows = [{"ids": [n] * (1 + n % 3), "source": "ab"[n % 2]} for n in range(13)]
    for batch in metrics.track(accelerator.prepare(DataLoader(rows, 4, collate_fn=flatten))):
        lengths = SequenceLayout.from_batch(batch).lengths
        metrics.sum("tokens", torch.ones_like(batch["input_ids"]), slice_by="source")
        metrics.mean("scalar", 1.0)
        metrics.samples(length=lengths, score=SequenceLayout.from_batch(batch).mean(batch["input_ids"].float()))
    logs = metrics.flush()
    out["packed"] = (dict(logs), logs.counts["scalar"], logs.samples)

    with notices() as out["untracked"]:
        for x in accelerator.prepare(DataLoader(VALUES, 2)):
            metrics.mean("x", x)
    metrics.flush()

    for limit in (32, 1000):
        metrics = Recorder(accelerator, max_samples=limit)
        for x in metrics.track([torch.arange(4.0) + rank] * 12):
            with counting() as recording:
                for key in range(200):
                    metrics.mean(f"k{key}", x, mask=x > 0 if key % 20 == 0 else None)
                metrics.histogram("h", x)
                metrics.samples(text=list("abcd"), score=x)
            assert recording["collectives"] == recording["reads"] == 0
        with counting() as flushing:
            logs = metrics.flush()
        out[limit] = (flushing["collectives"], len(logs), len(logs.samples))
    return out


@pytest.fixture(scope="module")
def three():
    by_rank = run_ranks(3, differing)
    assert by_rank[0] == by_rank[1] == by_rank[2]
    return by_rank[0]


def test_ranks_may_record_different_keys_and_lengths(three):
    assert three["keys"] == {"a": 1, "b": 20, "c": 5, "tokens": 1.7} and three["nothing"] == {}


def test_filler_sequences_are_dropped_from_packs_and_earlier_batches_stay(three):
    logs, examples, rows = three["packed"]
    tokens = {source: sum(1 + n % 3 for n in range(13) if "ab"[n % 2] == source) for source in "ab"}
    assert logs == {"scalar": 1, "tokens": 25, **{f"tokens/by_source/{name}": n for name, n in tokens.items()}}
    assert examples == 13
    assert len(rows) == 4 and (rows[0], rows[-1]) == ({"length": 1, "score": 0}, {"length": 1, "score": 12})


def test_an_untracked_padded_batch_warns_once(three):
    assert len(three["untracked"]) == 1 and "track(loader)" in three["untracked"][0]


def test_recording_costs_no_collective_or_read_and_a_log_costs_two_collectives(three):
    assert three[32] == (2, 203, 32) and three[1000] == (2, 203, 144)
