"""What the losses report, and what they refuse."""

import math
import statistics

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from metricsbus import Recorder
from metricsbus.core import PreferenceCollator, collate_rollouts, dpo_loss, group_advantages, grpo_loss, token_logprobs
from tests.core.support import alone, assert_close, gradient, pair_rows, rollouts
from tests.support import tiny


def recorded(function, size):
    """What is logged of one batch of `size` rows."""
    recorder = Recorder(tokenizer=tiny.tokenizer())
    for _ in recorder.track([[{}] * size]):
        function()
    return recorder.flush()


def test_packed_dpo_at_the_reference_has_a_loss_of_ln_2_and_keeps_its_pairs():
    rows, decode = pair_rows(), tiny.tokenizer().decode
    batch, losses = PreferenceCollator(tiny.PAD, padding_free=True)(rows), []
    scored = token_logprobs(tiny.model(), batch)
    logs = recorded(lambda: losses.append(dpo_loss(scored, scored).item()), len(rows))
    assert losses == [pytest.approx(math.log(2))]
    parts = ("prompt", "chosen", "rejected")
    assert [[row[part] for part in parts] for row in logs.samples] == [
        [decode(row[f"{part}_ids"]) for part in parts] for row in rows
    ]


@pytest.mark.parametrize("options", [{}, {"pad_to_multiple_of": 16}, {"padding_free": True}], ids=str)
def test_dpo_reports_the_same_however_it_is_padded_or_later_changed(options):
    rows, model, reference = pair_rows(), tiny.model(), tiny.model(1)
    batch = PreferenceCollator(tiny.PAD, **options)(rows)

    def step():
        policy = token_logprobs(model, batch)
        summed = policy.layout.sum(token_logprobs(reference, batch).logprobs.detach())
        dpo_loss(policy, summed)
        for tensor in (policy.entropy, policy.logprobs.data, policy.mask, summed, batch["input_ids"]):
            tensor.zero_()

    def logratio(row, side):
        ours, theirs = (alone(one, row["prompt_ids"], row[side])[0].sum().item() for one in (model, reference))
        return ours - theirs

    logs = recorded(step, len(rows))
    margins = [0.1 * (logratio(row, "chosen_ids") - logratio(row, "rejected_ids")) for row in rows]
    entropy = torch.cat(
        [alone(model, row["prompt_ids"], row[s])[1] for row in rows for s in ("chosen_ids", "rejected_ids")]
    )
    assert logs["rewards/margins"] == pytest.approx(statistics.mean(margins), abs=1e-5)
    assert logs["loss"] == pytest.approx(statistics.mean(math.log1p(math.exp(-m)) for m in margins), abs=1e-5)
    assert logs["entropy"] == pytest.approx(entropy.mean().item(), abs=1e-5)
    assert logs.samples[0]["chosen"] == tiny.tokenizer().decode(rows[0]["chosen_ids"])


def test_a_checkpointed_loss_is_reported_once():
    model, batch = tiny.model(), PreferenceCollator(tiny.PAD)(pair_rows())

    def loss(logits):
        return dpo_loss(token_logprobs(logits, batch), torch.zeros(10))

    logits = model(batch["input_ids"]).logits
    logs = recorded(lambda: checkpoint(loss, logits, use_reentrant=False).backward(), 5)
    assert logs.counts["rewards/margins"] == len(logs.samples) == 5


def test_a_loss_worked_out_in_a_backward_hook_is_reported():
    scored = token_logprobs(tiny.model(), PreferenceCollator(tiny.PAD)(pair_rows()))
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda _: (dpo_loss(scored, torch.zeros(10)), None)[1])
    assert recorded(x.backward, 5).counts["rewards/margins"] == 5


def test_masked_pairs_are_left_out_of_the_loss():
    rows, model, options = pair_rows(), tiny.model(), {"loss_type": ["sigmoid", "sft"]}
    whole, part = (token_logprobs(model, PreferenceCollator(tiny.PAD)(some)) for some in (rows, rows[:3]))
    masked = dpo_loss(whole, torch.zeros(10), pair_mask=torch.arange(5) < 3, **options)
    assert_close(masked, dpo_loss(part, torch.zeros(6), **options))


def test_a_missing_reward_leaves_advantages_and_gradients_finite():
    advantages, model = group_advantages([1, 0, None, 1], 4), tiny.model()
    deviation = statistics.stdev([1, 0, 1]) + 1e-4
    assert_close(advantages, torch.tensor([1 / 3, -2 / 3, 0, 1 / 3]) / deviation)
    found = gradient(grpo_loss(token_logprobs(model, collate_rollouts(rollouts(4), tiny.PAD)), advantages), model)
    assert found.isfinite().all() and found.any()


def test_rewards_that_are_all_alike_give_exactly_no_advantage():
    assert group_advantages([0.1] * 7 + [None] * 7, 7).tolist() == [0] * 14


@pytest.mark.parametrize("loss_type", ["grpo", "bnpo", "dr_grpo", "dapo", "cispo"])
def test_a_batch_of_masked_completions_has_a_loss_of_0(loss_type):
    policy = token_logprobs(tiny.model(), collate_rollouts(rollouts(), tiny.PAD, mask_truncated=True))
    options = {"loss_type": loss_type, "max_completion_length": 8, "num_sequences": 6, "num_tokens": 0}
    assert grpo_loss(policy, torch.ones(6), **options) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: dpo_loss(s, s, loss_type="aot"), "loss_type='aot' is not implemented"),
        (lambda s: dpo_loss(s, s, loss_weights=[1, 2]), "a weight for each"),
        (lambda s: dpo_loss(s, s, label_smoothing=0.1), "for the robust loss"),
        (lambda s: dpo_loss(s, s, loss_type="sft", num_pairs=3), "both num_pairs and num_chosen_tokens"),
        (lambda s: dpo_loss(s, torch.zeros(3)), "each of the 6 sequences"),
        (lambda s: dpo_loss(token_logprobs(tiny.model(), collate_rollouts(rollouts(3), 0)), s), "the batch has 3"),
        (lambda s: grpo_loss(s, torch.ones(5)), "advantages needs a value for each of the 6"),
        (lambda s: grpo_loss(s, torch.ones(6), beta=0.1), "needs reference"),
        (lambda s: grpo_loss(s, torch.ones(6), loss_type="dr_grpo"), "max_completion_length"),
        (lambda s: grpo_loss(s, torch.ones(6), sampler_correction="token_mask"), "needs sampler_logprobs"),
        (lambda s: grpo_loss(s, torch.ones(6), old_logprobs=s.logprobs[:, 1:]), "old_logprobs needs the batch's shape"),
        (lambda s: group_advantages([1, 2, 3], 2), "3 completions do not make whole groups of 2"),
        (lambda s: group_advantages([1, math.inf], 2), "completion 1 is infinite"),
        (lambda s: group_advantages([1, 2], 2, scale_rewards="rank"), "scale_rewards='rank'"),
        (lambda s: PreferenceCollator(0)([{"prompt": "a"}]), "needs prompt_ids"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(token_logprobs(tiny.model(), collate_rollouts(rollouts(), tiny.PAD)))
