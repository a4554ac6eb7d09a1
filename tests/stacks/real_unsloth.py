"""Unsloth's own trainers, on a CPU. `tests/test_stacks.py` runs this with Unsloth and a TRL that it takes."""

from functools import partial
from itertools import chain
from statistics import fmean, stdev

import pytest

from tests.stacks.with_unsloth import FastLanguageModel, rl

# isort: split
import trl

from metricsbus import load_run
from tests.stacks import support
from tests.stacks.support import EVAL_PROMPTS, PROMPTS, TEXTS, dpo, finished, grpo, sft, with_and_without
from tests.support import oracle, tiny
from tests.support.runs import assert_has, lines

IS_OLD = trl.__version__.startswith("0.")
#: Unsloth's defaults need a GPU, or several processes to prepare the data.
ON_A_CPU = {"optim": "adamw_torch", "gradient_accumulation_steps": 1, "warmup_steps": 0}
OFFLINE = ON_A_CPU | {"dataset_num_proc": None}


def as_loaded(make, out, bus, **options):
    """Unsloth cannot load a model on a CPU, so a plain one gets the parts of its own that its trainers use."""
    trainer = make(out, bus, **options)
    model = trainer.model
    model.for_training = partial(FastLanguageModel.for_training, model)
    model.for_inference = partial(FastLanguageModel.for_inference, model)
    if make is dpo:
        for one in (model, trainer.ref_model):
            rl._install_grpo_hidden_states_forward_wrapper(one)
    return trainer


TRAINERS = {
    # On two ranks, the second gets a last batch of nothing but filler.
    "grpo": partial(as_loaded, grpo, beta=0.0, per_device_eval_batch_size=2, **ON_A_CPU),
    "dpo": partial(as_loaded, dpo, **OFFLINE),
    "sft": partial(as_loaded, sft, **OFFLINE),
}


def scenarios(out):
    runs = {}
    for name, make in TRAINERS.items():
        trainer = make(out / name, {})
        assert type(trainer).__name__ == f"Unsloth{name.upper()}Trainer"
        runs[name] = finished(trainer)
        runs[name].used_hidden_states = hasattr(trainer, "_unsloth_dpo_chunked_calls")
        if support.rank_count() == 1:
            learning = {"learning_rate": 0.05, "max_steps": 2, "logging_steps": 1}
            runs[f"{name}_learning"] = with_and_without(make, out / f"{name}_learning", **learning)
    return runs


@pytest.fixture(scope="module")
def all_runs(tmp_path_factory):
    return support.on_ranks((1, 2), scenarios, tmp_path_factory.mktemp("unsloth"))


@pytest.fixture(params=[1, 2], ids="{} ranks".format)
def ranks(request):
    return request.param


@pytest.mark.parametrize("name", TRAINERS)
def test_the_bus_changes_no_weight_and_keeps_every_key(all_runs, name):
    run = all_runs[1][1][f"{name}_learning"]
    assert run.weights == run.stock.weights != support.weights(tiny.model())
    assert len(run.warned) == (name != "dpo")
    assert all(theirs.keys() <= ours.keys() for ours, theirs in zip(run.logs, run.stock.logs, strict=True))


def dapo_loss(groups):
    """On policy, with no KL. Unsloth masks the completions that were cut off, but the old TRL divides by them too."""
    total = tokens = 0
    for group in groups:
        known = [one["total"] or 0 for one in group if IS_OLD or one["total"] is not None]
        for one in group:
            advantage = ((one["total"] or 0) - fmean(known)) / (stdev(known) + 1e-4) if len(known) == 2 else 0
            has_ended = one["ids"][-1] == tiny.EOS
            total -= advantage * len(one["ids"]) if has_ended else 0
            tokens += len(one["ids"]) if has_ended or IS_OLD else 0
    return total / tokens


def test_grpo_has_exact_rollouts_and_a_loss_weighted_by_tokens(all_runs, ranks):
    out, [warning] = all_runs[ranks][0] / "grpo", all_runs[ranks][1]["grpo"].warned
    assert "cannot follow" in warning and "kl" in warning
    for split, prefix, prompts in (("train", "", PROMPTS), ("eval", "eval_", EVAL_PROMPTS)):
        groups, line = support.groups_of(prompts), lines(out, split=split)[0]
        expected = support.rollout_values(groups)
        if not IS_OLD:
            current = oracle.grpo(tiny.model(), tiny.model(), groups, support.WEIGHTS, old=0, beta=0)
            expected = {key: current[key] for key in expected}
        assert_has(line["metrics"], expected, prefix)
        assert {line["exactness"][prefix + key] for key in expected} == {"exact"}
        assert line["exactness"][prefix + "kl"] == "re-weighted"
        assert support.stored_rollouts(load_run(out, "examples", splits=split)) == support.rollout_rows(groups)
    assert_has(line["metrics"], {"eval_loss": dapo_loss(groups)}, abs=1e-5)
    assert line["exactness"]["eval_loss"] == "exact"


def test_dpo_is_exact_though_its_model_gives_hidden_states(all_runs, ranks):
    out, run, expected = all_runs[ranks][0] / "dpo", all_runs[ranks][1]["dpo"], support.pair_values()
    assert run.warned == [] and run.used_hidden_states
    assert_has(lines(out, split="train")[0]["metrics"], oracle.without(expected, "loss"))
    line = lines(out, split="eval")[0]
    assert_has(line["metrics"], expected, "eval_")
    assert {line["exactness"][f"eval_{key}"] for key in expected} == {"exact"}
    rows = load_run(out, "examples", splits="train")
    assert sorted(zip(rows.prompt, rows.chosen, strict=True)) == sorted(
        (x["prompt"], x["chosen"]) for x in tiny.pairs()
    )


def test_sft_has_its_rows_and_a_loss_weighted_by_tokens(all_runs, ranks):
    out, [warning] = all_runs[ranks][0] / "sft", all_runs[ranks][1]["sft"].warned
    assert "no per-token log-probs" in warning
    rows = load_run(out, "examples", splits="train")
    expected = sorted((row["prompt"], row["completion"], len(row["completion"]) + 1) for row in TEXTS)
    assert sorted(zip(rows.prompt, rows.completion, rows.length, strict=True)) == expected
    line, losses = lines(out, split="eval")[0], support.text_losses()
    if ranks == 2:  # the last text shares its batch with the first three, as filler, and so gets their common mean
        losses[-1] = [fmean(chain(losses[-1], *losses[:3]))] * len(losses[-1])
    assert_has(line["metrics"], {"eval_loss": fmean(chain(*losses))})
    assert line["exactness"]["eval_loss"] == ("exact" if ranks == 1 else "re-weighted")
