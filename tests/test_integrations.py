"""Each recipe, started as its README says."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from metricsbus import load_run
from tests.support import tiny
from tests.support.ranks import free_port
from tests.support.runs import lines

RECIPES = Path(__file__).parents[1] / "integrations"


def torchrun(folder, recipe, *arguments):
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    command = [sys.executable, "-m", *launcher, RECIPES / recipe, *arguments]
    env = os.environ | {"ACCELERATE_USE_CPU": "true"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "arguments", "key", "count"),
    [
        ("stock_dpo.py", ["--slice_by", "source"], "eval_rewards/margins", 3),
        ("stock_grpo.py", ["--max_completion_length", "4"], "eval_empty", 3 * 8),
        ("mixin_trainer.py", [], "eval_longest", 3),
    ],
)
def test_a_trainer_recipe(recipe, arguments, key, count, tmp_path):
    tiny.model().save_pretrained(tmp_path / "model"), tiny.tokenizer().save_pretrained(tmp_path / "model")
    tiny.pairs(30).add_column("answer", ["a"] * 30).to_json(tmp_path / "data.jsonl")
    cpu = ["--config", RECIPES / "configs/cpu.yaml"] if "stock" in recipe else ["--use_cpu", "--ddp_backend", "gloo"]
    common = ["--model", "model", "--data", "data.jsonl", "--output_dir", "out", "--max_steps", "2"]
    torchrun(tmp_path, recipe, *cpu, *common, *arguments)
    [evaluation] = lines(tmp_path / "out", split="eval")
    assert evaluation["counts"][key] == len(lines(tmp_path / "out", "samples", "eval")) == count
    assert evaluation["exactness"]["eval_loss"] == "exact"


@pytest.mark.slow
def test_the_adapter_recipe(tmp_path):
    tiny.model(vocab_size=258).save_pretrained(tmp_path / "model")
    tiny.tokenizer(None).save_pretrained(tmp_path / "model")
    torchrun(tmp_path, "own_adapter.py", "model", "out")
    [evaluation] = lines(tmp_path / "out", split="eval")
    assert (evaluation["counts"]["eval_loss"], evaluation["exactness"]["eval_loss"]) == (15, "exact")
    examples = load_run(tmp_path / "out", "examples", splits="eval")
    assert sorted(examples.prompt) == [f"{a} + {b} =" for a in range(6, 9) for b in range(5)]
    assert examples.margin.mean() == pytest.approx(evaluation["metrics"]["eval_rewards/margins"])


@pytest.mark.slow
def test_the_accelerate_loop(tmp_path):
    epochs = [
        json.loads(line) for line in torchrun(tmp_path, "accelerate_loop.py").splitlines() if line.startswith("{")
    ]
    assert [epoch["examples"] for epoch in epochs] == [101] * 5 and epochs[-1]["error"] < epochs[0]["error"] / 100


@pytest.mark.parametrize(("name", "kind"), [("multi_gpu", "MULTI_GPU"), ("fsdp2", "FSDP")])
def test_accelerate_reads_the_gpu_configs(name, kind):
    assert load_config_from_file(str(RECIPES / "configs" / f"{name}.yaml")).distributed_type == kind
