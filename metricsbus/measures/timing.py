"""Where a step's time goes, from the timing of every rank."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from metricsbus.measures.declared import Metric
from metricsbus.observations.timing import APART, FUNCTION, MICROBATCH, PARTS, SYNC, Timing

#: These parts are logged even when they take no time, so that the parts always add up in the same way.
_ALWAYS = ("data", "generate", "reward", "forward", "backward", "optimizer", "other")

#: For the dashboard.
METRICS = (
    Metric("time/step", Timing, chart="Throughput"),
    *(Metric(f"time/{part}", Timing, chart="Throughput: parts of a step") for part in (*PARTS, "other")),
    Metric("time/rewards/{}", Timing, chart="Throughput"),
    Metric("time/wait", Timing, chart="Throughput"),
    Metric("throughput/tokens_per_second", Timing, chart="Throughput"),
    Metric("throughput/token_imbalance", Timing, chart="Throughput"),
)


def throughput(timings: Sequence[Timing]) -> dict[str, float]:
    tokens, seconds = [timing.tokens for timing in timings], max(timing.within(MICROBATCH) for timing in timings)
    if not sum(tokens) or not seconds:
        return {}
    imbalance = max(tokens) / fmean(tokens)
    return {"throughput/tokens_per_second": sum(tokens) / seconds, "throughput/token_imbalance": imbalance}


def step_time(by_rank: Mapping[int, Timing]) -> dict[str, float]:
    """Seconds per optimizer step, as the slowest rank spent them."""
    work = {rank: _own_work(timing) for rank, timing in by_rank.items()}
    slowest = max(work, key=work.__getitem__)
    timing = by_rank[slowest]
    if not timing.steps:
        return {}
    seconds: dict[str, float] = defaultdict(float, dict.fromkeys(("step", *_ALWAYS), 0.0))
    for spans, spent in timing.seconds.items():
        if apart := [span for span in spans if span in APART]:
            seconds[apart[0]] += spent
            continue
        part = next((span for span in reversed(spans) if span in PARTS), "other")
        for name in ("step", part, *[span for span in spans if span.startswith(FUNCTION)][:1]):
            seconds[name] += spent
    for name, spent in timing.beside.items():
        seconds[name] += spent
    if len(work) > 1:
        seconds["wait"] = work[slowest] - fmean(own for rank, own in work.items() if rank != slowest)
    logs = {f"time/{name}": spent / timing.steps for name, spent in seconds.items()}
    return logs | {"time/slowest_rank": float(slowest)} if len(work) > 1 else logs


def _own_work(timing: Timing) -> float:
    """The time in which a rank cannot be waiting for others. In the backward pass it waits for their gradients."""
    shared = {SYNC, "backward", *APART}
    return sum(seconds for spans, seconds in timing.seconds.items() if shared.isdisjoint(spans))
