"""The metrics of the trainers that learn from fixed sequences without pairing them as DPO does: SFT, KTO, Reward."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from metricsbus.measures import context
from metricsbus.measures.tokens import Scored, original
from metricsbus.recording.recorder import Recorder


def report_supervised(recorder: Recorder, scored: Scored, prompts: Any, losses: Tensor, exact_loss: bool) -> None:
    """``losses`` is per token."""
    batch = recorder._fitted(len(scored.layout)).laid_out(scored.layout)
    with recorder._in(batch):
        for key, values in (("entropy", scored.entropy), ("mean_token_accuracy", scored.top1)):
            if values is not None:
                recorder._own("mean", key, values, scored.mask)
        if exact_loss:
            recorder._own("mean", context.LOSS, losses, scored.mask)
    if recorder._max_samples:
        lengths = scored.layout.sum(scored.mask)
        loss = scored.layout.sum(losses, scored.mask) / lengths
        answer = original(batch, "completion") or original(batch, "messages", slice(-1, None))
        columns = {
            "prompt": original(batch, "prompt") or original(batch, "messages", slice(-1)) or prompts,
            "completion": scored.column(recorder, 0, answer),
            "loss": loss,
            "length": lengths,
        }
        recorder._rows(batch, columns, -loss)


def report_unpaired(
    recorder: Recorder, scored: Scored, ref_logps: Tensor, desirable: Tensor, beta: float, prompts: Any
) -> None:
    """KTO. Its margin is the difference of two means, and so is taken after the merge."""
    batch, own = recorder._fitted(len(ref_logps)), recorder._own
    logps = scored.layout.sum(scored.logprobs, scored.mask)
    rewards = beta * (logps - ref_logps)
    with recorder._in(batch):
        own("mean", context.UNPAIRED, rewards)
        if scored.entropy is not None:
            own("mean", "entropy", scored.entropy, scored.mask)
        for side, rows in (("chosen", desirable), ("rejected", ~desirable)):
            own("mean", f"rewards/{side}", rewards, rows)
            own("mean", f"logps/{side}", logps, rows)
            if scored.mean_logits is not None:
                own("mean", f"logits/{side}", scored.mean_logits, scored.mask & rows[:, None])
    if recorder._max_samples:
        columns = {
            "prompt": original(batch, "prompt") or prompts,
            "completion": scored.column(recorder, 0, original(batch, "completion")),
            "label": desirable,
            "reward": rewards,
            "length": scored.layout.sum(scored.mask),
        }
        recorder._rows(batch, columns, torch.where(desirable, rewards, -rewards))


def report_scores(
    recorder: Recorder, scores: Tensor, required_margin: Tensor | float, centring: float, texts: dict[str, Any]
) -> None:
    """A reward model's ``[2 * pairs]`` scores, chosen first. ``texts`` are the table's text columns."""
    chosen, rejected = scores.chunk(2)
    batch, own, margin = recorder._batch, recorder._own, chosen - rejected
    assert batch is not None
    for reduction in ("min", "mean", "max"):
        own(reduction, f"{reduction}_reward", scores)
    own("mean", "margin", margin)
    own("mean", "accuracy", chosen > rejected)
    own("mean", context.LOSS, centring * (chosen + rejected).square() - logsigmoid(margin - required_margin))
    recorder._rows(batch, texts | {"chosen_reward": chosen, "rejected_reward": rejected, "margin": margin}, margin)
