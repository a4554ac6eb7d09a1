"""The client, against a scripted server. tests/trainers/test_real_vllm.py has the real one."""

import copy
import threading
from contextlib import contextmanager
from unittest.mock import create_autospec

import pytest
import torch
from accelerate import Accelerator

from metricsbus.core import RolloutError, Sampling, VLLMSampler, server, weights
from tests.core.support import assert_close
from tests.support import tiny
from tests.support.ranks import free_port, run_ranks
from tests.support.vllm import ScriptedServer

SAMPLING, PROMPTS, COMPLETIONS = Sampling(max_new_tokens=8, end_token_ids=[1]), [[2, 3], [4, 5, 6]], "/v1/completions"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(server, "PAUSE", 0.01)


def second_prompt(change):
    """A fault in the reply to the second prompt."""
    return lambda path, body, reply: change(reply) if path == COMPLETIONS and body["prompt"] == PROMPTS[1] else None


def test_each_completion_comes_whole_with_its_own_prompt_in_any_order_of_choices():
    with ScriptedServer(second_prompt(lambda reply: reply["choices"].reverse())) as scripted:
        made = VLLMSampler(scripted.url + "/v1/", SAMPLING).generate(PROMPTS, n=2, seed=40)
    assert [(r.prompt_ids, r.completion_ids, r.group) for r in made] == [
        ([2, 3], [3, 1], 0),
        ([2, 3], [3, 3, 1], 0),
        ([4, 5, 6], [6, 1], 1),
        ([4, 5, 6], [6, 6, 1], 1),
    ]
    assert made[1].logprobs == [-2.5] * 3
    first, second = sorted(scripted.bodies(COMPLETIONS), key=lambda body: body["seed"])
    assert (first["seed"], second["seed"]) == (40, 42)
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "max_tokens": 8}
    assert {name: first[name] for name in neutral} == neutral


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logprobs": {"token_logprobs": [-1.0, None, -1.0]}}, "log-prob of token 1 is null"),
        ({"logprobs": {"token_logprobs": [-1.0, -9999.0, -1.0]}}, "log-prob of token 1 is -9999"),
        ({"logprobs": {"token_logprobs": [-1.0]}}, "1 log-probs for 3 tokens"),
        ({"logprobs": None}, "no log-probs"),
        ({"finish_reason": "abort"}, "did not finish it.*abort"),
        ({"token_ids": None}, "return_token_ids"),
        ({"token_ids": [2] * 9}, "over the limit of 8"),
        ({"prompt_token_ids": [2, 3]}, "another prompt"),
        ({"index": 0}, "missing"),
    ],
)
def test_a_bad_choice_is_an_error_that_names_the_sample(change, message):
    fault = second_prompt(lambda reply: reply["choices"][1].update(change))
    with ScriptedServer(fault) as scripted, pytest.raises(RolloutError, match=f"prompt 1, sample 1: .*{message}"):
        VLLMSampler(scripted.url, SAMPLING).generate(PROMPTS, n=2)


@pytest.mark.parametrize(
    ("change", "message", "tries"),
    [
        (lambda reply: reply["choices"].__delitem__(1), "sample 1: it is missing from a reply with 1 of 2 choices", 1),
        (lambda reply: reply["choices"].append({}), "expected 2 choices", 1),
        (lambda reply: (200, []), "expected 2 choices", 1),
        (lambda reply: (200, b"<html>"), "not JSON", 1),
        (lambda reply: (400, {"error": {"message": "too long"}}), "status 400, too long", 1),
        (lambda reply: (503, b"busy"), "status 503, busy, on the last of 3 tries", 3),
    ],
)
def test_a_bad_reply_is_an_error_and_only_a_passing_one_is_retried(change, message, tries):
    with ScriptedServer(second_prompt(change)) as scripted, pytest.raises(RolloutError, match=f"prompt 1.*{message}"):
        VLLMSampler(scripted.url, SAMPLING, retries=2).generate(PROMPTS, n=2)
    assert [body["prompt"] for body in scripted.bodies(COMPLETIONS)].count(PROMPTS[1]) == tries


def test_a_retry_that_succeeds_is_not_an_error():
    statuses = [(429, b""), (502, b"")]
    with ScriptedServer(second_prompt(lambda reply: statuses and statuses.pop())) as scripted:
        assert len(VLLMSampler(scripted.url, SAMPLING).generate(PROMPTS, n=2)) == 4
    assert not statuses


def test_a_silent_or_absent_server_is_an_error():
    released = threading.Event()
    with ScriptedServer(second_prompt(lambda reply: released.wait() and None)) as scripted:
        with pytest.raises(RolloutError, match=r"no answer within 0\.5 seconds, on the last of 2 tries"):
            VLLMSampler(scripted.url, SAMPLING, timeout=0.5, retries=1).generate(PROMPTS[1:])
        released.set()
    with pytest.raises(RolloutError, match=r"no healthy server after 0\.1 seconds"):
        VLLMSampler(f"http://127.0.0.1:{free_port()}", SAMPLING, timeout=0.1).generate(PROMPTS)


@pytest.mark.parametrize(
    ("mode", "options", "true"),
    [
        ("raw_logprobs", {}, True),
        ("raw_logprobs", {"temperature": 0.7}, False),
        ("raw_logprobs", {"top_p": 0.9}, False),
        ("processed_logprobs", {"temperature": 0.7}, True),
        ("processed_logits", {}, False),
    ],
)
def test_log_probs_are_given_only_if_they_are_those_sampled_from(mode, options, true):
    sampling = Sampling(max_new_tokens=8, **options)
    with ScriptedServer(mode=mode) as scripted:
        assert VLLMSampler(scripted.url, sampling).generate([[2]])[0].logprobs == ([-2.5] * 2 if true else None)
        if not true:
            with pytest.raises(RolloutError, match="--logprobs-mode processed_logprobs"):
                VLLMSampler(scripted.url, sampling, require_logprobs=True).generate([[2]])


def failing_on_two_ranks(url, folder):
    accelerator, errors = Accelerator(cpu=True), []
    sampler = VLLMSampler(url, SAMPLING, sync_dir=folder, accelerator=accelerator)
    for call in (lambda: sampler.generate([PROMPTS[accelerator.process_index]]), lambda: sampler.sync(tiny.model())):
        with pytest.raises(RolloutError) as failure:
            call()
        errors.append(str(failure.value))
    return errors


def test_every_rank_raises_when_the_server_fails_one(tmp_path):
    def fault(path, body, reply):
        if path == "/collective_rpc" or (path == COMPLETIONS and body["prompt"] == PROMPTS[1]):
            return 500, {"error": {"message": f"{path} broke"}}

    with ScriptedServer(fault) as scripted:
        for generating, syncing in run_ranks(2, failing_on_two_ranks, scripted.url, tmp_path):
            assert "/v1/completions broke" in generating
            assert "/collective_rpc broke" in syncing
    assert len(scripted.bodies("/collective_rpc")) == 1


@pytest.fixture(
    params=[None, {}, {"use_dora": True}, {"modules_to_save": ["norm"]}, {"trainable_token_indices": [2]}], ids=str
)
def adapted(request):
    """A model with each kind of adapter, and the same model as PEFT merges it."""
    if request.param is None:
        return tiny.model(), tiny.model()
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=2, **request.param))
    for parameter in model.parameters():
        parameter.data += 0.1 * parameter.requires_grad
    return model, copy.deepcopy(model).merge_and_unload()


def test_a_folder_holds_the_whole_merged_model_and_the_policy_is_untouched(adapted, tmp_path):
    model, merged = adapted
    before = copy.deepcopy(model.state_dict())
    with ScriptedServer() as scripted, VLLMSampler(scripted.url, SAMPLING, sync_dir=tmp_path) as sampler:
        sampler.sync(model)
    assert_close(scripted.loaded, [dict(merged.state_dict())], 1e-6)
    assert_close(model.state_dict(), before, 0)
    assert [path for path, _ in scripted.requests[-2:]] == ["/collective_rpc", "/reset_prefix_cache"]
    assert not list(tmp_path.iterdir())


@pytest.fixture
def communicator(monkeypatch):
    """TRL's client with the transport taken out: its calls are held to the real signatures, and noted."""
    module = pytest.importorskip("trl.generation.vllm_client")
    if not hasattr(module.VLLMClient, "weight_update"):
        pytest.skip("this TRL release has an older VLLMClient")
    kind, events = create_autospec(module.VLLMClient), []

    @contextmanager
    def update():
        events.append("start")
        yield
        events.append("finish")

    client = kind.return_value
    client.weight_update.side_effect = update
    client.init_communicator.side_effect = lambda device: events.append("open")
    client.update_named_params.side_effect = lambda announced, tensors: events.extend(name for name, _ in tensors)
    client.reset_prefix_cache.side_effect = lambda: events.append("reset")
    client.close_communicator.side_effect = lambda: events.append("close")
    monkeypatch.setattr(module, "VLLMClient", kind)
    monkeypatch.setattr(weights, "DIRECT_DEVICES", ("cpu",))
    return client, events


def test_the_communicator_sends_each_weight_once_and_closes_once(communicator):
    model = tiny.model(tie_word_embeddings=True)
    with ScriptedServer() as scripted, VLLMSampler(scripted.url, SAMPLING) as sampler:
        sampler.sync(model)
        sampler.sync(model)
        sampler.close()
    one_sync = ["start", *dict(model.named_parameters()), "finish", "reset"]
    assert communicator[1] == ["open", *one_sync, *one_sync, "close"]


def test_trls_own_client_sends_all_the_merged_weights_with_one_request(adapted, monkeypatch):
    module = pytest.importorskip("trl.generation.vllm_client")
    if not hasattr(module, "_HAS_STATEFUL_TRAINER_ENGINE"):
        pytest.skip("this TRL release has an older VLLMClient")
    (model, merged), sent = adapted, {}
    # Only what needs vllm and a GPU is stood in for: joining the NCCL group, and the broadcast.
    stand_ins = {
        "is_vllm_available": lambda: True,
        "_HAS_STATEFUL_TRAINER_ENGINE": True,
        "_HAS_RESET_PREFIX_CACHE_SUCCESS": True,
        "packed_nccl_broadcast_producer": lambda iterator, **_: sent.update(iterator),
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(module, name, value, raising=False)
    monkeypatch.setattr(module.VLLMClient, "init_communicator", lambda self, device: vars(self).update(_preserved=[]))
    monkeypatch.setattr(weights, "DIRECT_DEVICES", ("cpu",))
    with ScriptedServer() as scripted, VLLMSampler(scripted.url, SAMPLING) as sampler:
        sampler.sync(model)
    assert_close(sent, dict(merged.state_dict()), 1e-6)
    paths = ["/start_weight_update", "/update_weights", "/finish_weight_update", "/reset_prefix_cache"]
    assert [path for path, _ in scripted.requests[-4:]] == paths
    [request] = scripted.bodies("/update_weights")
    shapes = [list(tensor.shape) for tensor in sent.values()]
    assert request["update_info"] == {"names": list(sent), "dtype_names": ["float32"] * len(sent), "shapes": shapes}


def test_the_communicator_closes_when_a_transfer_fails(communicator):
    client, events = communicator
    client.update_named_params.side_effect = torch.OutOfMemoryError
    with ScriptedServer() as scripted, pytest.raises(torch.OutOfMemoryError):
        VLLMSampler(scripted.url, SAMPLING).sync(tiny.model())
    assert events == ["open", "start", "close"]


def test_a_model_on_the_cpu_needs_a_folder():
    with ScriptedServer() as scripted, pytest.raises(ValueError, match="set sync_dir"):
        VLLMSampler(scripted.url, SAMPLING).sync(tiny.model())
