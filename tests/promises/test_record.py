"""After any series of kills, relaunches and resumes, the record is the surviving run's `log_history`."""

import json
import os
import random
import resource
import shutil
import signal
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import pytest

from metricsbus import load_run
from tests.bus.test_resume import SAMPLES as FORMAT_1
from tests.bus.test_resume import recording_everything
from tests.promises.support import AfterStep, as_json, recorded, reward
from tests.support import stock, tiny
from tests.support.ranks import context, run_ranks
from tests.support.runs import assert_has, lines, no_notices, notices, windows

SAVING = {"save_strategy": "steps", "save_steps": 2}


def launch(out, number, resume=None, dies_at=None, how="raise", **config):
    """One `train()`. Every reward is `number`, so each log and example says which launch made it."""

    def die(step):
        if step == dies_at:
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise InterruptedError

    config = SAVING | {"max_steps": 8, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 4} | config
    trainer = stock.grpo(out, {}, reward("launch", lambda ids, step: float(number)), evals=tiny.prompts(2), **config)
    trainer.add_callback(AfterStep(die))
    trainer.train(None if resume is None else str(out / f"checkpoint-{resume}"))
    return as_json(trainer.state.log_history)


def dying(out, number, resume, dies_at, how, **config):
    if how == "raise":
        with pytest.raises(InterruptedError):
            launch(out, number, resume, dies_at, **config)
        return
    process = context.Process(target=launch, args=(out, number, resume, dies_at, how), kwargs=config)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def assert_made_by(out, launches, per_step=2):
    """`launches` says which one each step of the surviving run came from."""
    examples = load_run(out, "examples")
    expected = {("train", step, number): per_step for step, number in enumerate(launches, 1)}
    expected |= {("eval", step, launches[step - 1]): 4 for step in (4, 8)}
    assert Counter(zip(examples.split, examples.step, examples.reward, strict=True)) == expected
    assert Counter(load_run(out, "samples").reward) == Counter(examples.reward)


@pytest.mark.parametrize("how", ["raise", "kill"])
def test_a_resume_goes_back_to_its_own_run_past_a_relaunch(how, tmp_path):
    dying(tmp_path, 1, None, 7, how)
    dying(tmp_path, 2, None, 2, how)
    history = launch(tmp_path, 3, resume=6)
    assert recorded(tmp_path) == history
    assert [log["reward"] for log in history if "loss" in log] == [1] * 6 + [3] * 2
    assert_made_by(tmp_path, [1] * 6 + [3] * 2)
    moved = [load_run(path.parent) for path in tmp_path.glob("metricsbus/superseded/*/metrics.jsonl")]
    assert any(len(frame.query("key == 'reward' and value == 2")) for frame in moved)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_any_series_of_deaths_relaunches_and_resumes(seed, tmp_path):
    rng, saved = random.Random(seed), {None: []}
    config = {"logging_steps": rng.choice([1, 3])}
    for number in range(1, 5):
        resume = rng.choice(list(saved))
        dies_at = rng.randint((resume or 0) + 1, 8)
        dying(tmp_path, number, resume, dies_at, rng.choice(["raise", "kill"]), **config)
        before = saved[resume]
        saved |= {step: before + [number] * (step - len(before)) for step in range(len(before) + 2, dies_at, 2)}
    resume = rng.choice([step for step in saved if step])
    history = launch(tmp_path, 5, resume, **config)
    assert recorded(tmp_path) == history
    assert_made_by(tmp_path, saved[resume] + [5] * (8 - resume))


def relaunched_on_two_ranks(out):
    # Before transformers 5, CPU ranks cannot load an optimizer's state.
    dying(out, 1, None, 7, "raise", save_only_model=True)
    dying(out, 2, None, 2, "raise")
    return launch(out, 3, resume=6)


def test_two_ranks_go_back_to_their_own_run_too(tmp_path):
    assert run_ranks(2, relaunched_on_two_ranks, tmp_path)[0] == recorded(tmp_path)
    assert_made_by(tmp_path, [1] * 6 + [3] * 2, per_step=4)


def test_a_checkpoint_and_a_record_of_format_1_resume(tmp_path):
    def trainer():
        return stock.plain(tmp_path, {"slice_by": "source"}, also=recording_everything, **SAVING)

    whole = trainer()
    whole.train()
    folder, checkpoint = tmp_path / "metricsbus", tmp_path / "checkpoint-2"
    shutil.rmtree(folder)
    shutil.copytree(FORMAT_1 / "metricsbus", folder)
    shutil.copy(FORMAT_1 / "metricsbus_state.json", checkpoint)
    # The sample's logs all came after its checkpoint, so put one before it as well.
    later = lines(tmp_path)
    early = later[1] | {"step": 1, "time": later[1]["time"] - 60, "metrics": {"note": 1.0}, "exactness": {}}
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in [early, *later]))
    state = json.loads((checkpoint / "trainer_state.json").read_text())
    (checkpoint / "trainer_state.json").write_text(json.dumps(state | {"log_history": [{"note": 1.0, "step": 1}]}))

    resumed = trainer()
    with no_notices():
        resumed.train(str(checkpoint))
    assert recorded(tmp_path) == as_json(resumed.state.log_history)
    assert_has(
        windows(resumed)[0], {key: x for key, x in later[0]["metrics"].items() if key not in ("loss", "grad_norm")}
    )
    assert sorted(load_run(tmp_path, "samples").prompt) == sorted(f"<b>{n}</b>" for n in range(1, 14))
    assert load_run(folder / "superseded/1").equals(load_run(FORMAT_1))


def second_run(out):
    with notices() as heard:
        return launch(out, 2, save_strategy="no"), heard


@pytest.mark.parametrize("where", ["this process", "another process"])
def test_two_runs_at_once_are_kept_apart(where, tmp_path):
    others = []

    def meanwhile(step):
        if step == 3:
            others.extend([second_run(tmp_path)] if where == "this process" else run_ranks(1, second_run, tmp_path))

    first = stock.grpo(tmp_path, logging_steps=1)
    first.add_callback(AfterStep(meanwhile))
    first.train()
    [(history, heard)], apart = others, tmp_path / "metricsbus/concurrent/1"
    assert recorded(tmp_path) == as_json(first.state.log_history) and len(load_run(tmp_path, "examples")) == 10
    assert list(load_run(apart).query("key == 'reward' and split == 'train'").value) == [2] * 8
    assert len(history) == len(Path(apart, "metrics.jsonl").read_text().splitlines())
    assert_made_by(apart, [2] * 8)
    assert len(heard) == 1 and "concurrent" in heard[0]


def test_a_finished_trainer_that_is_still_alive_does_not_push_the_next_run_aside(tmp_path):
    first = stock.grpo(tmp_path, max_steps=1)
    first.train()
    assert launch(tmp_path, 2) == recorded(tmp_path)


def test_a_later_evaluation_does_not_pass_for_the_baseline(tmp_path):
    history = launch(tmp_path, 1, eval_on_start=True)
    stock.grpo(tmp_path, rewards=reward("launch", lambda ids, step: 2.0), evals=tiny.prompts(2)).evaluate()
    assert recorded(tmp_path)[:-1] == history and history[0]["step"] == 0
    prompts = load_run(tmp_path, "prompts")
    assert set(zip(prompts.split, prompts.mean_reward, strict=True)) == {("train", 1), ("eval", 1), ("eval (later)", 2)}


def test_a_new_output_dir_gets_a_record_of_its_own(tmp_path):
    trainer, histories = stock.grpo(tmp_path / "a", logging_steps=2), {}
    for name in "ab":
        trainer.args.output_dir = str(tmp_path / name)
        trainer.train()
        histories[name] = as_json(trainer.state.log_history)
    trainer.args.output_dir = str(tmp_path / "c")
    trainer.evaluate()
    histories["c"] = as_json(trainer.state.log_history[-1:])
    for name, history in histories.items():
        assert recorded(tmp_path / name) == history and len(load_run(tmp_path / name, "examples")) == 10
    assert not list(tmp_path.rglob("superseded"))


def with_files_of_40_kb(out):
    def also(trainer, inputs):
        trainer.metrics.samples(prompt=[os.urandom(3_500).hex() for _ in inputs["x"]])

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    results = []
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        trainer = stock.plain(out, also=also, logging_steps=1)
        for limit in (40_000, resource.RLIM_INFINITY):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            with notices() as heard:
                trainer.train()
            results.append((as_json(trainer.state.log_history), recorded(out), len(load_run(out, "samples")), heard))
    return results


def test_when_samples_no_longer_fit_metrics_go_on_and_nothing_turns_up_in_the_next_run(tmp_path):
    (history, record, rows, heard), (next_history, next_record, next_rows, _) = run_ranks(
        1, with_files_of_40_kb, tmp_path
    )[0]
    assert record == history and rows < 13
    assert any("lost" in message and "table" in message for message in heard), heard
    assert next_record == next_history and next_rows == 13


@pytest.mark.parametrize("again", ["evaluate", "resume"])
def test_two_evaluations_at_one_step_each_have_their_table(again, tmp_path):
    def make(**config):
        options = SAVING | {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 16}
        return stock.grpo(tmp_path, evals=tiny.prompts(16), **options | config)

    trainer = make(max_steps=2)
    trainer.train()
    if again == "evaluate":
        trainer.evaluate()
    else:
        make(max_steps=3, eval_on_start=True).train(str(tmp_path / "checkpoint-2"))
    for table, label in (("samples", "time"), ("examples", "evaluation")):
        rows = load_run(tmp_path, table, splits="eval", steps=2)
        assert list(rows.groupby(label).size()) == [32, 32]
        assert set(rows.groupby([label, "group"]).size()) == {2}


@pytest.mark.parametrize("damage", [{"metrics": [1]}, {"step": "two"}, {"counts": None}], ids=str)
def test_a_line_of_the_wrong_shape_is_skipped_by_a_resume_and_a_reader(damage, tmp_path):
    stock.plain(tmp_path, logging_steps=1, **SAVING).train()
    first, second, *rest = lines(tmp_path)
    damaged = "".join(json.dumps(line) + "\n" for line in [first, second | damage, *rest])
    (tmp_path / "metricsbus/metrics.jsonl").write_text(damaged)
    with notices():
        stock.plain(tmp_path, logging_steps=1, **SAVING).train(str(tmp_path / "checkpoint-4"))
    with notices() as heard:
        assert list(load_run(tmp_path).query("key == 'x'").step) == [1, 3, 4, 5, 6, 7]
    assert len(heard) == 1 and "metrics.jsonl" in heard[0]
