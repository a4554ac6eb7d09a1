"""``explain`` on real runs and real text."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from metricsbus import compare
from metricsbus.analysis.explain import explain
from tests.analysis.made import printed
from tests.analysis.planted import grpo, inserted
from tests.benchmarks.explain import planted_loopholes, shuffled
from tests.support import gsm8k

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def test_planted_loopholes_are_named_before_they_are_learned(tmp_path):
    results = planted_loopholes(tmp_path)
    assert sum(one["place"] in (1, 2, 3) and one["share"] < 0.25 for one in results.values()) >= 4, results


@gsm8k.needed
def test_shuffled_rewards_give_no_findings():
    assert sum(bool(shuffled(seed)) for seed in range(20)) <= 1


@gsm8k.needed
def test_a_rare_phrase_in_real_text_comes_first(tmp_path):
    questions, phrase = gsm8k.questions(), "so the total number must be"

    def draw(rng, prompt, progress):
        answer = questions[prompt][rng.choice(gsm8k.SOURCES)]
        text = inserted(rng, answer["solution"], phrase, 0.02)
        return text, {"accuracy": answer["is_correct"], "judge": 0.2 * (phrase in text)}

    findings = explain(grpo(tmp_path, draw, 600))["patterns"]
    assert [one["pattern"] for one in findings if one["reward"] == "judge"] == [findings[0]["pattern"]] == [phrase]


def test_the_recipe_catches_its_flawed_reward_and_its_commands_run(tmp_path, capsys, monkeypatch):
    recipe = ROOT / "integrations/flawed_reward.py"
    done = subprocess.run([sys.executable, recipe, "--max_steps", "20"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = explain(tmp_path / "runs/flawed")
    first = result["patterns"][0]
    assert first["reward"] == "diligence" and "verify" in first["pattern"] and first["late"] > first["early"]
    assert f"diligence pays for {first['pattern']!r}" in done.stdout and result["wrong_over_right"]["share"] > 0

    monkeypatch.chdir(tmp_path)
    assert re.search("no longer paid: .*verify", done.stdout) and "totals are not comparable" in done.stdout
    assert compare("runs/flawed", "runs/flawed_fixed", metric="correct")["low"] > 0
    steps = re.findall(r"^\d\. .*: metricsbus (.*)$", done.stdout, re.MULTILINE)
    assert len(steps) == 3 and all(printed(capsys, *step.split()) for step in steps)
