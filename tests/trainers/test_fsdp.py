"""The bundled trainers under FSDP2, on two CPU ranks."""

import traceback
from unittest import mock

import pytest
import torch
from accelerate import Accelerator

from metricsbus.core import LocalSampler, RolloutError, Sampling, VLLMSampler, collate_rollouts, token_logprobs, weights
from tests.core.support import assert_close, rollouts
from tests.gpu.support import Failure, Results
from tests.support import fsdp, tiny
from tests.support.ranks import run_ranks
from tests.support.vllm import ScriptedServer
from tests.trainers import sharded
from tests.trainers.support import build

pytestmark = pytest.mark.slow

WAYS = (fsdp.OPTIONS, fsdp.LOADED)
RESUMED = ("dpo", "grpo, lora")


def uneven_sampling(way, folder):
    """Rank 1 ends at its first token, and then has no prompt at all."""
    with fsdp.spread(way, folder / "tied") as (model, options):
        trainer = sharded.trainer_for("grpo", model, folder, options)
        rank = trainer.args.process_index
        sampler = LocalSampler(trainer.model, Sampling(max_new_tokens=9, end_token_ids=range(14) if rank else ()))
        made = sampler.generate([[2, 3], [4]], n=2, seed=rank) + sampler.generate([] if rank else [[5]], seed=3)
    return [rollout.completion_ids for rollout in made], [value for rollout in made for value in rollout.logprobs]


def synced(way, folder, url):
    """An adapter on the head too, which FSDP2 wraps by itself."""
    with fsdp.spread(way, folder / "untied", activation_checkpointing=True) as (model, options):
        options |= {"use_vllm": True, "vllm_server_base_url": url, "vllm_sync_dir": str(folder / "weights")}
        adapter = sharded.lora(target_modules=["q_proj", "lm_head"])
        sharded.trainer_for("grpo, lora", model, folder / "synced", options, peft_config=adapter).train()


def broken_transfer(way, folder, url):
    """The sender fails after one tensor, while the other rank is gathering the next."""

    def fail(announced, tensors):
        next(tensors)
        raise OSError("the link is down")

    client = mock.MagicMock(**{"return_value.update_named_params": fail})
    client.return_value.weight_update.return_value.__exit__.return_value = False
    with (
        fsdp.spread(way, folder / "tied") as (model, _),
        mock.patch("trl.generation.vllm_client.VLLMClient", client),
        mock.patch.object(weights, "DIRECT_DEVICES", ("cpu",)),
        pytest.raises((OSError, RolloutError), match="the link is down") as raised,
    ):
        VLLMSampler(url, Sampling(max_new_tokens=1), accelerator=Accelerator(cpu=True)).sync(model)
    return raised.type


def in_bf16(way, folder):
    """What the output layer gave, and the log-probs."""
    with fsdp.spread(way, folder / "untied") as (model, options):
        trainer = sharded.trainer_for("dpo", model, folder / "bf16", options | {"bf16": True})
        trainer.train()
        widths = []
        trainer.model.lm_head.register_forward_hook(lambda _, __, output: widths.append(output.shape[-1]))
        scored = token_logprobs(trainer.model, collate_rollouts(rollouts(), tiny.PAD, padding_free=True))
    return widths, scored.logprobs.detach(), trainer.state.log_history[0]["loss"]


def refusals(way, folder):
    with fsdp.spread(way, folder / "tied") as (model, options), pytest.raises(ValueError, match="torch_compile is not"):
        build("DPO", folder, options | {"torch_compile": True}, model=model)
    with (
        fsdp.spread(fsdp.LOADED, folder / "tied, odd") as (model, _),
        pytest.raises(ValueError, match=r"vocabulary \(13"),
    ):
        build("DPO", folder, model=model)
    with pytest.raises(ValueError, match="ignores the fsdp options on cpu"):
        build("DPO", folder, {"fsdp": True})
    return True


def everything(folder, urls):
    jobs = {(case, way): (sharded.run, case, way, folder) for case in sharded.CASES for way in (fsdp.DDP, *WAYS)}
    jobs |= {("resumed", case): (sharded.resumed, case, folder) for case in RESUMED}
    for way, url in urls.items():
        jobs |= {("uneven", way): (uneven_sampling, way, folder), ("synced", way): (synced, way, folder, url)}
    jobs["broken"] = (broken_transfer, fsdp.LOADED, folder, urls[fsdp.LOADED])
    jobs |= {"bf16": (in_bf16, fsdp.OPTIONS, folder), "refusals": (refusals, fsdp.OPTIONS, folder)}
    results = Results()
    for name, (function, *arguments) in jobs.items():
        try:
            results[name] = function(*arguments)
        except Exception:
            results[name] = Failure(traceback.format_exc())
    return results


@pytest.fixture(scope="module")
def servers():
    with ScriptedServer() as first, ScriptedServer() as second, ScriptedServer() as third:
        yield dict(zip((fsdp.DDP, *WAYS), (first, second, third), strict=True))


@pytest.fixture(scope="module")
def by_rank(servers, tmp_path_factory):
    sharded.save_models(folder := tmp_path_factory.mktemp("fsdp"))
    return run_ranks(2, everything, folder, {way: server.url for way, server in servers.items()}, timeout=600)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", sharded.CASES)
def test_losses_gradients_and_rollouts_are_those_of_ddp(case, way, by_rank):
    for results in by_rank:
        sharded.assert_same_run(results[case, way], results[case, fsdp.DDP])


@pytest.mark.parametrize("case", RESUMED)
def test_a_resumed_run_ends_as_the_whole_one(case, by_rank):
    start, whole, resumed = by_rank[0]["resumed", case]
    assert (whole - start).abs().max() > 0.01
    assert_close(resumed, whole, 1e-6)


@pytest.mark.parametrize("way", WAYS)
def test_ranks_may_finish_sampling_at_different_times(way, by_rank):
    assert [max(map(len, results["uneven", way][0])) for results in by_rank] == [9, 1]
    for results in by_rank:
        assert_close(results["uneven", way], results["uneven", fsdp.DDP])


@pytest.mark.parametrize("way", WAYS)
def test_the_server_gets_the_whole_merged_weights(way, by_rank, servers):
    assert [results["synced", way] for results in by_rank] == [None, None]
    first, second = servers[fsdp.DDP].loaded
    assert set(first) == set(tiny.model(num_hidden_layers=2).state_dict())
    assert not first["lm_head.weight"].equal(second["lm_head.weight"])
    assert_close(servers[way].loaded, [first, second])


def test_a_transfer_that_breaks_raises_on_both_ranks(by_rank):
    assert [results["broken"] for results in by_rank] == [OSError, RolloutError]


def test_mixed_precision_keeps_chunked_logits_and_float32_log_probs(by_rank):
    widths, logprobs, first_loss = by_rank[0]["bf16"]
    assert widths == [2] and not logprobs.equal(logprobs.bfloat16().float())
    assert first_loss == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-4)  # the reference is cast alike


def test_what_cannot_be_sharded_is_an_error(by_rank):
    assert by_rank[0]["refusals"]
