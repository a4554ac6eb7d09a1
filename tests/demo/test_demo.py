import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.runs import lines

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def demo(folder, *arguments, program=(sys.executable, "-m", "metricsbus")):
    done = subprocess.run(
        [*program, "demo", *map(str, arguments)], cwd=folder, capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stdout + done.stderr
    # Which dataset columns are kept is always said. Anything else would be a warning or an alert.
    assert "metricsbus:" not in done.stderr.replace("metricsbus: keeping the dataset columns", "", 1), done.stderr
    return done.stdout


@pytest.mark.parametrize("seed", [0, 1])  # tests.benchmarks.demo runs more
def test_the_demo_learns_and_raises_no_alert(seed, tmp_path):
    printed, out = demo(tmp_path, "--seed", seed), tmp_path / "runs" / "demo"
    for method, key, gain in (("dpo", "eval_rewards/accuracies", 0.7), ("grpo", "eval_reward", 0.05)):
        first, *_, last = (line["metrics"] for line in lines(out / method, split="eval"))
        assert last[key] > first[key] + gain
        assert f"{last[key]:.4f}" in printed and f"{last[key.replace('_', '_stock/', 1)]:.4f}" in printed
        assert not any(line["alerts"] for line in lines(out / method))
        assert {row["split"] for row in lines(out / method, "samples")} == {"train", "eval"}
    explained = printed.partition("$ metricsbus explain runs/demo/grpo\n")[2]
    assert all(text in explained for text in ("step 160", "closeness", "What is paid for", "Where the time goes"))
    assert (out / "report.html").stat().st_size > 0 and "tensorboard --logdir runs/demo\n" in printed
    _, *verdicts = printed.split("$ metricsbus check ")
    assert [verdict.split()[0] for verdict in verdicts] == ["runs/demo/dpo", "runs/demo/grpo"]
    assert all("No problem found." in verdict for verdict in verdicts) and "TensorBoard" not in verdicts[-1]


@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_on_a_users_own_model_and_data(method, tmp_path):
    tiny.model().save_pretrained(tmp_path / "model"), tiny.tokenizer().save_pretrained(tmp_path / "model")
    rows = [row | {"answer": "abc"} for row in tiny.pairs(9, chat=True)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    demo(tmp_path, method, "--model", "model", "--data", "data.jsonl", "--steps", 2)
    shown = {row["prompt"] for row in lines(tmp_path / "runs/demo" / method, "samples")}
    assert shown and shown <= {f"user: {row['prompt'][0]['content']}" for row in rows}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(source, tmp_path):
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
        [target] = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", target], check=True)
    # The dependencies are borrowed by path, which leaves out the checkout's editable install.
    [site] = (tmp_path / "env").glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib") + os.linesep)
    where = subprocess.check_output(
        [python, "-c", "import metricsbus; print(metricsbus.__file__)"], cwd=tmp_path, text=True
    )
    assert Path(where.strip()).is_relative_to(site) and (site / "metricsbus" / "py.typed").exists()
    assert "stock TRL" in demo(tmp_path, "--steps", 2, program=[python.with_name("metricsbus")])
    assert (tmp_path / "runs/demo/report.html").exists()
