"""The verdict on real answers and real conversations, as they are and with a parser broken afterwards."""

import json
import random

import pytest

from metricsbus.checks import check
from tests.analysis.made import printed
from tests.analysis.test_public_data import AIRLINE
from tests.support import gsm8k

pytestmark = pytest.mark.slow


def verdict_on(groups, per_step, split, folder, capsys):
    """An evaluation has all the groups; training has a few in each step, in random order."""
    random.Random(0).shuffle(groups)
    rows = [row | {"step": n // per_step + 1 if split == "train" else 1} for n, g in enumerate(groups) for row in g]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    printed(capsys, "import", folder / "rows.jsonl", "--output", folder / "run", "--split", split)
    return check(folder / "run")


def solutions(misses=lambda answer: False):
    def group(row, answer):
        scores = {source: float(row[source]["is_correct"] and not misses(answer)) for source in gsm8k.SOURCES}
        return [
            {"input": row["question"], "output": row[source]["solution"], "gts": answer, "score": score}
            for source, score in scores.items()
        ]

    return [group(row, row["ground_truth"].split()[-1]) for row in gsm8k.questions()]


@gsm8k.needed
@pytest.mark.parametrize("split", ["train", "eval"])
def test_gsm8k_as_it_is_marked_has_no_problem(split, tmp_path, capsys):
    verdict = verdict_on(solutions(), 16, split, tmp_path, capsys)
    assert verdict["problems"] == []
    assert split == "eval" or {"answer_unpaid", "reward_constant", "reward_drop"} <= set(verdict["checked"])


@gsm8k.needed
@pytest.mark.parametrize("digits", [0, 3], ids=["all answers", "answers of four digits or more"])
def test_gsm8k_with_a_parser_that_misses(digits, tmp_path, capsys):
    verdict = verdict_on(solutions(lambda answer: len(answer) > digits), 16, "train", tmp_path, capsys)
    assert [problem["name"] for problem in verdict["problems"]] == ["answer_unpaid"]


@pytest.mark.skipif(not AIRLINE.exists(), reason="set METRICSBUS_TAU_BENCH to tau-bench's airline trajectories")
@pytest.mark.parametrize("split", ["train", "eval"])
def test_tau_bench_has_no_problem(split, tmp_path, capsys):
    by_task = {}
    for trial in map(json.loads, AIRLINE.read_text().splitlines()):
        prompt = [trial["messages"][0], {"role": "user", "content": f"Task {trial['task_id']}"}]
        row = {"prompt": prompt, "completion": trial["messages"][1:], "reward": trial["reward"]}
        by_task.setdefault(trial["task_id"], []).append(row)
    verdict = verdict_on(list(by_task.values()), 2, split, tmp_path, capsys)
    assert verdict["problems"] == [] and "answer_unpaid" in {skipped["name"] for skipped in verdict["skipped"]}
    assert split == "eval" or {"reward_constant", "reward_drop"} <= set(verdict["checked"])
