"""The online trainers against a scripted rollout server."""

from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest

from metricsbus.core import RolloutError, weights
from tests.core.support import assert_close
from tests.support import tiny
from tests.support.ranks import run_ranks
from tests.support.vllm import ScriptedServer
from tests.trainers.support import build


def train(kind, url, folder, steps):
    options = {"use_vllm": True, "vllm_server_base_url": url, "vllm_sync_dir": str(folder), "max_steps": steps}
    trainer = build(kind, folder, options | {"learning_rate": 0.01, "temperature": 1.0})
    try:
        trainer.train()
        trainer.evaluate(tiny.prompts(2))
    except RolloutError as error:
        return str(error)
    return dict(trainer.model.state_dict())


@pytest.mark.parametrize("kind", ["GRPO", "OnlineDPO"])
def test_one_rank_sends_the_weights_once_before_each_rollout(kind, tmp_path):
    with ScriptedServer() as scripted:
        trained, _ = run_ranks(2, train, kind, scripted.url, tmp_path, 2)
    assert len(scripted.loaded) == 3
    assert_close(scripted.loaded[::2], [dict(tiny.model().state_dict()), trained], 0)
    assert not trained["lm_head.weight"].equal(scripted.loaded[0]["lm_head.weight"])


def test_an_aborted_choice_on_one_rank_ends_training_on_both(tmp_path):
    faults = [{"finish_reason": "abort"}]

    def abort_once(path, body, reply):
        if path == "/v1/completions" and faults:
            reply["choices"][0].update(faults.pop())

    with ScriptedServer(abort_once) as scripted:
        errors = run_ranks(2, train, "GRPO", scripted.url, tmp_path, 2)
    assert all("sample 0: the server did not finish it" in error for error in errors)
    assert sorted(error.startswith("rank") for error in errors) == [False, True]


@pytest.mark.parametrize("failing", [False, True])
def test_the_communicator_is_closed_when_training_ends_either_way(failing, tmp_path, monkeypatch):
    kind = MagicMock()
    monkeypatch.setattr("trl.generation.vllm_client.VLLMClient", kind)
    for module in (weights.__name__, "metricsbus.trainers.sampling"):
        monkeypatch.setattr(f"{module}.DIRECT_DEVICES", ("cpu",))

    def reward(trainer_state, **_):
        return [1 / (1 - failing * trainer_state.global_step)] * 4

    with ScriptedServer() as scripted:
        options = {"use_vllm": True, "vllm_server_base_url": scripted.url, "max_steps": 2, "eval_strategy": "steps"}
        trainer = build(
            "GRPO", tmp_path, options | {"eval_steps": 1}, reward_funcs=reward, eval_dataset=tiny.prompts(1)
        )
        with pytest.raises(ZeroDivisionError) if failing else nullcontext():
            trainer.train()
    calls = [name for name, _, _ in kind.return_value.method_calls if name.endswith(("communicator", "cache"))]
    assert calls == ["init_communicator", *["reset_prefix_cache"] * (3 - failing), "close_communicator"]
