import json
import math
import random
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from metricsbus import Recorder
from metricsbus.common.notices import Notices
from metricsbus.observations.batch import Batch
from metricsbus.recording import exchange, sample_buffer, samples, window
from metricsbus.recording.logs import summarise
from metricsbus.recording.render import Renderer
from metricsbus.recording.statistics import Table
from tests.support.runs import collector_of

seeded = settings(max_examples=60, derandomize=True, deadline=None)
magnitudes = st.floats(1e-6, 1e6)
numbers = magnitudes | magnitudes.map(lambda x: -x) | st.sampled_from([0.0, math.nan, math.inf])


def cut(items, rng):
    """The items in a random order, in random parts."""
    items = rng.sample(items, len(items))
    ends = sorted(rng.choices(range(len(items) + 1), k=rng.randint(0, 5)))
    return [items[a:b] for a, b in zip([0, *ends], [*ends, len(items)], strict=True)]


def travelled(table, rng):
    """Sent between ranks, or through a checkpoint."""
    if rng.random() < 0.5:
        return Table.from_json(json.loads(json.dumps(table.to_json(), allow_nan=False)))
    return exchange.unpack([exchange.pack(exchange.Parcel([table]))])[0].tables[0]


@seeded
@given(st.lists(st.tuples(numbers, st.integers(0, 3), st.sampled_from("ab")), min_size=1, max_size=40), st.integers())
def test_any_split_order_and_merge_gives_the_exact_result(rows, seed):
    rng, tables = random.Random(seed), []
    with mock.patch.object(window, "MAX_HELD", rng.choice([1, 3_000, 2**20])):
        for rank in cut(rows, rng):
            metrics = Recorder()
            for batch in filter(None, cut(rank, rng)):
                values, weights, labels = zip(*batch, strict=True)
                values = torch.tensor(values, dtype=torch.float64)
                for name in ("mean", "sum", "min", "max", "std"):
                    getattr(metrics, name)(name, values, weight=weights, slice_by={"s": labels})
                metrics.histogram("h", values, weight=weights)
            tables.append(collector_of(metrics).window.table())
    while len(tables) > 1:
        rng.shuffle(tables)
        some = rng.randint(2, len(tables))
        tables = [Table.merge(travelled(table, rng) for table in tables[:some]), *tables[some:]]
    logs = summarise(tables[0], Notices())

    for suffix, labels in (("", "ab"), ("/by_s/a", "a")):
        kept = [Fraction(x) for x, weight, label in rows if math.isfinite(x) and label in labels for _ in range(weight)]
        expected = {}
        if kept:
            mean = sum(kept) / len(kept)
            expected |= {"mean": mean, "sum": sum(kept), "min": min(kept), "max": max(kept)}
        if len(kept) > 1:
            expected["std"] = math.sqrt(sum((x - mean) ** 2 for x in kept) / (len(kept) - 1))
        found = {name: logs[name + suffix] for name in ("mean", "sum", "min", "max", "std") if name + suffix in logs}
        rounding = 1e-14 * float(sum(map(abs, kept)))  # where the terms cancel
        assert found == pytest.approx({k: float(v) for k, v in expected.items()}, 1e-9, rounding)
    assert logs.get("nonfinite/mean", 0) == sum(weight > 0 and not math.isfinite(x) for x, weight, _ in rows)
    if finite := [x for x, weight, _ in rows if math.isfinite(x) for _ in range(weight)]:
        for name, share in (("p10", 0.1), ("p50", 0.5), ("p90", 0.9)):
            assert logs[f"h/{name}"] == pytest.approx(np.quantile(finite, share, method="inverted_cdf"), rel=0.010001)
        edges, counts = logs.histograms["h"].values()
        assert sum(counts) == len(finite) and np.all(np.diff(edges) > 0) and len(edges) == len(counts) + 1 <= 65


def test_hundreds_of_ranks_merge_to_the_exact_result():
    generator = torch.Generator().manual_seed(0)
    values, tables = 1 + 1e-4 * torch.rand(300, 3, dtype=torch.float64, generator=generator), []
    for rank, own in enumerate(values):
        metrics = Recorder()
        metrics.std("std", own)
        metrics.sum("rows", torch.ones(3), slice_by={"s": [f"{299 - rank:03}"] * 3})
        tables.append(collector_of(metrics).window.table())
    merged = Table.merge(tables)
    assert merged.state("std").value("std") == pytest.approx(values.std().item(), rel=1e-9)
    rows = {value: state.total for (key, _, value), state in merged.by_name().items() if key == "rows"}
    assert rows == {"": 900, "other": 3 * (300 - 64)} | {f"{number:03}": 3 for number in range(64)}
    assert merged.overflowed == {"s"}


@seeded
@given(st.lists(st.integers(-5, 5), min_size=1, max_size=60), st.integers(1, 12), st.integers())
def test_the_same_rows_are_chosen_however_they_arrive(scores, limit, seed):
    def chosen(ranks):
        rows = []
        for batches in ranks:
            metrics = Recorder(max_samples=limit)
            for ids in filter(None, batches):
                with collector_of(metrics).about(Batch(ids, len(ids))):
                    metrics.samples(number=ids, score=torch.tensor([scores[ident] for ident in ids]))
            collector = collector_of(metrics)
            collector.samples.add(collector.rows.end_call(0))
            rows += Renderer(None, Notices()).redacted(collector.samples.end_window())
        return [row.cells["number"] for row in samples.final(rows, limit)]

    rng, ids = random.Random(seed), list(range(len(scores)))
    whole = chosen([[ids]])
    with mock.patch.object(sample_buffer, "MAX_BATCHES", rng.choice([1, 2, 64])):
        assert chosen([cut(rank, rng) for rank in cut(ids, rng)]) == whole
    assert len(whole) == min(limit, len(ids)) and whole == sorted(whole)
    assert limit == 1 or {min(scores), max(scores)} <= {scores[ident] for ident in whole}
