"""A new metric is one declared formula: the log, the slices and the self-check need nothing more."""

import statistics

import pytest

from metricsbus.measures import declared
from metricsbus.observations.online import PolicyUpdate
from tests.support import stock
from tests.support.runs import lines, no_notices


@pytest.fixture
def policy_logprob():
    @declared.metric("policy/logprob", PolicyUpdate)
    def logprob(seen):
        return seen.tokens.logprobs, seen.tokens.mask

    yield
    del declared.FORMULAS[logprob]
    declared._chosen.cache_clear()


def test_a_declared_metric_is_logged_and_sliced(policy_logprob, tmp_path):
    with no_notices():
        evaluated = stock.grpo(tmp_path, {"slice_by": "number"}).evaluate()
    logprobs = [x for row in lines(tmp_path, "samples") for x in row["tokens"]["completion"]["logprob"]]
    assert evaluated["eval_policy/logprob"] == pytest.approx(statistics.fmean(logprobs), abs=1e-3)
    assert "eval_policy/logprob/by_number/0" in evaluated
