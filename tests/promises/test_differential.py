"""The same seeded run with and without the bus: it finishes, no weight moves, no key goes, and no number is spoiled."""

import gc
import os
import random
from collections import defaultdict

import pytest
from transformers import set_seed

from metricsbus import MetricsBus, load_run
from tests.promises import oddities, trainers
from tests.promises.witness import Witness
from tests.support.ranks import run_ranks
from tests.support.runs import notices, weights

QUICK = [("sft", "penalty"), ("dpo", "own keys"), ("grpo", "stock"), ("orpo", "own reduction"), ("rloo", "moved")]
CASES = [
    pytest.param(name, subclass, marks=() if (name, subclass) in QUICK else [pytest.mark.slow, pytest.mark.trl_latest])
    for name in trainers.RECIPES
    for subclass in oddities.SUBCLASSES
]


def built(out, name, subclass):
    """The trainer and the bus's arguments, which depend only on the names and on $DIFFERENTIAL_SEED."""
    rng, recipe = random.Random(f"{name} {subclass} {os.environ.get('DIFFERENTIAL_SEED', 0)}"), trainers.RECIPES[name]
    train_rows, eval_rows = recipe.rows(14, rng.randrange(99)), recipe.rows(5 if recipe.rewarded else 10, 100)
    columns, metric_names = oddities.with_columns(rng, train_rows, eval_rows), oddities.names(rng)
    kind = oddities.subclass(recipe.trainer_class(), subclass, metric_names[::2])
    rewards = oddities.rewards(rng, metric_names[1::2], may_be_missing=name != "online_dpo")
    config = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "learning_rate": 3e-3}
    config |= {"gradient_accumulation_steps": rng.choice([1, 2]), "max_steps": 4, "logging_steps": 2}
    config |= {"eval_strategy": "steps" if recipe.evaluates else "no", "eval_steps": 3, "seed": rng.randrange(99)}
    set_seed(0)
    trainer = trainers.build(recipe, kind, out, train_rows, eval_rows, rewards, **config)
    return trainer, {"columns": columns, "slice_by": columns[0]}


def by_step(trainer):
    merged = defaultdict(dict)
    for log in trainer.state.log_history:
        merged[log["step"]] |= {key: x for key, x in log.items() if not key.endswith(("_runtime", "_per_second"))}
    return dict(merged)


def with_the_bus(out, name, subclass):
    trainer, bus = built(out, name, subclass)
    trainer.add_callback(MetricsBus(**bus))
    with notices():
        trainer.train()
    return weights(trainer.model), by_step(trainer)


def alike(ours, theirs):
    return ours == pytest.approx(theirs, rel=2e-5, abs=2e-6, nan_ok=True)


def lacking(ours, theirs):
    return [(step, key) for step, log in theirs.items() for key in log if key not in ours.get(step, ())]


@pytest.mark.parametrize(("name", "subclass"), CASES)
def test_the_bus_changes_only_numbers_and_only_to_the_oracles(name, subclass, tmp_path):
    bare, _ = built(tmp_path / "bare", name, subclass)
    untrained = weights(bare.model)
    witness = Witness(bare, trainers.RECIPES[name].method, exact_loss=subclass != "penalty")
    bare.train()
    theirs = by_step(bare)
    trained, ours = with_the_bus(tmp_path / "bus", name, subclass)

    assert trained == weights(bare.model) != untrained
    assert not lacking(ours, theirs)
    changed = [
        (step, key, {"stock": value, "bus": ours[step][key], "oracle": witness.expected[step].get(key)})
        for step, log in theirs.items()
        for key, value in log.items()
        if not alike(ours[step][key], value) and not key.endswith("step_time")
    ]
    assert not [(step, key, seen) for step, key, seen in changed if not alike(seen["bus"], seen["oracle"])]
    if (name, subclass) in QUICK:
        assert changed, "these runs have uneven batches, so the comparison above must have had something to compare"
    assert set(load_run(tmp_path / "bus").step) == set(ours)


def each_trainer_twice(out):
    gc.freeze()  # as conftest.py does outside the ranks
    results = {}
    for number, name in enumerate(trainers.RECIPES):
        subclass = oddities.SUBCLASSES[number % len(oddities.SUBCLASSES)]
        bare, _ = built(out / name / "bare", name, subclass)
        bare.train()
        results[name] = (weights(bare.model), by_step(bare)), with_the_bus(out / name / "bus", name, subclass)
    return results


@pytest.mark.slow
@pytest.mark.trl_latest
def test_on_two_ranks_every_trainer_finishes_with_the_same_weights_and_all_its_keys(tmp_path):
    for results in run_ranks(2, each_trainer_twice, tmp_path, timeout=500):
        for name, ((bare, theirs), (trained, ours)) in results.items():
            assert trained == bare, name
            assert not lacking(ours, theirs), name
