"""The recorder alone."""

import gc
import resource
import tracemalloc

import torch
from accelerate import Accelerator
from torchmetrics import MeanMetric

from metricsbus import Recorder
from metricsbus.common.notices import Notices
from metricsbus.recording import exchange
from metricsbus.recording.logs import summarise
from metricsbus.recording.statistics import Table
from tests.benchmarks.timing import alternate, seconds
from tests.support.counting import counting
from tests.support.runs import collector_of

KEYS = [f"metric_{number}" for number in range(16)]


def per_microbatch():
    """Seconds a microbatch for 16 metrics of 8 examples, flushed every 32. Runs on each rank."""
    accelerator = Accelerator(cpu=True)
    values = [torch.rand(8) for _ in KEYS]
    batches, metrics, means = [{"x": values[0]}] * 32, Recorder(accelerator), [MeanMetric() for _ in KEYS]

    def ours():
        for _ in metrics.track(batches):
            for key, value in zip(KEYS, values, strict=True):
                metrics.mean(key, value)
        metrics.flush()

    def gathered():
        for _ in batches:
            for value in values:
                accelerator.gather_for_metrics(value).mean().item()

    def torchmetrics():
        for _ in batches:
            for mean, value in zip(means, values, strict=True):
                mean.update(value)
        for mean in means:
            mean.compute().item()
            mean.reset()

    def timed(window, times):
        return lambda: seconds(lambda: [window() for _ in range(times)]) / (times * 32)

    # Each side's turn lasts about half a second.
    return alternate(
        {"ours": timed(ours, 80), "gathered": timed(gathered, 2), "torchmetrics": timed(torchmetrics, 6)}, 15
    )


def counts():
    """Collectives and device reads while recording, and collectives in a log of 200 keys and a table."""
    metrics = Recorder(Accelerator(cpu=True))
    with counting() as recording:
        for x in metrics.track([torch.rand(8)] * 32):
            for number in range(200):
                metrics.mean(f"metric_{number}", x)
            metrics.samples(prompt="text", score=x)
    with counting() as logging:
        metrics.flush()
    return recording["collectives"] + recording["reads"], logging["collectives"]


def merging():
    """Seconds from the bytes of each simulated rank to the logged values of 200 keys."""
    bodies = []
    for _ in range(1024):
        metrics = Recorder()
        for number, values in enumerate(torch.rand(200, 4)):
            metrics.mean(f"metric_{number}", values)
        bodies.append(exchange.pack(exchange.Parcel([collector_of(metrics).window.table()])))

    def merge(ranks):
        return summarise(Table.merge(parcel.tables[0] for parcel in exchange.unpack(bodies[:ranks])), Notices())

    return alternate({ranks: lambda ranks=ranks: seconds(lambda: merge(ranks)) for ranks in (128, 1024)}, 15)


def window_memory(microbatches):
    """The most bytes that a window holds: Python's objects, and the storage of the tensors alive."""
    metrics, x, peak = Recorder(), torch.rand(8), 0
    gc.collect()
    gc.freeze()
    tracemalloc.start()
    for number, _ in enumerate(metrics.track(x for _ in range(microbatches))):
        for key in KEYS[:4]:
            metrics.mean(key, x)
        metrics.histogram("spread", x)
        metrics.samples(prompt="text", score=x)
        if number % 97 == 0:
            tensors = (item for item in gc.get_objects() if type(item) is torch.Tensor)
            peak = max(peak, sum(tensor.untyped_storage().nbytes() for tensor in tensors))
    peak += tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def histograms(keys):
    """Seconds for a window of 32 microbatches with this many histogram keys, and the MiB that it adds."""
    metrics, x = Recorder(), torch.randn(8)

    def window(keys):
        for _ in metrics.track([x] * 32):
            for number in range(keys):
                metrics.histogram(f"spread_{number}", x)
        metrics.flush()

    window(1)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    spent = min(seconds(lambda: window(keys)) for _ in range(3))
    return spent, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**10
