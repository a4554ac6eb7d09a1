"""Losses of the user's own, against plain calculations on one sequence at a time."""

import pytest
import torch
from torch.nn.functional import logsigmoid
from torch.utils._python_dispatch import TorchDispatchMode

from metricsbus import Recorder, current
from metricsbus.core import PreferenceCollator, collate_rollouts, dpo_loss, grpo_loss, logprobs, token_logprobs
from tests.core.support import alone, assert_close, gradient, pair_rows, rollouts
from tests.support import tiny

packing = pytest.mark.parametrize("packed", [False, True])


def sigmoid(chosen, rejected):
    return -logsigmoid(0.1 * ((chosen.logprob - chosen.reference) - (rejected.logprob - rejected.reference)))


def clipped(tokens):
    ratio = (tokens.logprobs - tokens.old_logprobs).exp()
    return -torch.minimum(ratio * tokens.advantages, ratio.clamp(0.8, 1.2) * tokens.advantages)


def recorded(work, size):
    metrics = Recorder(tokenizer=tiny.tokenizer())
    for _ in metrics.track([[{}] * size]):
        result = work()
    return result, metrics.flush()


def assert_same(with_objective, without, model):
    (loss, logs), (expected, expected_logs) = with_objective, without
    assert_close((loss, gradient(loss, model), dict(logs)), (expected, gradient(expected, model), dict(expected_logs)))
    assert logs.samples == expected_logs.samples


@packing
@pytest.mark.parametrize("options", [{}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [2, 0.5]}])
def test_dpo_written_as_an_objective_has_dpos_loss_metrics_and_rows(packed, options):
    model, batch = tiny.model(), PreferenceCollator(tiny.PAD, padding_free=packed)(pair_rows())
    reference = token_logprobs(tiny.model(1), batch)

    def run(objective):
        return recorded(lambda: dpo_loss(token_logprobs(model, batch), reference, objective=objective, **options), 5)

    assert_same(found := run(sigmoid), run(None), model)
    assert len(found[1].samples) == 5


@packing
@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo"])
def test_grpo_written_as_an_objective_keeps_its_kl_correction_and_metrics(packed, loss_type):
    model, batch = tiny.model(), collate_rollouts(rollouts(), tiny.PAD, padding_free=packed)
    names = ("reference", "old_logprobs", "sampler_logprobs")
    options = {name: token_logprobs(tiny.model(seed), batch).logprobs for seed, name in enumerate(names, 1)}
    options |= {"loss_type": loss_type, "beta": 0.3, "max_completion_length": 7, "sampler_correction": "token_mask"}

    def run(objective):
        return recorded(
            lambda: grpo_loss(token_logprobs(model, batch), torch.arange(6.0) - 2, objective=objective, **options), 6
        )

    assert_same(run(clipped), run(None), model)


@packing
def test_each_token_may_have_its_own_advantage(packed):
    model, made = tiny.model(), rollouts()
    policy = token_logprobs(model, collate_rollouts(made, tiny.PAD, padding_free=packed))
    values = torch.randn(int(policy.mask.sum()), generator=torch.Generator().manual_seed(0))
    advantages = torch.full(policy.mask.shape, torch.nan).masked_scatter(policy.mask, values)
    loss = grpo_loss(policy, advantages)
    plain = torch.cat([alone(model, r.prompt_ids, r.completion_ids)[0] for r in made])
    assert_close((loss, gradient(loss, model)), (-values.mean(), gradient(-(values * plain).mean(), model)))


@packing
def test_without_a_reference_rewards_are_mean_log_probs_and_the_users_key_wins(packed):
    model, rows = tiny.model(), pair_rows()
    policy = token_logprobs(model, PreferenceCollator(tiny.PAD, padding_free=packed)(rows))

    def objective(chosen, rejected):
        assert chosen.reference is rejected.reference is None
        current().mean("rewards/chosen", chosen.length)
        return rejected.logprob - chosen.logprob

    _, logs = recorded(lambda: dpo_loss(policy, None, objective=objective, beta=2.0), 5)
    chosen, rejected = (
        torch.stack([alone(model, row["prompt_ids"], row[side])[0].mean() for row in rows]).detach()
        for side in ("chosen_ids", "rejected_ids")
    )
    assert logs["rewards/margins"] == pytest.approx(2 * (chosen - rejected).mean().item(), abs=1e-5)
    assert logs["rewards/chosen"] == pytest.approx(sum(len(row["chosen_ids"]) for row in rows) / 5)
    assert "pairs/chosen_below_reference" not in logs


def test_what_an_objective_makes_of_masked_tokens_is_not_looked_at():
    model, batch = tiny.model(), collate_rollouts(rollouts(), tiny.PAD)
    policy = token_logprobs(model, batch, entropy_grad=True)
    loss = grpo_loss(policy, torch.ones(6), objective=lambda tokens: tokens.logprobs / tokens.entropy)
    plain = torch.cat([torch.div(*alone(model, r.prompt_ids, r.completion_ids)) for r in rollouts()]).mean()
    assert_close((loss, gradient(loss, model)), (plain, gradient(plain, model)))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (
            lambda s: dpo_loss(s, s, objective=lambda c, r: c.logprob.mean()),
            ValueError,
            r"shape \[3\]; it returned \[\]",
        ),
        (lambda s: dpo_loss(s, s, objective=lambda c, r: c.logprob[:, None]), ValueError, r"returned \[3, 1\]"),
        (lambda s: dpo_loss(s, s, objective=lambda c, r: None), TypeError, "each pair.* returned NoneType"),
        (lambda s: dpo_loss(s, s, objective="simpo"), TypeError, "objective is a function"),
        (lambda s: dpo_loss(s, s, objective=sigmoid, loss_type="ipo"), ValueError, "the place of the sigmoid loss"),
        (lambda s: dpo_loss(s, None), ValueError, "need a reference"),
        (lambda s: grpo_loss(s, torch.ones(6), objective=lambda t: t.logprobs.sum(1)), ValueError, "each token"),
        (lambda s: grpo_loss(s, torch.ones(6), objective=clipped, delta=2), ValueError, "would have no effect"),
        (lambda s: grpo_loss(s, s.logprobs[:, 1:]), ValueError, "or the batch's shape"),
    ],
)
def test_a_mistake_is_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call(token_logprobs(tiny.model(), collate_rollouts(rollouts(), tiny.PAD)))


@packing
@pytest.mark.parametrize("from_logits", [False, True])
def test_entropy_has_a_gradient_only_when_asked(packed, from_logits, monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_ELEMENTS", 13 * 4)
    model, batch = tiny.model(), collate_rollouts(rollouts(), tiny.PAD, padding_free=packed)
    inputs = {name: values for name, values in batch.items() if name != "completion_mask"}
    source = model(**inputs, use_cache=False).logits if from_logits else model
    assert not token_logprobs(source, batch).entropy.requires_grad
    found = token_logprobs(source, batch, temperature=0.7, entropy_grad=True).entropy.sum()
    plain = sum(alone(model, r.prompt_ids, r.completion_ids, 0.7)[1].sum() for r in rollouts())
    assert_close((found, gradient(found, model)), (plain, gradient(plain, model)))


@pytest.mark.parametrize("ruled_out", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_token_that_is_ruled_out_leaves_the_entropys_gradient_alone(ruled_out):
    free = torch.tensor([[[0.5, -1.0], [0.0, 0.0]]], requires_grad=True)
    logits = torch.cat([free, torch.full((1, 2, 1), ruled_out)], -1)
    found = 8 * token_logprobs(logits, {"input_ids": torch.tensor([[0, 1]])}, entropy_grad=True).entropy.sum()
    plain = 8 * torch.distributions.Categorical(logits=free[0, 0]).entropy()
    assert_close(torch.autograd.grad(found, free), torch.autograd.grad(plain, free))


def test_the_entropys_gradient_needs_one_chunk_of_logits_at_a_time(monkeypatch):
    vocab, widest, saved = 1009, [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (vocab,) and result.shape[0] != 16:
                widest.append(result.numel() // vocab)
            return result

    monkeypatch.setattr(logprobs, "CHUNK_ELEMENTS", vocab * 5)
    model, batch = tiny.model(vocab_size=vocab), collate_rollouts(rollouts(12), tiny.PAD)
    with Watch():
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
            scored = token_logprobs(model, batch, entropy_grad=True)
        (scored.logprobs + scored.entropy).sum().backward()
    assert max(widest) == 5 < scored.mask.sum()
    assert not [shape for shape in saved if vocab in shape]
