import json
import math
import runpy
import statistics
import sys
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.ranks import run_ranks

RECIPE = Path(__file__).parents[2] / "integrations" / "core_trainer.py"


def run_recipe(*arguments):
    sys.argv = [str(RECIPE), *map(str, arguments)]
    runpy.run_path(str(RECIPE), run_name="__main__")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_trainer_that_only_calls_the_core_gets_metrics_and_tables(ranks, tmp_path):
    tiny.model(vocab_size=258).save_pretrained(tmp_path / "model")
    tiny.tokenizer(None).save_pretrained(tmp_path / "model")
    run_ranks(ranks, run_recipe, tmp_path / "model", tmp_path)
    logs, rows = (
        [json.loads(line) for line in (tmp_path / "metricsbus" / name).read_text().splitlines()]
        for name in ("metrics.jsonl", "samples.jsonl")
    )
    assert {"rewards/accuracies", "logps/chosen", "entropy", "num_tokens"} <= set(logs[0]["metrics"])
    assert sum(row["split"] == "train" for row in rows) == 30
    evaluated = [row for row in rows if row["split"] == "eval"]
    assert [(row["prompt"], row["chosen"], row["rejected"]) for row in evaluated] == [
        (f"{a} + {b} =", f" {a + b}", f" about {a + b + 1}") for a in (6, 7) for b in range(5)
    ]
    [metrics] = [log["metrics"] for log in logs if log["split"] == "eval"]
    margins = [row["margin"] for row in evaluated]
    assert metrics["eval_rewards/margins"] == pytest.approx(statistics.mean(margins)) != 0
    assert metrics["eval_loss"] == pytest.approx(statistics.mean(math.log1p(math.exp(-margin)) for margin in margins))
