"""Real runs are killed, and resume on other ranks and on nodes with disks of their own."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

from metricsbus import load_run
from metricsbus.store import writer
from tests.promises.support import AfterStep
from tests.store import trainers
from tests.store.trainers import Witness, examples
from tests.support import stock, tiny
from tests.support.ranks import free_port, run_ranks
from tests.support.runs import lines, no_notices, notices

#: With 6 examples a step over all ranks, the checkpoint falls in the middle of an epoch and of a window.
SCHEDULE = {"max_steps": 7, "save_strategy": "steps", "save_steps": 2, "logging_steps": 3}
SCHEDULE |= {"eval_strategy": "steps", "eval_steps": 2}

pytestmark = pytest.mark.trl_latest


def build(name, out, **config):
    size = 6 // int(os.environ.get("WORLD_SIZE", 1))
    config = SCHEDULE | {"per_device_train_batch_size": size, "per_device_eval_batch_size": size} | config
    if name == "dpo":
        return stock.dpo(out, data=tiny.pairs(17), evals=tiny.pairs(5, 1), **config)
    # One epoch: TRL resumes a later one in another order.
    return stock.grpo(out, rewards=Witness(), data=tiny.prompts(21), evals=tiny.prompts(4, 1), beta=0.05, **config)


def train(name, out, resume=None):
    with no_notices():
        build(name, out).train(resume and str(out / resume))


def comparable(out):
    """The rows, without what depends on the attempt and the ranks."""
    rows = examples(out).drop(columns=["example_id", "evaluation", "group"], errors="ignore")
    order = ["step", "split", "dataset_row", *{"reward"} & set(rows)]
    return rows.sort_values(order, ignore_index=True)[sorted(rows)]


def assert_same_rows(found, expected):
    pd.testing.assert_frame_equal(found, expected, atol=1e-5)


def killed_in_step_6(name, out):
    """The thread has written step 5 by then, as it does within a minute."""
    writer.FLUSH_SECONDS = writer.GATHER_SECONDS = 0.01

    def kill(step):
        if step == 6:
            while len(examples(out, steps=5, columns="step")) < 6:
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)

    trainer = build(name, out)
    trainer.add_callback(AfterStep(kill))
    trainer.train()


@pytest.mark.parametrize(("name", "ranks"), [pytest.param("grpo", 3, marks=pytest.mark.slow), ("dpo", 1)])
def test_after_kill_9_a_resume_on_other_ranks_leaves_each_example_once(name, ranks, tmp_path):
    train(name, tmp_path / "whole")
    whole, out = comparable(tmp_path / "whole"), tmp_path / "killed"
    with pytest.raises(AssertionError, match="status -9"):
        run_ranks(2, killed_in_step_6, name, out)
    assert_same_rows(comparable(out).query("step <= 5"), whole.query("step <= 5"))
    run_ranks(ranks, train, name, out, "checkpoint-4")
    assert_same_rows(comparable(out), whole)
    trainers.assert_rows_give_the_logs(name, out)
    assert examples(out).example_id.is_unique and len(pd.read_parquet(out / "metricsbus/examples")) == len(whole)


@pytest.mark.parametrize("name", ["grpo", pytest.param("bundled grpo", marks=pytest.mark.slow)])
def test_completions_that_a_checkpoint_found_unused_stay_since_the_logs_count_them(name, tmp_path):
    def run(resume=None):
        config = {"steps_per_generation": 2, "max_steps": 4, "save_strategy": "steps", "save_steps": 1}
        trainers.build(name, tmp_path, {}, witness := Witness(), **config).train(resume and str(tmp_path / resume))
        rows, metrics = examples(tmp_path), load_run(tmp_path).query("key == 'reward' and count > 0")
        assert rows.example_id.is_unique and set(rows.groupby("group").size()) == {2}
        assert len(rows) == metrics["count"].sum() and rows.prompt.notna().all()
        assert rows.reward.sum() == pytest.approx((metrics.value * metrics["count"]).sum())
        return rows, [reward for _, _, reward, _ in witness.seen]

    rows, first = run()
    assert Counter(rows.step) == {1: 2, 2: 2, 3: 2, 4: 2} and rows.kl.notna().all()
    for checkpoint, made in ((1, 4), (3, 8), (2, 4)):
        if checkpoint != 1:
            first = run()[1]
        rows, later = run(f"checkpoint-{checkpoint}")
        assert sorted(rows.reward) == sorted(first[:made] + later)
        assert rows[rows.step <= checkpoint].kl.isna().sum() == made - 2 * checkpoint


def on_a_node(root):
    """Each node has its own output_dir. Only the first is given the weights, so both resume from its checkpoint."""
    node = Path(root, f"node{os.environ['GROUP_RANK']}")
    for resume in (None, str(Path(root, "node0", "checkpoint-4"))):
        with no_notices():
            build("dpo", node, save_on_each_node=True).train(resume)
    os._exit(0)  # gloo's threads can abort an orderly exit


@pytest.mark.slow
def test_two_nodes_with_their_own_folders_say_what_they_lack_and_join_by_copying(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--master-addr", "127.0.0.1"]
    launch += ["--master-port", str(free_port())]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"ACCELERATE_USE_CPU": "true"}}
    nodes = [subprocess.Popen([*launch, "--node-rank", node, "-m", __name__, tmp_path], **options) for node in "01"]
    try:
        train("dpo", tmp_path / "whole")
        assert [node.wait(400) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    whole, first, second = comparable(tmp_path / "whole"), tmp_path / "node0", tmp_path / "node1"
    counts = []
    for folder, other in ((first, 1), (second, 0)):
        with notices() as heard:
            counts.append(len(load_run(folder, "examples")))
        assert heard and all(f"rank {other} (of 2 ranks) are missing" in message for message in heard)
    assert min(counts) > 0 and sum(counts) == len(whole) and not lines(second)

    def without_overwriting(source, target):
        return os.path.exists(target) or shutil.copy(source, target)

    shutil.copytree(second / "metricsbus", first / "metricsbus", copy_function=without_overwriting, dirs_exist_ok=True)
    assert_same_rows(comparable(first), whole)
    trainers.assert_rows_give_the_logs("dpo", first)


if __name__ == "__main__":
    on_a_node(sys.argv[1])
