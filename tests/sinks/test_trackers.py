"""Trackio and MLflow, read back from their real local stores."""

import contextlib
import gc
import io
import json
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from metricsbus import Entry, MetricsBus, current
from metricsbus.sinks.choose import from_trainer
from metricsbus.sinks.mlflow import KeyNames, MLflowSink
from tests.sinks.scenario import HAS_TRACKIO, jpeg, needs_trackio
from tests.support import stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import no_notices

TEXTS = ["**bold** ![x](http://localhost/x.png) <b>&amp;</b>", "a\nb\tc 准确率 " + "long " * 100, "", "NaN"]
ALERT = {"name": "kl_spike", "message": "KL rose to 9."}


def local_stores(folder, store="sqlite"):
    uri = f"sqlite:///{folder}/mlflow.db" if store == "sqlite" else (folder / "mlruns").as_uri()
    os.environ.update(MLFLOW_TRACKING_URI=uri, MLFLOW_ALLOW_FILE_STORE="true")
    os.chdir(folder)
    if not HAS_TRACKIO:
        return
    # Trackio reads its folder from the environment on import, which TRL has done already.
    import trackio.utils

    old = trackio.utils.TRACKIO_DIR
    for module in [module for name, module in sys.modules.items() if name.partition(".")[0] == "trackio"]:
        for name, value in vars(module).items():
            if isinstance(value, Path) and value.is_relative_to(old):
                setattr(module, name, folder / "trackio" / value.relative_to(old))


def from_trackio():
    from trackio.sqlite_storage import SQLiteStorage

    [run] = SQLiteStorage.get_runs("huggingface")
    logs = SQLiteStorage.get_logs("huggingface", run)
    return {"logs": logs, "alerts": SQLiteStorage.get_alerts("huggingface", run)}


def from_mlflow():
    import mlflow

    mlflow.flush_async_logging()
    client = mlflow.MlflowClient()
    [run] = client.search_runs(["0"])
    folder = Path(client.download_artifacts(run.info.run_id, ""))
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
    tables = {}
    for name in sorted(name for name in files if name.endswith(".json")):
        content = json.loads(files[name], parse_constant=pytest.fail)
        tables[name] = [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]
    history = {
        key: [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, key)]
        for key in run.data.metrics
    }
    return {"files": files, "tables": tables, "tags": run.data.tags, "history": history}


def trained(folder, store, trackers):
    """A stock DPO run whose fourth step raises an alert, and whose keys clash as paths in both ways."""
    import trl

    class Recording(trl.DPOTrainer):
        def compute_loss(self, *args, **kwargs):
            for key in ("rewards", "loss/extra"):
                current().mean(key, 1.0)
            current().mean("broken", float("nan") if self.state.global_step == 3 and self.model.training else 1.0)
            return super().compute_loss(*args, **kwargs)

    local_stores(folder, store)
    options = {"max_steps": 4, "logging_steps": 2, "eval_strategy": "steps", "per_device_train_batch_size": 2}
    trainer = stock.dpo(folder / "out", {"slice_by": "source"}, kind=Recording, report_to=trackers, **options)
    with no_notices():
        trainer.train()
    found = {"history": trainer.state.log_history, "mlflow": from_mlflow()}
    return found | ({"trackio": from_trackio()} if "trackio" in trackers else {})


@pytest.fixture(scope="module")
def on_files(tmp_path_factory):
    return run_ranks(1, trained, tmp_path_factory.mktemp("files"), "files", ["trackio"] * HAS_TRACKIO + ["mlflow"])[0]


@needs_trackio
def test_trackio_gets_each_logs_table_its_histograms_and_the_alert(on_files):
    logs, prompts = on_files["trackio"]["logs"], set(tiny.pairs()["prompt"])
    for split, size in (("train", 4), ("eval", 13)):
        tables = {log["train/global_step"]: log[f"samples/{split}"] for log in logs if f"samples/{split}" in log}
        assert {step: len(table["_value"]) for step, table in tables.items()} == {2: size, 4: size}
        assert all(row["prompt"] in prompts for table in tables.values() for row in table["_value"])
    assert [sum(log["eval/pairs/margin"]["values"]) for log in logs if "eval/pairs/margin" in log] == [13, 13]
    [alert] = on_files["trackio"]["alerts"]
    assert (alert["title"], alert["step"]) == ("nonfinite (train)", 4) and "broken" in alert["text"]


def test_mlflow_gets_each_logs_table_and_the_alert(on_files):
    tables, tags = on_files["mlflow"]["tables"], on_files["mlflow"]["tags"]
    names = ("latest", "step_00000002", "step_00000004")
    sizes = {f"samples/{split}/{name}.json": size for split, size in (("train", 4), ("eval", 13)) for name in names}
    alerts = {"alerts/train/latest.json": 1, "alerts/train/step_00000004.json": 1}
    assert {name: len(rows) for name, rows in tables.items()} == sizes | alerts
    assert sorted(row["prompt"] for row in tables["samples/eval/latest.json"]) == sorted(tiny.pairs()["prompt"])
    assert tags["metricsbus.alert.nonfinite"] == tables["alerts/train/latest.json"][0]["message"]


def series(history):
    found = {}
    for log in history:
        for key in log.keys() - {"step"}:
            found.setdefault(key, []).append((log["step"], log[key]))
    return found


def test_mlflows_file_store_loses_no_value_and_the_trainers_keys_keep_their_names(on_files):
    logged, stored = series(on_files["history"]), on_files["mlflow"]["history"]
    assert sorted(map(sorted, stored.values())) == sorted(map(sorted, logged.values()))
    for key in ("loss", "rewards/chosen", "eval_loss", "eval_rewards/accuracies", "eval_rewards/margins"):
        assert stored[key] == logged[key]
    assert stored["eval_rewards.accuracies.stderr"] == logged["eval_rewards/accuracies/stderr"]


@pytest.mark.slow  # making the database takes several seconds
def test_mlflows_sqlite_store_gets_every_key_as_it_is_logged(tmp_path):
    [found] = run_ranks(1, trained, tmp_path, "sqlite", ["mlflow"])
    assert found["mlflow"]["history"].keys() == series(found["history"]).keys()
    assert len(found["mlflow"]["tables"]["samples/eval/step_00000004.json"]) == 13


def written_late(folder):
    """Known entries, written from another thread, and the calls that MLflow's client got for each."""
    import mlflow

    local_stores(folder, "files")
    trainer = stock.plain(folder / "out", report_to=["trackio", "mlflow"])
    trainer.remove_callback(MetricsBus)
    trainer.log({"x": 1.0})
    mlflow.log_table({"mine": [1]}, "mine.json")
    rows = [{"text": text, "value": value} for text, value in zip(TEXTS, [1, 0.5, float("inf"), None], strict=True)]
    pictures = [[jpeg("red"), jpeg("blue")], []]
    entries = [Entry(step=step, split="train", time=0, samples=rows) for step in range(200)]
    entries += [Entry(step=7, split="eval_../a b", time=0, samples=[{"n": n}], alerts=[ALERT]) for n in (1, 2)]
    entries += [Entry(step=7, split="test", time=0, samples=[{"a": "\x1b\ud800"}, {"images": 1}], images=pictures)]
    sinks, costs = from_trainer(trainer), []
    with ThreadPoolExecutor(1) as worker:
        for entry in entries:
            with mock.patch.object(mlflow, "MlflowClient", lambda uri, real=mlflow.MlflowClient: spy(real(uri), costs)):
                for sink in sinks:
                    worker.submit(sink.bind(entry)).result()
    latest = mlflow.load_table("samples/train/latest.json")
    trainer.callback_handler.on_train_end(trainer.args, trainer.state, trainer.control)
    calls = [[name for name, *_ in client.method_calls] for client in costs]
    return {"trackio": from_trackio(), "mlflow": from_mlflow(), "calls": calls, "latest": latest.to_dict("list")}


def spy(client, clients):
    clients.append(mock.Mock(wraps=client))
    return clients[-1]


@pytest.fixture(scope="module")
def late(tmp_path_factory):
    pytest.importorskip("trackio")
    return run_ranks(1, written_late, tmp_path_factory.mktemp("late"))[0]


def test_text_and_odd_numbers_arrive_as_they_are(late):
    expected = [{"step": 199, "text": t, "value": v} for t, v in zip(TEXTS, [1, 0.5, "inf", None], strict=True)]
    assert late["mlflow"]["tables"]["samples/train/step_00000199.json"] == expected
    assert [log["samples/train"]["_value"] for log in late["trackio"]["logs"] if "samples/train" in log][-1] == expected
    assert late["latest"]["text"] == TEXTS


def test_a_late_log_costs_mlflow_what_an_early_one_does_and_the_users_tables_stay_listed(late):
    assert late["calls"][1:200] == [["log_dict", "log_dict"]] * 199
    listed = [table["path"] for table in json.loads(late["mlflow"]["tags"]["mlflow.loggedArtifacts"])]
    assert len(listed) == 5 and listed[:2] == ["mine.json", "samples/train/latest.json"]


def test_two_evaluations_at_one_step_keep_a_table_each(late):
    tables = late["mlflow"]["tables"]
    assert [rows[0]["n"] for name, rows in tables.items() if name.startswith("samples/eval") and "step" in name] == [
        1,
        2,
    ]
    assert len(late["trackio"]["alerts"]) == 2


def test_pictures_go_with_their_rows(late):
    first, second = late["mlflow"]["tables"]["samples/test/latest.json"]
    assert [late["mlflow"]["files"][first[f"image_{n}"]["filepath"]] for n in (1, 2)] == [jpeg("red"), jpeg("blue")]
    assert (first["a"], second["image_1"]) == (r"\x1b\ud800", None)
    [(first, second)] = [log["samples/test"]["_value"] for log in late["trackio"]["logs"] if "samples/test" in log]
    assert [image["_type"] for image in first["images_"]] == ["trackio.image"] * 2
    assert (second["images"], second["images_"]) == (1, None)


def odd_keys(folder):
    import mlflow

    local_stores(folder, "files")
    rng, names, client = random.Random(0), KeyNames(), mlflow.MlflowClient()
    parts = ["a", "b", "a.b", "rewards", "", ".", "..", "准确", "格式", "x" * 130]
    keys = list({"/".join(rng.choices(parts, k=rng.randint(1, 3))): None for _ in range(300)})
    run = client.create_run("0").info.run_id
    for start in range(0, len(keys), 20):
        for key, name in zip(keys[start : start + 30], names.of(keys[start : start + 30], as_paths=True), strict=True):
            client.log_metric(run, name, keys.index(key))
    return sorted(client.get_run(run).data.metrics.values()), len(keys)


def test_any_keys_in_any_order_each_get_a_series_in_the_file_store(tmp_path):
    [(values, count)] = run_ranks(1, odd_keys, tmp_path)
    assert values == list(range(count))


def while_a_metric_is_half_written(folder):
    import mlflow

    local_stores(folder, "files")
    run = mlflow.start_run().info.run_id
    (half := folder / "mlruns" / "0" / run / "metrics" / "loss").touch()
    with mock.patch("time.sleep", lambda _: half.write_text("1 0.5 1\n")):
        MLflowSink().write(Entry(step=1, split="train", time=0, samples=[{"prompt": "p"}]))
    return from_mlflow()["tables"]["samples/train/latest.json"]


def test_a_table_is_not_lost_to_mlflows_own_logging_in_the_background(tmp_path):
    assert run_ranks(1, while_a_metric_is_half_written, tmp_path) == [[{"step": 1, "prompt": "p"}]]


def dropped(folder):
    import mlflow

    local_stores(folder, "files")
    trainer = stock.plain(folder / "out", report_to=["mlflow"])
    trainer.evaluate()
    during = mlflow.active_run() is not None
    del trainer
    gc.collect()
    return during, mlflow.active_run()


def test_the_mlflow_run_still_ends_when_its_trainer_is_freed(tmp_path):
    assert run_ranks(1, dropped, tmp_path) == [(True, None)]


@pytest.mark.parametrize("max_samples", [32, 0])
def test_any_other_tracker_gets_one_line_if_there_are_tables(max_samples, tmp_path):
    from transformers.integrations import SwanLabCallback

    class NotInstalled(SwanLabCallback):
        __init__ = on_train_begin = on_log = on_save = on_train_end = lambda *args, **kwargs: None

    trainer = stock.dpo(tmp_path / "my run", {"max_samples": max_samples}, logging_steps=1)
    trainer.add_callback(NotInstalled())
    with contextlib.redirect_stderr(io.StringIO()) as said:
        trainer.train()
    lines = [line for line in said.getvalue().splitlines() if "swanlab" in line]
    assert len(lines) == (max_samples > 0)
    assert all(line.endswith(f"metricsbus view '{tmp_path}/my run'") for line in lines)
