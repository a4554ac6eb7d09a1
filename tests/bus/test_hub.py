"""What the Trainer uploads, as a mock Hub on loopback receives it."""

import base64
import json
import os
import shutil
import subprocess
import sys
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import PretrainedConfig

from metricsbus import MetricsBus
from tests.sinks.scenario import HAS_TRACKIO
from tests.support import stock
from tests.support.readback import offline_wandb
from tests.support.runs import notices

TEXT = "a private diary"
TABLE = "samples/train/text_summary"
STRATEGIES = ["end", "every_save", "checkpoint", "all_checkpoints"]
ROOT = Path(__file__).parents[2]


class Hub(BaseHTTPRequestHandler):
    """Takes every file inline, and keeps each version of it in `server.repos[name][path]`."""

    def do_POST(self):
        body, path = self.rfile.read(int(self.headers["Content-Length"])), self.path.partition("?")[0].split("/")
        url = f"http://127.0.0.1:{self.server.server_port}"
        if path[-1] == "create":
            reply = {"url": f"{url}/me/{json.loads(body)['name']}"}
        elif path[-2] == "preupload":
            files = json.loads(body)["files"]
            reply = {
                "files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]
            }
        elif path[-2] == "commit":
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    self.server.repos[path[-3]][line["value"]["path"]].append(
                        base64.b64decode(line["value"]["content"])
                    )
            reply = {"commitUrl": f"{url}/me/{path[-3]}/commit/{'0' * 40}", "commitOid": "0" * 40}
        else:
            assert path[-1] == "validate-yaml", self.path
            reply = {}
        self._reply(reply)

    def do_GET(self):
        """Older clients ask how a repository takes large files."""
        assert self.path.endswith("expand=xetEnabled"), self.path
        self._reply({"id": "/".join(self.path.split("/")[3:5]), "xetEnabled": False})

    def _reply(self, reply):
        self.send_response(200)
        self.send_header("Content-Length", str(len(data := json.dumps(reply).encode())))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass


def trainer_in(folder, bus=None, **config):
    def also(trainer, inputs):
        trainer.metrics.samples(prompt=[f"{TEXT} {x}" for x in inputs["x"]])

    # The checkpoint at step 3 is saved while rows wait for the next log.
    options = {"max_steps": 6, "logging_steps": 2, "save_strategy": "steps", "save_steps": 3, "hub_always_push": True}
    trainer = stock.plain(folder, bus, also=also, **options | {"report_to": ["tensorboard"]} | config)
    trainer.model.config = PretrainedConfig()  # for the model card
    return trainer


def leave_earlier_runs(folder):
    """A finished run in the folder and one below it, a run of the first release, and reports of both releases."""
    from metricsbus.viewer.report import write_report

    for place in (folder, folder / "trial [1]"):
        trainer_in(place).train()
    write_report([folder], folder / "look at this")
    (folder / "old.html").write_text(f"<!doctype html>\n<html>\n<head>\n<title>metricsbus report</title>{TEXT}")
    (folder / "mine.html").write_text("<!doctype html><title>Mine</title>")
    shutil.copytree(ROOT / "tests/formats/1", folder / "old")
    state = (folder / "old/metricsbus_state.json").read_text().replace("<b>", TEXT)
    for name in ("old/metricsbus_state.json", "old/metricsbus_state.json.tmp"):
        (folder / name).write_text(state)
    (folder / "trial [1]/metricsbus_state.json").write_text(state[:-50])
    events = next(folder.glob("runs/*/*tfevents*")).read_bytes()
    start = events.rindex(b"<table>")
    (folder / "old/cut.tfevents").write_bytes(events[: events.index(TEXT.encode(), start) + 30])
    (folder / "old/damaged.tfevents").write_bytes(events[:start] + events[start + 20 :] + events)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def with_trackers(folder):
    """Each tracker keeps its local store in the output folder. Returns the Spaces asked for, and the warnings."""
    import trackio
    from PIL import Image

    os.environ.update(MLFLOW_TRACKING_URI=(folder / "mlruns").as_uri(), MLFLOW_ALLOW_FILE_STORE="true")
    trainer = trainer_in(folder, report_to=["wandb", "mlflow", "trackio"], push_to_hub=True)
    picture = Image.new("RGB", (8, 8), "red")
    trainer.also = lambda inputs: trainer.metrics.samples(prompt=[TEXT] * 2, picture=[picture] * 2)
    with mock.patch.object(trackio, "sync", return_value="me/space") as sync, notices() as heard:
        with offline_wandb(folder):
            trainer.train()
        del os.environ["TRACKIO_DIR"]  # as in a later launch
        trainer.push_to_hub()
        unasked = sync.call_count
        trainer.args.trackio_static_space_id = "me/space"
        trainer.push_to_hub()
    return {"unasked": unasked, "asked": sync.call_count - unasked, "heard": heard}


def push_everything(root):
    import transformers.trainer

    names = dict(vars(transformers.trainer))
    leave_earlier_runs(root / "earlier")
    for strategy in STRATEGIES:
        trainer = trainer_in(
            shutil.copytree(root / "earlier", root / strategy), push_to_hub=True, hub_strategy=strategy
        )
        trainer.train()
        trainer.save_model()
    trainer = trainer_in(root / "inside", {"directory": root / "inside/my [logs]"}, push_to_hub=True)
    trainer.train()
    trainer.save_model()
    trainer = trainer_in(shutil.copytree(root / "earlier", root / "later"))
    before = contents(root / "later")
    trainer.push_to_hub(blocking=False).result()
    seen = {"untouched": before.items() <= contents(root / "later").items()}
    trainer = trainer_in(shutil.copytree(root / "earlier", root / "no-bus"))
    trainer.callback_handler.callbacks = [c for c in trainer.callback_handler.callbacks if type(c) is not MetricsBus]
    trainer.__class__ = transformers.Trainer
    trainer.push_to_hub()
    if HAS_TRACKIO and hasattr(trainer.args, "trackio_static_space_id"):
        seen |= with_trackers(root / "trackers")
    seen["restored"] = all(vars(transformers.trainer)[name] is value for name, value in names.items())
    (root / "seen.json").write_text(json.dumps(seen))


@pytest.fixture(scope="module")
def pushed(tmp_path_factory):
    """A process of its own, since the Hub's address is read on import."""
    root = tmp_path_factory.mktemp("hub")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repos = defaultdict(lambda: defaultdict(list))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        environment |= {"HF_HOME": str(root / "home"), "HF_TOKEN": "made-up", "HF_HUB_OFFLINE": "0"}
        environment |= {"no_proxy": "127.0.0.1", "TRACKIO_DIR": str(root / "trackers")}
        try:
            subprocess.run([sys.executable, "-m", __name__, root], env=os.environ | environment, cwd=ROOT, check=True)
        finally:
            server.shutdown()
    return root, server.repos, json.loads((root / "seen.json").read_text())


def with_text(repo):
    return {path for path, versions in repo.items() if any(b"diary" in content for content in versions)}


def events_in(content, folder):
    (path := folder / "events.out.tfevents").write_bytes(content)
    events = EventAccumulator(str(path)).Reload()
    scalars = {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    return scalars, set(events.Tags()["tensors"])


def test_a_trainer_without_a_bus_uploads_as_ever_which_shows_that_these_tests_can_see_a_leak(pushed):
    leaked = {Path(path).name.partition(".out.")[0] for path in with_text(pushed[1]["no-bus"])}
    assert leaked >= {"samples.jsonl", "events", "metricsbus_state.json", "old.html", "cut.tfevents"}
    assert pushed[2]["restored"]


@pytest.mark.parametrize("name", [*STRATEGIES, "later"])
def test_no_upload_holds_sample_text_and_everything_else_goes(pushed, name):
    root, repos, _ = pushed
    assert with_text(repos[name]) == set()
    on_disk = {path.relative_to(root / name).as_posix() for path in contents(root / name)}
    private = {"look at this", "old.html", "old/metricsbus_state.json.tmp", "trial [1]/metricsbus_state.json"}
    expected = {path for path in on_disk - private if "metricsbus/" not in path and not path.startswith("checkpoint-")}
    assert {path for path in repos[name] if not path.startswith(("checkpoint-", "last-checkpoint"))} == expected
    assert expected >= {"model.safetensors", "mine.html"} and private <= on_disk
    assert repos[name]["model.safetensors"][-1] == (root / name / "model.safetensors").read_bytes()


def test_a_directory_inside_the_output_dir_is_not_uploaded(pushed):
    root, repos, _ = pushed
    assert TEXT in (root / "inside/my [logs]/metricsbus/samples.jsonl").read_text()
    assert "model.safetensors" in repos["inside"] and not with_text(repos["inside"])
    assert not [path for path in repos["inside"] if path.startswith("my [logs]")]


@pytest.mark.parametrize("name", STRATEGIES)
def test_event_files_keep_every_scalar_and_the_trainers_own_text(pushed, name, tmp_path):
    root, repos, _ = pushed
    paths = [path for path in repos[name] if path.startswith("runs/")]
    assert len(paths) == 2
    for path in paths:
        scalars, texts = events_in((root / name / path).read_bytes(), tmp_path)
        assert len(scalars["train/x"]) == 3 and texts >= {"args/text_summary", TABLE}
        assert events_in(repos[name][path][-1], tmp_path) == (scalars, texts - {TABLE})


@pytest.mark.parametrize(("name", "uploaded"), [("checkpoint", "last-checkpoint"), ("all_checkpoints", "checkpoint-6")])
def test_a_checkpoint_goes_whole(pushed, name, uploaded):
    root, repos, _ = pushed
    files = {path.name: content for path, content in contents(root / name / "checkpoint-6").items()}
    assert "metricsbus_state.json" in files
    assert {file: repos[name][f"{uploaded}/{file}"][-1] for file in files} == files


def test_a_state_of_the_first_format_loses_only_its_rows_and_nothing_on_disk_changes(pushed):
    root, repos, seen = pushed
    state = json.loads((root / "later/old/metricsbus_state.json").read_text())
    assert state["rows"] and json.loads(repos["later"]["old/metricsbus_state.json"][0]) == state | {"rows": []}
    assert seen["untouched"]


def test_the_trackers_local_tables_stay_and_trackio_makes_a_space_only_if_it_is_named(pushed):
    root, repos, seen = pushed
    if "heard" not in seen:
        pytest.skip("needs Trackio, and a transformers that copies its project at each push")
    on_disk = {path.relative_to(root / "trackers"): content for path, content in contents(root / "trackers").items()}
    holders = {path.parts[0].removesuffix("-wal") for path, content in on_disk.items() if b"diary" in content}
    assert holders >= {"wandb", "artifacts", "mlruns", "huggingface.db"}
    pictures = {path.as_posix() for path in on_disk if path.suffix in (".jpg", ".png")}
    assert {path.partition("/")[0] for path in pictures} >= {"mlruns", "media"}
    assert with_text(repos["trackers"]) == set() and pictures.isdisjoint(repos["trackers"])
    assert any(path.endswith("/metrics/loss") for path in repos["trackers"])
    assert (seen["unasked"], seen["asked"]) == (0, 1)
    assert len(seen["heard"]) == 1 and "trackio_static_space_id" in seen["heard"][0]


if __name__ == "__main__":
    push_everything(Path(sys.argv[1]))
