"""Restarts and preemption, on real processes."""

import json
import os
import pickle
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch

from metricsbus import load_run
from metricsbus.bus import rendezvous
from metricsbus.store.facts import Ending
from metricsbus.tensors.devices import HostCopy
from tests.bus.cluster_job import job, with_rows
from tests.bus.test_facts import facts_of
from tests.support import stock, tiny
from tests.support.ranks import free_port, run_ranks
from tests.support.runs import lines, no_notices, windows


@pytest.mark.trl_latest
@pytest.mark.parametrize("ranks", [1, 2])
def test_after_a_sigterm_with_a_jit_checkpoint_each_pair_counts_once(ranks, tmp_path):
    assert run_ranks(ranks, job, tmp_path, "terminated")[0] == (None, 4)
    assert facts_of(tmp_path).ending == Ending("stopped", 4)
    assert run_ranks(ranks, job, tmp_path, "terminated")[0] == (str(tmp_path / "checkpoint-3"), 6)
    assert [line["counts"].get("rewards/margins") for line in lines(tmp_path)] == [8, 8, 8, None]
    with no_notices():
        assert sorted(load_run(tmp_path, "examples").dataset_row) == list(range(24))


@pytest.mark.slow
def test_two_torchrun_agents_restart_after_a_worker_dies(tmp_path):
    options = f"--nnodes 2 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()}"
    command = [sys.executable, "-m", "torch.distributed.run", *options.split(), "--local-addr", "127.0.0.1"]
    command += ["-m", "tests.bus.cluster_job", tmp_path, "dies"]
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "ACCELERATE_USE_CPU": "true"}
    with ExitStack() as stack:
        agents = []
        for _ in range(2):
            agents.append(
                stack.enter_context(subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[2]))
            )
            stack.callback(agents[-1].terminate)
        assert [agent.wait(500) for agent in agents] == [0, 0]
    assert sorted(path.name for path in tmp_path.glob("restarts-*")) == ["restarts-0", "restarts-1"]
    assert [line["metrics"].get("rows") for line in lines(tmp_path)] == [12, 12, None]
    assert sorted(load_run(tmp_path, "examples").x) == list(range(24))


def with_odd_stores(out):
    def train(name, also=with_rows):
        trainer = stock.plain(out / name, data=stock.numbers(range(12)), also=also)
        with no_notices():
            trainer.train()
        return windows(trainer)[0]["rows"]

    os.environ["TORCHELASTIC_RESTART_COUNT"] = os.environ["RANK"]
    counts = [train("restarted")]

    # What a dead process left is all that the store holds.
    store = torch.distributed.distributed_c10d._get_default_store()
    assert pickle.loads(store.get("metricsbus/reply"))
    with mock.patch.object(rendezvous.Rendezvous, "announce"):
        counts.append(train("stale"))

    broken = mock.Mock(**{"check.side_effect": torch.distributed.DistStoreError("gone")})
    with mock.patch.object(rendezvous.distributed, "PrefixStore", return_value=broken):
        counts.append(train("broken"))

    def fail(trainer, inputs):
        if trainer.state.global_step == 1:
            if trainer.args.process_index == 0:
                torch.distributed.barrier()
            raise KeyError("the cause" if trainer.args.process_index else "the other rank has gone")

    with pytest.raises(KeyError):
        train("raised", fail)
    if os.environ["RANK"] == "1":
        torch.distributed.barrier()
    return counts


def test_ranks_find_each_other_whatever_the_store_holds_and_the_first_error_is_kept(tmp_path):
    assert run_ranks(2, with_odd_stores, tmp_path) == [[12] * 3] * 2
    for name in ("restarted", "stale", "broken"):
        assert sorted(load_run(tmp_path / name, "examples").x) == list(range(12))
    assert facts_of(tmp_path / "raised").ending == Ending("raised", 1, "KeyError: 'the cause'")


@pytest.mark.parametrize("eval_steps", [2, 3])
def test_the_token_count_of_several_eval_sets_goes_on_after_a_resume_from_format_1(eval_steps, tmp_path):
    def train(resume=None):
        data = tiny.pairs(4).map(lambda _: {"prompt": "abc:", "chosen": "abc", "rejected": "def"})  # 16 tokens each
        options = {"per_device_train_batch_size": 1, "logging_steps": 2, "save_strategy": "steps", "save_steps": 2}
        options |= {"eval_strategy": "steps", "eval_steps": eval_steps}
        trainer = stock.dpo(tmp_path, data=data, evals={"a": data, "b": data}, **options)
        trainer.train(resume)
        return {log["step"]: log["eval_num_tokens"] for log in trainer.state.log_history if "eval_num_tokens" in log}

    whole = train()
    state = tmp_path / "checkpoint-2" / "metricsbus_state.json"
    fields = json.loads(state.read_text())
    kept = {name: fields[name] for name in ("time", "tokens", "position", "window", "alerts", "distrusted")}
    state.write_text(json.dumps(kept | {"format": 1, "rows": []}))
    assert train(str(state.parent)) == whole == {step: 16 * step for step in whole} and max(whole) > 2


def test_a_thread_waits_for_a_copy_on_the_device_that_it_came_from():
    """There is no second GPU here, so CUDA is a mock."""
    tensor = mock.Mock(is_cpu=False, is_cuda=True, device=torch.device("cuda", 3))
    tensor.to.return_value = torch.ones(2)
    with mock.patch("torch.cuda") as cuda:
        cuda.device.return_value.__enter__.side_effect = lambda: cuda.entered()
        event = cuda.current_stream.return_value.record_event.return_value
        event.query.side_effect = lambda: cuda.queried() and False
        copy = HostCopy(tensor)
        assert not copy.arrived() and copy.read().tolist() == [1, 1]
    assert cuda.device.call_args_list == [mock.call(tensor.device)] * 2 and event.synchronize.called
    assert [name for name, _, _ in cuda.method_calls if name in ("entered", "queried")] == ["entered", "queried"] * 2
