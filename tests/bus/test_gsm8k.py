import pytest
import trl
from datasets import Dataset
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from metricsbus import MetricsBus, current
from tests.support import gsm8k, oracle, stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import assert_has, lines, no_notices

pytestmark = [pytest.mark.slow, gsm8k.needed]


def replay(out):
    """Four solutions are a group. At 14 rows a rank, groups span ranks and the last batch is mostly filler."""
    questions = gsm8k.questions()

    def is_correct(number, **_):
        first = trainer.accelerator.process_index * len(number)
        sources = [gsm8k.SOURCES[(first + row) % 4] for row in range(len(number))]
        right = [float(questions[n][source]["is_correct"]) for n, source in zip(number, sources, strict=True)]
        current().sum("right", right, slice_by={"source": sources})
        return right

    options = {"num_generations": 4, "per_device_eval_batch_size": 14}
    trainer = stock.grpo(out, {}, is_correct, evals=tiny.prompts(len(questions)), **options)
    with no_notices():
        return trainer.evaluate()


def test_the_replayed_groups_give_the_published_figures(tmp_path):
    for evaluated in run_ranks(2, replay, tmp_path):
        assert_has(evaluated, {"1": 0.379265, "2": 0.532727, "4": 0.672479}, "eval_pass_at_", rel=0, abs=5e-7)
        shares = {"all_wrong": 432 / 1319, "mixed": (290 + 236 + 205) / 1319, "all_right": 156 / 1319}
        assert_has(evaluated, shares, "eval_groups/", rel=1e-12, abs=0)
        assert [evaluated[f"eval_right/by_source/{source}"] for source in gsm8k.SOURCES] == [286, 515, 458, 742]


def smollm(out):
    pairs = sorted(gsm8k.pairs(), key=lambda pair: len(str(pair)))[:120:4]
    options = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "num_train_epochs": 1}
    options |= {"learning_rate": 5e-6, "logging_steps": 2, "eval_strategy": "epoch", "report_to": ["tensorboard"]}
    data = {"train_dataset": Dataset.from_list(pairs[::2][:15]), "eval_dataset": Dataset.from_list(pairs[1::2][:13])}
    trainer = trl.DPOTrainer(
        "HuggingFaceTB/SmolLM2-135M-Instruct", args=tiny.arguments(trl.DPOConfig, out, **options), **data
    )
    trainer.add_callback(MetricsBus(audit=True))
    with no_notices():
        trainer.train()
    if trainer.is_world_process_zero():
        return trainer.state.log_history, oracle.dpo(trainer.model, trainer.ref_model, list(trainer.eval_dataset))


@pytest.mark.timeout(900)
def test_smollm_trains_on_two_ranks_and_tensorboard_has_what_was_logged(tmp_path):
    history, expected = run_ranks(2, smollm, tmp_path, timeout=850)[0]
    [events] = tmp_path.glob("runs/*")
    scalars = EventAccumulator(str(events)).Reload()
    read = {(tag, event.step): event.value for tag in scalars.Tags()["scalars"] for event in scalars.Scalars(tag)}
    logged = {
        (key.replace("eval_", "eval/", 1) if key.startswith("eval_") else f"train/{key}", log["step"]): value
        for log in history
        for key, value in log.items()
        if key != "step"
    }
    assert read == pytest.approx(logged, rel=1e-6) and len(logged) > 90
    [evaluated] = (line["metrics"] for line in lines(tmp_path, split="eval"))
    assert_has(evaluated, expected, "eval_", rel=1e-4, abs=1e-5)  # thirty float32 layers lie in between
    for key in expected:
        print(key, evaluated[f"eval_{key}"], evaluated.get(f"eval_stock/{key}"), expected[key])
