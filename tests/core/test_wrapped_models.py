"""The head is replaced during a forward pass, and the wrappers must not mind."""

import torch
from accelerate import PartialState
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from metricsbus.core import collate_rollouts, logprobs, token_logprobs
from tests.core.support import alone, assert_close, gradient, rollouts
from tests.support import tiny
from tests.support.ranks import run_ranks


def sharded(model, *parts):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, *parts, model):
        fully_shard(module, mesh=mesh)
    return model


WRAPPERS = {
    "DDP": lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    "FSDP2": sharded,
    "FSDP2 with a head of its own": lambda model: sharded(model, model.lm_head),
}
if not hasattr(torch.cpu.Stream, "record_event"):  # FSDP2 cannot run on the CPU of an older torch
    WRAPPERS = {"DDP": WRAPPERS["DDP"]}


def gradients():
    logprobs.CHUNK_ELEMENTS, results = 13 * 4, {}
    mine = (rollouts()[:1], rollouts()[1:])[PartialState(cpu=True).process_index]  # and so, unequal numbers of chunks
    for name, wrap in WRAPPERS.items():
        model = wrap(tiny.model())
        token_logprobs(model, collate_rollouts(mine, tiny.PAD, padding_free=True)).logprobs.sum().backward()
        parts = [p.grad.full_tensor() if "FSDP" in name else p.grad for p in model.parameters()]
        results[name] = torch.cat([part.flatten() for part in parts])
    return results


def test_ddp_and_fsdp2_average_the_gradients_of_both_ranks():
    model = tiny.model()
    expected = gradient(sum(alone(model, r.prompt_ids, r.completion_ids)[0].sum() for r in rollouts()) / 2, model)
    assert_close(run_ranks(2, gradients), [dict.fromkeys(WRAPPERS, expected)] * 2)


def test_a_compiled_model_is_scored_from_its_logits():
    model, made = tiny.model(), rollouts(2)
    scored = token_logprobs(torch.compile(model, backend="eager"), collate_rollouts(made, tiny.PAD, padding_free=True))
    expected = [alone(model, r.prompt_ids, r.completion_ids)[0] for r in made]
    assert_close(scored.logprobs[scored.mask], torch.cat(expected))
