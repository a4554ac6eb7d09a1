"""`MetricsBus(adapter=...)`, with public names only, on a plain Trainer whose batch is some numbers `x`."""

import pytest
import torch
from transformers import Trainer

from metricsbus import SequenceLayout, load_run
from metricsbus.adapters import Pairs, PolicyUpdate, Rollouts, Scored, Supervised
from tests.support import stock
from tests.support.ranks import run_ranks
from tests.support.runs import assert_has, lines, no_notices, notices, windows


class Observing:
    """After each loss, observes what `make` gives for the batch's `x`."""

    def __init__(self, make, method="compute_loss"):
        self.make, self.method = make, method

    def wrappers(self, trainer, observe):
        def compute_loss(method, model, inputs, *args, **kwargs):
            result = method(model, inputs, *args, **kwargs)
            for seen in self.make(inputs["x"]):
                observe(seen)
            return result

        return {self.method: compute_loss}


def trainer_with(out, make, **options):
    return stock.plain(out, {"adapter": Observing(make)}, kind=Trainer, **options)


def two_tokens(logprobs):
    """A prompt token, then one that counts."""
    ids = torch.ones(len(logprobs), 2, dtype=torch.long)
    layout = SequenceLayout.from_batch({"input_ids": ids, "attention_mask": ids})
    values = torch.stack([0 * logprobs, logprobs], 1)
    return Scored(layout, ids, torch.tensor([False, True]).expand(len(ids), 2), values, entropy=values.abs())


def rolled_out(x):
    """For each number, a wrong completion and one that earns the number."""
    paid = torch.stack([0 * x, x], 1).flatten()
    yield Rollouts(
        prompts=[f"say {n:g}" for n in x.tolist() for _ in range(2)],
        completions=[text for n in x.tolist() for text in ("no", f"{n:g}")],
        completion_ids=[[2], [3, 1]] * len(x),
        truncated=[True, False] * len(x),
        rewards={"value": paid},
        advantages=paid - x.repeat_interleave(2) / 2,
        group_size=2,
    )
    tokens = two_tokens(-paid)
    yield PolicyUpdate(tokens=tokens, kl=tokens.logprobs * -2)


def evaluated_rollouts(out):
    with no_notices():
        return trainer_with(out, rolled_out, per_device_eval_batch_size=3).evaluate()


@pytest.mark.parametrize("ranks", [1, 2])
def test_rollouts_get_exact_metrics_and_rows_without_filler(ranks, tmp_path):
    expected = {"reward": 3.5, "completions/mean_length": 1.5, "pass_at_2": 1, "entropy": 3.5, "kl": 7}
    assert_has(run_ranks(ranks, evaluated_rollouts, tmp_path)[0], expected, "eval_")
    examples = load_run(tmp_path, "examples")
    right = examples[examples.reward > 0].sort_values("reward")
    assert len(examples) == 26 and examples.group.nunique() == 13
    assert list(zip(right.prompt, right.completion, right.kl, strict=True)) == [
        (f"say {n}", str(n), 2 * n) for n in range(1, 14)
    ]


def test_a_supervised_loss_is_exact_and_its_tensors_are_copied(tmp_path):
    def supervised(x):
        tokens = two_tokens(-x.square())
        losses = -tokens.logprobs
        yield Supervised(tokens=tokens, losses=losses)
        losses.zero_()

    with no_notices():
        assert_has(trainer_with(tmp_path, supervised).evaluate(), {"loss": 63, "entropy": 63}, "eval_")
    assert lines(tmp_path)[0]["exactness"]["eval_loss"] == "exact"


def test_losses_that_are_not_the_trainers_do_not_replace_its_own(tmp_path):
    def pairs(x):
        yield Pairs(logps=torch.cat([x, -x]), ref_logps=torch.zeros(2 * len(x)), beta=0.5, losses=x)

    with notices() as heard:
        assert_has(trainer_with(tmp_path, pairs).evaluate(), {"loss": 63, "rewards/margins": 7}, "eval_")
    assert len(heard) == 1 and "computes 'loss'" in heard[0]


def test_an_observation_that_cannot_be_measured_warns_once_and_training_ends(tmp_path):
    def misshapen(x):
        tokens = two_tokens(x)
        tokens.mask = tokens.mask[:, :, None].expand(-1, -1, 3)
        yield Supervised(tokens=tokens, losses=tokens.logprobs[:, :1].expand(-1, 5))

    trainer = trainer_with(tmp_path, misshapen, logging_steps=1)
    with notices() as heard:
        trainer.train()
    assert len(heard) == 1 and "cannot follow Trainer" in heard[0] and len(windows(trainer)) == 7


@pytest.mark.parametrize(
    ("adapter", "says"),
    [
        (Observing(lambda x: [x]), "observe.. takes Pairs"),
        (Observing(lambda x: [], "compute_los"), "'compute_los', but Trainer has no such method"),
        (Observing(lambda x: [Pairs(logps=x, ref_logps=x[:1], beta=1)]), "ref_logps has 1 values, and needs 2"),
        (Observing, "adapter is an object with wrappers"),
    ],
)
def test_a_mistake_in_an_adapter_raises(adapter, says, tmp_path):
    with pytest.raises((TypeError, ValueError), match=says):
        stock.plain(tmp_path, {"adapter": adapter}, kind=Trainer).train()
