"""Online DPO's metrics, under TRL's names. Its table has a row for each pair, and none for a single completion."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from metricsbus.measures import dpo
from metricsbus.measures.tokens import Scored, report_work
from metricsbus.recording.recorder import Recorder


@contextmanager
def without_rows(recorder: Recorder | None) -> Iterator[None]:
    """Record a rollout's numbers, but not its table."""
    if recorder is None:
        yield
        return
    limit, recorder._max_samples = recorder._max_samples, 0
    try:
        yield
    finally:
        recorder._max_samples = limit


def report_online_pairs(
    recorder: Recorder,
    scored: Scored,
    scores: Tensor,
    ended: Tensor,
    beta: float,
    prompts: Sequence[Any],
    losses: Tensor,
) -> None:
    """Record one microbatch. ``scores`` (NaN for None) and ``ended`` are ``[2 * pairs]``, the chosen ones first."""
    assert scored.ref_logprobs is not None
    layout, own = scored.layout, recorder._own
    logps, ref_logps = (layout.sum(values, scored.mask) for values in (scored.logprobs, scored.ref_logprobs))
    # Taken, so that a dataset's own `chosen` and `rejected` are not shown in place of what the model wrote.
    batch = recorder._fitted(len(losses)).taken(range(len(losses)))
    report_work(recorder, layout.mask, new=False)
    kl, known = logps - ref_logps, ~scores.isnan()
    chosen, rejected = scores.chunk(2)

    def by_pair(values: Tensor) -> Tensor:
        return values.view(2, -1).T

    with recorder._in(batch):
        dpo.report_pairs(recorder, scored, logps, ref_logps, beta, list(prompts), losses)
        own("mean", "objective/kl", by_pair(kl))
        own("mean", "objective/entropy", by_pair(-logps))
        own("mean", "objective/non_score_reward", by_pair(-beta * kl))
        own("mean", "objective/rlhf_reward", by_pair(scores - beta * kl), by_pair(known))
        own("mean", "objective/scores", by_pair(scores), by_pair(known))
        own("mean", "objective/scores_margin", chosen - rejected, by_pair(known).all(1))
        own("mean", "val/contain_eos_token", by_pair(ended))
        own("mean", "beta", torch.full(losses.shape, beta, dtype=torch.float64))
    recorder._rows(batch, {"chosen_score": chosen, "rejected_score": rejected})
