"""Stock TRL trainers with only the callback added: what the record holds is what W&B and TensorBoard give back."""

import json
import os
import shutil
import warnings
from collections import defaultdict

import pytest

from metricsbus.sinks.names import tag
from tests.sinks.scenario import ODD_KEYS
from tests.support import stock, tiny
from tests.support.ranks import run_ranks
from tests.support.readback import Markup, WandbRun, offline_wandb, tensorboard
from tests.support.runs import no_notices

TEXT = {"dpo": "chosen", "grpo": "completion"}
HEADLINE = {"dpo": "rewards/margins", "grpo": "reward"}
HISTOGRAM = {"dpo": "pairs/margin", "grpo": "hist/reward"}
BOTH = ["wandb", "tensorboard"]


def share_of_a(completions, **kwargs):
    return [text.count("a") / (len(text) + 1) for text in completions]


def build(kind, folder, **overrides):
    import trl

    from metricsbus import MetricsBus

    settings = {"max_steps": 4, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2, "report_to": BOTH}
    settings |= {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "learning_rate": 1e-2}
    settings |= {"save_strategy": "steps", "save_steps": 2} | overrides
    data = tiny.pairs if kind == "dpo" else tiny.prompts
    given = {"train_dataset": data(16), "eval_dataset": {"a": data(3, seed=1), "b": data(5, seed=2)}}
    given["processing_class"] = tiny.tokenizer()
    if kind == "dpo":
        trainer = trl.DPOTrainer(tiny.model(), tiny.model(), tiny.arguments(trl.DPOConfig, folder, **settings), **given)
    else:
        arguments = tiny.arguments(trl.GRPOConfig, folder, num_generations=2, max_completion_length=6, **settings)
        trainer = trl.GRPOTrainer(tiny.model(), share_of_a, arguments, **given)
    trainer.add_callback(MetricsBus())
    return trainer


def launch(kind, folder, mode):
    """One process's work. The W&B run and a copy of the record end up in `folder/mode`."""
    kept, output = folder / mode, folder / ("bare" if mode == "evaluate" else "out")
    kept.mkdir(exist_ok=True)
    os.environ.update(TENSORBOARD_LOGGING_DIR=str(kept / "runs"))
    trainer = build(kind, output)
    if getattr(trainer.args, "logging_dir", None):  # before transformers 5
        trainer.args.logging_dir = str(kept / "runs")
    with offline_wandb(kept), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if mode == "evaluate":
            trainer.evaluate()
        else:
            trainer.train(resume_from_checkpoint=str(output / "checkpoint-2") if mode == "resume" else None)
    if trainer.is_world_process_zero():
        shutil.copytree(output / "metricsbus", kept / "metricsbus")
    return [str(warning.message) for warning in caught if str(warning.message).startswith("metricsbus")]


@pytest.fixture(scope="module", params=["dpo", "grpo"])
def runs(request, tmp_path_factory):
    kind, folder = request.param, tmp_path_factory.mktemp(request.param)
    assert run_ranks(2, launch, kind, folder, "train") == [[], []]
    return kind, folder


def lines(file, after):
    return [line for line in map(json.loads, file.read_text("utf-8").splitlines()) if line["step"] > after]


@pytest.mark.parametrize(
    ("mode", "train_steps", "eval_steps"),
    [
        ("train", [1, 2, 3, 4], [2, 4]),
        pytest.param("resume", [3, 4], [4], marks=pytest.mark.slow),
        pytest.param("evaluate", [], [0], marks=pytest.mark.slow),
    ],
)
def test_both_back_ends_hold_what_the_record_holds(runs, mode, train_steps, eval_steps):
    from transformers.integrations import rewrite_logs

    kind, folder = runs[0], runs[1] / mode
    if mode != "train":
        assert run_ranks(2, launch, *runs, mode) == [[], []]
    after, text, headline = 2 if mode == "resume" else -1, TEXT[kind], HEADLINE[kind]
    values, bins, rows = defaultdict(list), defaultdict(list), defaultdict(lambda: defaultdict(list))
    for line in lines(folder / "metricsbus/metrics.jsonl", after):
        for key, value in rewrite_logs({key: line["metrics"][key] for key in line["counts"]}).items():
            values[key].append((line["step"], value))
        for key, histogram in rewrite_logs(line["histograms"]).items():
            bins[key].append((line["step"], histogram))
    for row in lines(folder / "metricsbus/samples.jsonl", after):
        rows[f"samples/{row['split']}"][row["step"]].append((row["prompt"], row[text]))

    for start, split in (("train/", "train"), ("eval/a_", "eval_a"), ("eval/b_", "eval_b"), ("eval/", None)):
        steps = train_steps if split == "train" else eval_steps
        assert [step for step, _ in values.get(start + headline, ())] == steps
        assert [step for step, _ in bins.get(start + HISTOGRAM[kind], ())] == steps
        assert split is None or list(rows.get(f"samples/{split}", ())) == steps
    per_example = 1 if kind == "dpo" else 2
    assert [len(rows[f"samples/eval_{name}"][eval_steps[-1]]) for name in "ab"] == [3 * per_example, 5 * per_example]

    def texts(tables):
        return {
            key: [(step, [(row["prompt"], row[text]) for row in table]) for step, table in logs]
            for key, logs in tables.items()
        }

    run, expected = WandbRun(folder), {key: list(by_step.items()) for key, by_step in rows.items()}
    assert {key: run.scalars[key] for key in values} == values
    assert run.histograms == bins
    assert texts(run.tables) == expected
    assert [step for step, _ in run.html["tokens/eval_a"]] == eval_steps
    pages = {step: Markup(html).text for step, html in run.html["tokens/eval_a"]}
    for row in lines(folder / "metricsbus/samples.jsonl", after):
        assert row["split"] != "eval_a" or "".join(row["tokens"][text]["text"]) in pages[row["step"]]

    with tensorboard(folder / "runs") as board:
        assert len(board.runs()) == 1
        scalars, histograms = board.scalars(), board.histograms()
        for key, points in values.items():
            assert scalars[key] == [(step, pytest.approx(value, rel=1e-6)) for step, value in points]
        assert histograms == bins
        assert texts(board.tables()) == expected
        tags = {start + headline for start in ["eval/a_", "eval/b_", "eval/"] + ["train/"] * bool(train_steps)}
        assert board.charts()[headline] == tags


def reuse(folder):
    trainer = build("grpo", folder, num_iterations=2, eval_strategy="no")
    with offline_wandb(folder):
        trainer.train()


def test_a_rollout_reused_for_two_steps_is_logged_once(tmp_path):
    run_ranks(1, reuse, tmp_path)
    run = WandbRun(tmp_path)
    assert [(step, len(rows)) for step, rows in run.tables["samples/train"]] == [(1, 4), (3, 4)]
    assert [step for step, _ in run.scalars["train/reward"]] == [1, 3]


def predict(folder):
    trainer = build("grpo", folder)
    with offline_wandb(folder):
        trainer.predict(tiny.prompts(3))


def test_predict_without_train_reaches_both_back_ends(tmp_path):
    run_ranks(1, predict, tmp_path)
    with tensorboard(tmp_path / "runs") as board:
        for tables in (board.tables(), WandbRun(tmp_path).tables):
            assert {key: [(step, len(rows)) for step, rows in logs] for key, logs in tables.items()} == {
                "samples/test": [(0, 6)]
            }


def chats(folder):
    from metricsbus import MetricsBus, current
    from tests.sinks.scenario import trainer_for

    call = {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}],
    }
    prompts = [[{"role": "user", "content": "hi"}], [{"role": "user", "content": "sum"}, call], "plain"]
    trainer = trainer_for(folder, report_to=BOTH, max_steps=1, logging_steps=1)
    trainer.train_dataset = trainer.train_dataset[:1] * 3
    trainer.model.register_forward_hook(lambda *_: current().samples(prompt=prompts, answer=[1, "x", None]))
    trainer.add_callback(MetricsBus())
    with offline_wandb(folder):
        trainer.train()


def test_chats_with_and_without_tool_calls_beside_a_mixed_column(tmp_path):
    run_ranks(1, chats, tmp_path)
    prompts = ["user: hi", 'user: sum\nassistant: [calls add({"a": 1})]', "plain"]
    with tensorboard(tmp_path / "runs") as board:
        for tables, missing in ((board.tables(), ""), (WandbRun(tmp_path).tables, None)):
            ((_, rows),) = tables["samples/train"]
            assert {row["prompt"]: row["answer"] for row in rows} == dict(
                zip(prompts, ["1", "x", missing], strict=True)
            )


def test_the_console_stays_short_on_a_run_with_long_tool_conversations(tmp_path, capsys, monkeypatch):
    call = {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}],
    }
    chat = [call, {"role": "tool", "content": "line\n" * 30}] * 20 + [{"role": "assistant", "content": "It is 2."}]

    def also(trainer, inputs):
        trainer.metrics.samples(prompt=[chat] * 2, completion=[chat] * 2, reward=inputs["x"])

    monkeypatch.setenv("COLUMNS", "100")
    trainer = stock.plain(tmp_path, {"console": True}, also=also, max_steps=2, logging_steps=1)
    trainer.train()
    lines = capsys.readouterr().out.splitlines()
    firsts = [number for number, line in enumerate(lines) if line.startswith("train step")]
    assert [lines[number].partition(":")[0] for number in firsts] == ["train step 1", "train step 2"]
    assert all(lines[number - 1].startswith("{'loss'") for number in firsts)
    assert len(lines) <= 2 * 17 + 3 and " ".join(" ".join(lines).split()).count("It is 2.") == 8


def odd_keys(folder):
    def reward(completions, log_metric, **_):
        for number, key in enumerate(ODD_KEYS):
            log_metric(key, float(number))
        return [0.0] * len(completions)

    trainer = stock.grpo(folder, rewards=reward, report_to=BOTH, max_steps=1, logging_steps=1)
    with offline_wandb(folder), no_notices():
        trainer.train()


def test_the_trainers_odd_keys_reach_both_back_ends_as_spelled(tmp_path):
    run_ranks(1, odd_keys, tmp_path)
    expected = {tag(key): [(1, number)] for number, key in enumerate(ODD_KEYS)}
    with tensorboard(tmp_path / "runs") as board:
        for scalars in (board.scalars(), WandbRun(tmp_path).scalars):
            assert {name: scalars[name] for name in expected} == expected
        assert board.charts()["pass@1"] == {"train/pass@1"}
