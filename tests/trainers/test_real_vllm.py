"""Training against a real vLLM server."""

import pytest
import torch

from metricsbus import MetricsBus
from metricsbus.core import RolloutError, Sampling, VLLMSampler
from tests.core.support import alone, assert_close
from tests.support import fsdp, tiny
from tests.support.ranks import run_ranks
from tests.support.vllm import real_server
from tests.trainers.sharded import lora, trainable_weights
from tests.trainers.support import build, logged, share_of_a

pytestmark = pytest.mark.slow

PROMPTS = [[2, 3, 4] * 50, [5]]  # the first is long enough for the server's prefix cache to keep


def policy():
    return tiny.model(hidden_size=128, intermediate_size=64, initializer_range=0.05, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    policy().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    with real_server(folder, folder / "server.log", "--logprobs-mode", "processed_logprobs") as address:
        yield address


def trainer_on(url, kind, folder, options=None, **arguments):
    served = {"use_vllm": True, "vllm_server_base_url": url, "vllm_sync_dir": str(folder / "weights")}
    run = {"max_steps": 12, "learning_rate": 0.005, "per_device_train_batch_size": 8, "temperature": 0.8}
    options = served | run | {"padding_free": True, "logging_steps": 1} | (options or {})
    return build(kind, folder, options, **{"model": policy(), "callbacks": [MetricsBus()]} | arguments)


def assert_serves(url, model):
    made = VLLMSampler(url, Sampling(max_new_tokens=6, temperature=0.8)).generate(PROMPTS, n=2, seed=0)
    assert [(r.prompt_ids, r.group) for r in made] == [(PROMPTS[group], group) for group in (0, 0, 1, 1)]
    for rollout in made:
        assert rollout.finish_reason == ("stop" if rollout.completion_ids[-1] == tiny.EOS else "length")
        expected = alone(model.eval(), rollout.prompt_ids, rollout.completion_ids, 0.8)[0]
        assert_close(torch.tensor(rollout.logprobs), expected, 1e-4)


def test_after_a_sync_the_server_has_the_policys_log_probs(url, tmp_path):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(policy(), peft.LoraConfig(r=4, init_lora_weights=False, target_modules="all-linear"))
    with VLLMSampler(url, Sampling(max_new_tokens=6), sync_dir=tmp_path) as sampler:
        sampler.sync(policy())
        assert_serves(url, policy())
        with pytest.raises(AssertionError, match="not close"):
            assert_serves(url, adapted)
        sampler.sync(adapted)
        assert_serves(url, adapted)


def test_a_group_is_the_same_whole_or_split_between_requests(url):
    sampler = VLLMSampler(url, Sampling(max_new_tokens=6))
    whole = [r.completion_ids for r in sampler.generate([[5]], n=4, seed=7)]
    assert whole == [r.completion_ids for seed in (7, 9) for r in sampler.generate([[5]], n=2, seed=seed)]
    assert len(set(map(tuple, whole))) > 1
    with pytest.raises(RolloutError, match=r"prompt 1: .*status 400"):
        sampler.generate([[5], [5] * 5000])


def grpo_on_two_ranks(url, folder):
    trainer = trainer_on(url, "GRPO", folder, {"num_generations": 16})
    trainer.train()
    return logged(trainer, "reward"), logged(trainer, "sampling/sampling_logp_difference/max")


def test_grpo_learns_on_two_ranks_with_the_server_in_step(url, tmp_path):
    rewards, differences = run_ranks(2, grpo_on_two_ranks, url, tmp_path)[0]
    assert rewards[-1] > rewards[0] + 0.3
    assert len(differences) == 12 and max(differences) < 1e-4


def sharded_grpo(url, folder):
    differences = []
    for way, adapter in ((fsdp.OPTIONS, None), (fsdp.LOADED, lora())):
        with fsdp.spread(way, folder / "model") as (model, options):
            trainer = trainer_on(
                url, "GRPO", folder / way, options | {"max_steps": 3}, model=model, peft_config=adapter
            )
            start = trainable_weights(trainer.model)
            trainer.train()
        moved = (trainable_weights(trainer.model) - start).abs().max().item()
        differences.append((moved, logged(trainer, "sampling/sampling_logp_difference/max")))
    return differences


def test_a_sharded_models_weights_reach_the_server(url, tmp_path):
    policy().save_pretrained(tmp_path / "model")
    for moved, differences in run_ranks(2, sharded_grpo, url, tmp_path)[0]:
        assert moved > 0.005 and len(differences) == 3 and max(differences) < 1e-4


def test_two_trainers_take_turns_the_first_ending_in_an_exception(url, tmp_path):
    def failing(trainer_state, **given):
        if trainer_state.global_step == 2:
            raise KeyError("no more rewards")
        return share_of_a(**given)

    with pytest.raises(KeyError, match="no more rewards"):
        trainer_on(url, "GRPO", tmp_path / "first", reward_funcs=failing).train()
    second = trainer_on(url, "OnlineDPO", tmp_path / "second", eval_dataset=tiny.prompts(8, 1))
    before = second.evaluate()["eval_objective/scores"]
    assert_serves(url, policy())
    second.train()
    assert second.evaluate()["eval_objective/scores"] > before + 0.3
    assert_serves(url, second.model)
