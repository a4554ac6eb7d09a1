"""However few rows a table has, one is the window's highest KL, and `kl_spike` leads to that example."""

import pytest

from metricsbus import load_run
from tests.promises.support import AfterStep
from tests.store import trainers
from tests.store.trainers import examples
from tests.support import tiny
from tests.support.ranks import run_ranks
from tests.support.runs import lines, no_notices

SMALL = {"max_samples": 2}
#: A group lies on one rank or on two, a rollout may outlast its window, and a group may not fit the table.
RUNS = {
    "grpo": ("grpo", SMALL, {"logging_steps": 3, "save_strategy": "steps", "save_steps": 2}),
    "rloo": ("rloo", SMALL, {"logging_steps": 3}),
    "bundled": ("bundled grpo", SMALL, {"logging_steps": 3}),
    "split groups": ("grpo", SMALL, {"logging_steps": 2, "num_generations": 4, "max_steps": 6}),
    "long rollouts": ("grpo", SMALL, {"logging_steps": 1, "steps_per_generation": 3}),
}

pytestmark = pytest.mark.trl_latest


def train_all(out):
    for run, (name, bus, config) in RUNS.items():
        with no_notices():
            trainers.build(name, out / run, bus, eval_strategy="epoch", **config).train()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    run_ranks(2, train_all, out)
    return out


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_every_table_has_its_windows_highest_kl(trained, run):
    rows, every, tables = examples(trained / run), RUNS[run][2]["logging_steps"], load_run(trained / run, "samples")
    rows["log"] = rows.step.where(rows.split == "eval", -(-rows.step // every) * every)
    assert rows.groupby(["split", "log"]).ngroups == tables.groupby(["split", "step"]).ngroups >= 3
    for (split, step), window in rows.groupby(["split", "log"]):
        table = tables[(tables.split == split) & (tables.step == step)]
        highest, shown = window.loc[window.kl.idxmax()], table.loc[table.kl.idxmax()]
        assert len(table) == 2 and (shown.reward, shown.kl) == pytest.approx((highest.reward, highest.kl))


def wrecked(name, out, step, resume=None, **config):
    """The policy is its reference, until other weights take its place after `step`."""
    config |= {"save_strategy": "steps", "save_steps": 13, "max_steps": 15, "num_train_epochs": 9}
    trainer = trainers.build(name, out, SMALL, **config)
    trainer.ref_model.load_state_dict(tiny.model().state_dict())
    wreck = tiny.model(7, initializer_range=0.6).state_dict()
    weights = {step: wreck, step + 1: tiny.model().state_dict()}
    trainer.add_callback(AfterStep(lambda now: now in weights and trainer.model.load_state_dict(weights[now])))
    trainer.train(resume)
    [(logged, alert)] = [(log["step"], one) for log in lines(out) for one in log["alerts"] if one["name"] == "kl_spike"]
    return logged, alert


@pytest.mark.parametrize("name", ["grpo", "rloo"])
def test_kl_spike_quotes_the_highest_with_its_own_step_also_across_a_resume(name, tmp_path):
    logged, alert = wrecked(name, tmp_path, 12, logging_steps=3)
    rows = examples(tmp_path)
    highest = rows.loc[rows.kl.idxmax()]
    assert (logged, alert["step"], highest.step, alert["prompt_id"]) == (15, 13, 13, highest.prompt_id)
    assert f"{highest.kl:.3g}, for this completion of step 13: {highest.completion!r}" in alert["message"]
    # The checkpoint has the wrecked weights no more, so only its window knows of the spike.
    assert wrecked(name, tmp_path, 99, True, logging_steps=3)[1]["message"].endswith(alert["message"].partition(";")[2])


def test_a_spike_in_a_rollouts_second_use_names_the_step_that_stored_it(tmp_path):
    logged, alert = wrecked("grpo", tmp_path, 5, logging_steps=1, num_iterations=2)
    assert (logged, alert["step"]) == (6, 5)
    stored = examples(tmp_path, steps=5).query("prompt_id == @alert['prompt_id']")
    assert any(f"of step 5: {completion!r};" in alert["message"] for completion in stored.completion)
