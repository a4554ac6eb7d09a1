from collections import Counter

import pytest
import torch

from metricsbus.core import LocalSampler, Sampling
from tests.core.support import alone, assert_close
from tests.support import tiny

PROMPTS = [[2, 3, 4, 5, 6], [7]]


def test_rollouts_are_whole_and_carry_the_log_probs_they_were_drawn_with():
    model = tiny.model(attention_dropout=0.5).train()
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.1, repetition_penalty=3.0)  # not to be used
    made = LocalSampler(model, Sampling(max_new_tokens=6, temperature=1.3, end_token_ids=[2])).generate(
        PROMPTS, n=16, seed=0
    )
    assert model.training
    assert [(r.group, r.prompt_ids) for r in made] == [(group, PROMPTS[group]) for group in (0, 1) for _ in range(16)]
    assert {r.completion_ids[-1] for r in made if r.finish_reason == "stop"} == {1, 2}
    assert {len(r.completion_ids) for r in made if r.finish_reason == "length"} == {6}
    for rollout in made:
        assert not {1, 2} & set(rollout.completion_ids[: -1 if rollout.finish_reason == "stop" else None])
        expected = alone(model.eval(), rollout.prompt_ids, rollout.completion_ids, 1.3)[0]
        assert_close(torch.tensor(rollout.logprobs), expected)


@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.5}], ids=str)
def test_tokens_are_drawn_in_the_right_shares(options):
    model, count = tiny.model(), 4000
    chances = model(torch.tensor([[7]])).logits[0, -1].div(0.8).softmax(-1).detach()
    larger = chances[None] > chances[:, None]
    kept = (larger.sum(1) < options.get("top_k", 13)) & ((larger * chances).sum(1) < options.get("top_p", 1))
    chances = chances * (kept & (chances >= options.get("min_p", 0) * chances.max()))
    made = LocalSampler(model, Sampling(max_new_tokens=1, temperature=0.8, **options)).generate([[7]], n=count, seed=0)
    drawn = Counter(rollout.completion_ids[0] for rollout in made)
    assert set(drawn) == set(chances.nonzero().flatten().tolist())
    assert [drawn[token] / count for token in range(13)] == pytest.approx((chances / chances.sum()).tolist(), abs=0.025)


def test_a_completion_depends_on_its_own_seed_alone():
    sampler, before = (
        LocalSampler(tiny.model(), Sampling(max_new_tokens=8, repetition_penalty=2)),
        torch.get_rng_state(),
    )
    together = sampler.generate(PROMPTS, n=3, seed=10)
    apart = [sampler.generate([PROMPTS[place // 3]], seed=10 + place)[0] for place in range(6)]
    assert [r.completion_ids for r in together] == [r.completion_ids for r in apart]
    assert len({tuple(r.completion_ids) for r in together}) > 3
    assert torch.equal(before, torch.get_rng_state())


def test_mistakes_are_named():
    model = tiny.model()
    sampler = LocalSampler(model, Sampling(max_new_tokens=2))
    with pytest.raises(ValueError, match="prompt 1 must be a list of at least one token id"):
        sampler.generate([[2], []])
    with pytest.raises(ValueError, match="prompt 0 must be a list"):
        sampler.generate(["text"])
    with pytest.raises(ValueError, match="temperature must be above 0"):
        Sampling(max_new_tokens=2, temperature=0)
    model.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="not finite for prompt 0"):
        sampler.generate([[2]])
