"""Every figure is a ratio of medians from one run, in which the two sides take turns."""

import statistics
import time

import torch.distributed as dist


def seconds(function):
    if dist.is_initialized():
        dist.barrier()
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def alternate(sides, rounds):
    """The median of what each side returns. A first round warms up, and the order flips each round."""
    results = {name: [] for name in sides}
    for number in range(rounds + 1):
        for name in list(sides)[:: 1 if number % 2 else -1]:
            results[name].append(sides[name]())
    return {name: statistics.median(values[1:]) for name, values in results.items()}
