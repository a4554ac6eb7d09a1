"""Each trainer on the GPU, or on the CPU where there is none, and processes to run them in."""

import functools
import multiprocessing
import os
import traceback
from unittest import mock

import pytest
import torch
import trl

from metricsbus import MetricsBus
from tests.support import ranks, stock, tiny

STOCK = ("dpo", "grpo", "packed sft")
BUNDLED = ("bundled dpo", "bundled grpo", "bundled online dpo")
TRAINERS = STOCK + BUNDLED

needs_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason=f"torch {torch.__version__} finds no CUDA GPU"),
]


def length(completion_ids, **_):
    return [float(len(ids)) for ids in completion_ids]


def dataset(name, count):
    if "grpo" in name or "online" in name:
        return tiny.prompts(count)
    pairs = tiny.pairs(count)
    return pairs.rename_column("chosen", "completion").remove_columns("rejected") if "sft" in name else pairs


def build(name, out, bus, data, model=tiny.model, tokenizer=None, reward=length, parts=None, **options):
    """The trainer called `name`, in bf16. `bus` is its MetricsBus's arguments or None, and `model` takes a seed."""
    given = {"train_dataset": data, "eval_dataset": data, "processing_class": tokenizer or tiny.tokenizer()}
    given |= parts or {}
    defaults = {"use_cpu": not torch.cuda.is_available(), "bf16": True, "num_train_epochs": 1}
    defaults |= {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    if "WORLD_SIZE" in os.environ:
        defaults["ddp_backend"] = os.environ.get("TEST_BACKEND", "gloo")
    library = trl
    if name in BUNDLED:
        library = pytest.importorskip("metricsbus.trainers", exc_type=ImportError)
        defaults["padding_free"] = True
    if "sft" in name:
        kind = "SFT"
        defaults |= {"packing": True, "max_length": 32, "loss_type": "nll"}
    elif "grpo" in name:
        kind = "GRPO"
        defaults |= {"num_generations": 2, "max_completion_length": 8}
        given["reward_funcs"] = reward
    elif "online" in name:
        kind = "OnlineDPO"
        defaults["max_new_tokens"] = 8
        given |= {"reward_funcs": reward, "ref_model": model(1)}
    else:
        kind = "DPO"
        given["ref_model"] = model(1)
    args = tiny.arguments(getattr(library, f"{kind}Config"), out, **defaults | options)
    policy = stock.saved_model(out) if name == "grpo" and options.get("beta") else model(0)
    callbacks = [] if bus is None else [MetricsBus(**bus)]
    return getattr(library, f"{kind}Trainer")(policy, args=args, callbacks=callbacks, **given)


class Results(dict):
    """What each case gave. A case that raised fails only the tests that look at it."""

    def __getitem__(self, case):
        result = super().__getitem__(case)
        if isinstance(result, Skipped):
            pytest.skip(result)
        assert not isinstance(result, Failure), result
        return result


class Failure(str):
    """A traceback."""


class Skipped(str):
    """A reason."""


def on_gpu(function, cases, *args, count=1, backend=None):
    """Each rank's `function(case, *args)` for every case. Under gloo, all ranks share the first GPU."""
    # CUDA does not survive a fork.
    with mock.patch.object(ranks, "context", multiprocessing.get_context("spawn")):
        return ranks.run_ranks(count, functools.partial(_rank, backend), function, cases, *args, timeout=560)


def _rank(backend, function, cases, *args):
    if torch.cuda.is_available():
        del os.environ["ACCELERATE_USE_CPU"]
    if backend is not None:
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
        for name, value in (alone | {"MASTER_PORT": str(ranks.free_port()), "NCCL_SOCKET_IFNAME": "lo"}).items():
            os.environ.setdefault(name, value)
        os.environ["TEST_BACKEND"] = backend
        if backend == "gloo":
            os.environ["LOCAL_RANK"] = "0"
    results = Results()
    for case in cases:
        try:
            results[case] = function(case, *args)
        except pytest.skip.Exception as skipped:
            results[case] = Skipped(skipped)
        except Exception:
            results[case] = Failure(traceback.format_exc())
    return results
