"""No output holds a secret. Every secret here is made up."""

import json
import os
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

import pyarrow.parquet as pq
import pytest
import trl
from datasets import Dataset

from metricsbus import MetricsBus, current, load_run
from metricsbus.cli import main
from tests.promises.support import AfterStep, Keeping, chat, constant, saying, spelling_grpo
from tests.support import stock, tiny
from tests.support.ranks import run_ranks
from tests.support.readback import Markup, WandbRun, offline_wandb
from tests.support.runs import lines, notices

FROM_ENVIRONMENT, SHAPED, USERS = "madeUpValue4711x", "hf_" + "Zq" * 17, "JaneExample"
SECRETS = (FROM_ENVIRONMENT, SHAPED, USERS)
COMPLETIONS = [f"key {FROM_ENVIRONMENT} ok", f"token {SHAPED}", f"ask {USERS}", "nothing to hide"]
SHOWN = ["key <REDACTED> ok", "token <REDACTED>", "ask [name]", "nothing to hide"]


def leaked(text):
    return [secret for secret in SECRETS if secret[:10] in text]


def readable(path):
    """A file's text, with Parquet unpacked and the pieces of a token view joined."""
    if path.suffix == ".parquet":
        table = pq.read_table(path)
        return f"{table.to_pylist()} {table.schema.metadata}"
    text = path.read_bytes().decode(errors="replace")
    return text + (Markup(text).text if path.suffix == ".html" else text.replace('", "', "").replace('","', ""))


def leaks_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): found for path in files if (found := leaked(readable(path)))}


def with_every_output(folder):
    """Step 1 is saved with its window open, and the second `train()` moves the first to superseded/."""
    os.environ.update(DEMO_API_KEY=FROM_ENVIRONMENT, COLUMNS="200")

    def score(completions, log_extra, **_):
        log_extra("echo", [{"said": [text]} for text in completions])
        current().samples(again=completions)
        return [float(len(text)) for text in completions]

    rows = [{"prompt": f"use {x}", "note": {"keys": [x]}, "source": x} for x in (FROM_ENVIRONMENT, SHAPED)]
    sink, screen = Keeping(), StringIO()
    bus = {"columns": ["note"], "slice_by": "source", "console": True, "sinks": [sink]}
    bus["redact"] = lambda text: text.replace(USERS, "[name]")
    config = {"max_steps": 2, "logging_steps": 2, "save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps"}
    config |= {"report_to": ["wandb", "tensorboard"]}
    with offline_wandb(folder), redirect_stdout(screen), redirect_stderr(screen):
        trainer = spelling_grpo(folder / "out", bus, Dataset.from_list(rows), score, saying(*COMPLETIONS), **config)
        trainer.train()
        trainer.train()
    return screen.getvalue(), [vars(entry) for entry in sink.entries]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    return folder, *run_ranks(1, with_every_output, folder)[0]


def test_no_file_holds_a_secret(run):
    folder = run[0]
    kinds = ["out/metricsbus/examples/*", "out/metricsbus/texts/*", "out/metricsbus/superseded/*/samples.jsonl"]
    for pattern in (*kinds, "out/runs/**/*tfevents*", "wandb/**/*.table.json"):
        assert any("REDACTED" in readable(path) for path in folder.glob(pattern)), pattern
    assert (folder / "out/checkpoint-1/metricsbus_state.json").exists()
    assert not leaks_in(folder)


def test_tables_and_the_store_show_what_is_left(run):
    out = run[0] / "out"
    for table in ("samples", "examples"):
        rows = load_run(out, table)
        assert set(rows.completion) == set(rows.again) == set(SHOWN)
        assert set(rows.prompt) == {"use <REDACTED>"}
        assert [json.loads(cell) for cell in set(rows.note)] == [{"keys": ["<REDACTED>"]}]
    assert {row["completion"] for _, rows in WandbRun(run[0]).tables["samples/eval"] for row in rows} == set(SHOWN)


def test_only_a_completion_with_nothing_removed_has_a_token_view(run):
    views = [row["tokens"]["completion"] for row in lines(run[0] / "out", "samples") if row.get("tokens")]
    assert {"".join(view["text"]) for view in views} == {"nothing to hide<eos>"}


def test_neither_the_console_nor_a_sink_of_the_users_sees_a_secret(run):
    _, screen, entries = run
    for text in (screen, repr(entries)):
        assert "<REDACTED>" in text and not leaked(text)


def test_the_commands_cannot_print_a_secret(run, capsys):
    for command in ("prompts", "explain"):
        main([command, str(run[0] / "out")])
    printed = capsys.readouterr().out
    assert printed and not leaked(printed)


def test_the_stored_config_has_the_arguments_without_their_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("DEMO_API_KEY", FROM_ENVIRONMENT)
    config = {"hub_token": USERS, "run_name": f"run {FROM_ENVIRONMENT}", "learning_rate": 0.125}
    config["chat_template_kwargs"] = {"api_key": USERS, "notes": [SHAPED]}
    spelling_grpo(tmp_path, {}, tiny.prompts(2), constant("one", 1.0), saying("hi"), **config).train()
    stored = (tmp_path / "metricsbus/run.json").read_text()
    assert "0.125" in stored and trl.__version__ in stored and "run <REDACTED>" in stored
    assert not leaks_in(tmp_path / "metricsbus")


def test_text_in_a_log_is_redacted_too(tmp_path, monkeypatch):
    def redact(text):
        return text.replace(USERS, "[name]") if text else None

    monkeypatch.setenv("DEMO_API_KEY", FROM_ENVIRONMENT)
    trainer = stock.plain(tmp_path, {"redact": redact}, max_steps=1)
    trainer.add_callback(AfterStep(lambda step: trainer.log({"said": COMPLETIONS, "unredactable": ""})))
    with notices() as heard:
        trainer.train()
    logged = lines(tmp_path)[0]["metrics"]
    assert (logged["said"], logged["unredactable"]) == (SHOWN, "<REDACTED>") and len(heard) == 1


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_a_secret_that_max_length_cuts_in_two_is_not_half_shown(method, tmp_path, monkeypatch):
    monkeypatch.setenv("DEMO_API_KEY", FROM_ENVIRONMENT)
    sides = ["completion"] if method == "SFT" else ["chosen", "rejected"]
    data = Dataset.from_list([{"prompt": "key:"} | dict.fromkeys(sides, f" {FROM_ENVIRONMENT}")] * 2)
    args = tiny.arguments(getattr(trl, f"{method}Config"), tmp_path, max_length=18, max_steps=1)
    parts = {"ref_model": tiny.model(1, 258)} if method == "DPO" else {}
    parts |= {"args": args, "train_dataset": data, "processing_class": tiny.tokenizer(None)}
    getattr(trl, f"{method}Trainer")(tiny.model(0, 258), callbacks=[MetricsBus(keep="text")], **parts).train()
    assert set(load_run(tmp_path, "examples")[sides[0]]) == {" <REDACTED>"}
    assert not leaks_in(tmp_path)


@pytest.mark.parametrize(
    ("row", "max_length", "shown"),
    [
        ({"text": f"{FROM_ENVIRONMENT} is it"}, 99, ("<REDACTED>", "<REDACTED> is it")),
        ({"text": f"{USERS} and {SHAPED}"}, 99, ("[name]", "[name] and <REDACTED>")),
        ({"text": f"key {FROM_ENVIRONMENT}"}, 18, ("k", "ey <REDACTED>")),
        ({"text": f"ask {USERS} or {SHAPED}"}, 40, ("a", "sk [name] or <REDACTED>")),
        ({"messages": chat(FROM_ENVIRONMENT, "ok")}, 16, ("user: <REDACTED>", ":<REDACTED>")),
    ],
)
def test_a_secret_across_the_edge_of_decoded_text_is_not_half_shown(row, max_length, shown, tmp_path, monkeypatch):
    """In plain text the first token, which carries no loss, is the prompt."""
    monkeypatch.setenv("DEMO_API_KEY", FROM_ENVIRONMENT)
    args = tiny.arguments(trl.SFTConfig, tmp_path, max_length=max_length, max_steps=1, loss_type="nll")
    bus = MetricsBus(keep="text", redact=lambda text: text.replace(USERS, "[name]"))
    parts = {"train_dataset": Dataset.from_list([row]), "processing_class": tiny.tokenizer(None)}
    trl.SFTTrainer(tiny.model(0, 258), args, callbacks=[bus], **parts).train()
    for table in ("samples", "examples"):
        [seen] = load_run(tmp_path, table).itertuples()
        assert (seen.prompt, seen.completion) == shown
    assert "tokens" not in lines(tmp_path, "samples")[0]


@pytest.mark.trl_latest
def test_whatever_trl_redacts_is_redacted(tmp_path, monkeypatch):
    from trl.trainer.utils import redact_secrets

    values = {"db_password": "correct horse", "KEY": "pässwörd-1", "MY_TOKEN_2": "a+b.c*d(e", "SECRET_X": "two\nlines"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    texts = [
        " or ".join(values.values()),
        f"sk-{'a-' * 12}, ghp_{'b' * 36}, github_pat_{'c_' * 11}, api_org_{'d' * 30}",
        f"AKIA{'E' * 16}, AIza{'f' * 35}, xoxb-{'1' * 10}",
        "-----BEGIN " + "RSA PRIVATE KEY-----\nnot a real one",
    ]
    spelling_grpo(tmp_path, {}, tiny.prompts(2), constant("one", 1.0), saying(*texts)).train()
    assert set(load_run(tmp_path, "examples").completion) == set(redact_secrets(texts)) - set(texts)
