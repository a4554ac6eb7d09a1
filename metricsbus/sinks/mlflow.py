"""Tables and alerts on the run of the Trainer's ``MLflowCallback``, and key names that MLflow can keep."""

import hashlib
import json
import re
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from metricsbus.common.entry import Entry
from metricsbus.sinks.base import RunSink
from metricsbus.sinks.optional import require
from metricsbus.sinks.tables import free_column, visible
from metricsbus.sinks.trackers import table

MAX_NAME = 250
#: The run's tag that lists which artifacts MLflow's pages and ``load_table`` treat as tables.
TABLES_TAG = "mlflow.loggedArtifacts"
#: Tracking URIs that are known not to keep a key as a path. A server over HTTP may.
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql", "databricks")
#: TRL logs keys below these, as ``rewards/chosen``, and never these themselves.
_TRL_FOLDERS = re.compile(r"([^/]*_)?(rewards|completions|clip_ratio|logps|logits|sampling|objective|tools)")


class MLflowSink(RunSink):
    """Each log's table is a file of its own, as ``log_table`` would rewrite one growing file, or fill the tag."""

    def __init__(self) -> None:
        self._mlflow = require("mlflow", "Reporting to MLflow")
        #: For each run and folder: the step of its last table, and how many tables that step has had.
        self._last: dict[tuple[str, str], tuple[int, int]] = {}

    def bind(self, entry: Entry) -> Callable[[], None]:
        if not (entry.samples or entry.alerts):
            return lambda: None
        # A prediction after training finds the run ended, since the Trainer's callback logs no prediction.
        return partial(self._write, self._mlflow.get_tracking_uri(), _retried(self._mlflow.last_active_run), entry)

    def _write(self, tracking_uri: str, run: Any, entry: Entry) -> None:
        if run is None:
            raise RuntimeError("there is no MLflow run; call mlflow.start_run() before predict().")
        client, run_id, split = self._mlflow.MlflowClient(tracking_uri), run.info.run_id, _file_name(entry.split)
        if entry.alerts:
            self._log_table(client, run_id, f"alerts/{split}", table(entry.alerts, entry.step))
        for alert in entry.alerts:
            client.set_tag(run_id, f"metricsbus.alert.{_file_name(alert['name'])}", visible(alert["message"]))
        if entry.samples:
            rows = table(entry.samples, entry.step)
            if any(entry.images):
                _log_images(client, run_id, rows, entry)
            self._log_table(client, run_id, f"samples/{split}", rows)

    def _log_table(self, client: Any, run_id: str, folder: str, rows: list[dict[str, Any]]) -> None:
        step, last = rows[0]["step"], self._last.get((run_id, folder))
        count = last[1] + 1 if last is not None and last[0] == step else 1
        content = {"columns": list(rows[0]), "data": [list(row.values()) for row in rows]}
        _retried(client.log_dict, run_id, content, f"{folder}/step_{step:08d}{f'_{count}' if count > 1 else ''}.json")
        _retried(client.log_dict, run_id, content, f"{folder}/latest.json")
        if last is None:
            tables = json.loads(_retried(client.get_run, run_id).data.tags.get(TABLES_TAG, "[]"))
            if (latest := {"path": f"{folder}/latest.json", "type": "table"}) not in tables:
                client.set_tag(run_id, TABLES_TAG, json.dumps([*tables, latest]))
        self._last[run_id, folder] = (step, count)


def _retried(call: Callable[..., Any], *args: Any) -> Any:
    """For calls that may read the run. The Trainer's callback logs in the background, and the file store takes a
    metric's file that has been made but not yet filled for a malformed one."""
    for pause in (0.05, 0.2, 1.0):
        try:
            return call(*args)
        except ValueError:
            time.sleep(pause)
    return call(*args)


def _log_images(client: Any, run_id: str, rows: list[dict[str, Any]], entry: Entry) -> None:
    """Upload the thumbnails, and give the rows a column for each, since a cell can show only one."""
    names = [free_column(f"image_{number + 1}", rows[0]) for number in range(max(map(len, entry.images)))]
    with tempfile.TemporaryDirectory() as folder:
        for row, thumbnails in zip(rows, entry.images, strict=True):
            row.update(dict.fromkeys(names))
            for name, jpeg in zip(names, thumbnails, strict=False):
                file = Path(folder, f"{hashlib.blake2b(jpeg, digest_size=16).hexdigest()}.jpg")
                file.write_bytes(jpeg)
                path = f"table_images/{file.name}"
                row[name] = {"type": "image", "filepath": path, "compressed_filepath": path}
        _retried(client.log_artifacts, run_id, folder, "table_images")


def _file_name(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_-]", "_", text)
    return name if name == text and len(name) <= 100 else _with_checksum(name[:100], text)


def _with_checksum(name: str, original: str) -> str:
    """Keeps apart names that were altered into the same one."""
    return f"{name[: MAX_NAME - 9]}-{zlib.crc32(original.encode(errors='surrogatepass')):08x}"


class KeyNames:
    """The name under which MLflow gets each key. One name that it cannot keep costs the rest of that log too.

    Its file store keeps a key as a path, so beside ``eval_reward``, ``eval_reward/stderr`` is ``eval_reward.stderr``.
    """

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._files: set[str] = set()
        self._folders: set[str] = set()

    def of(self, keys: Iterable[str], as_paths: bool) -> list[str]:
        keys = list(keys)
        # Where two keys clash, the first to be named keeps its name, and that should be the trainer's.
        new = [key for key in keys if key not in self._names]
        for key in sorted(new, key=lambda key: (_TRL_FOLDERS.fullmatch(key) is not None, key.count("/"))):
            plain = re.sub(r"[^0-9A-Za-z_.:/ -]", "_", key)  # as the Trainer's callback would spell it
            flat = plain.replace("/", ".")
            name = next((name for name in (plain, flat) if self._is_free(name, as_paths)), None)
            self._names[key] = name = name or _with_checksum(flat.lstrip("."), key)
            self._files.add(name)
            self._folders.update(_folders(name))
        return [self._names[key] for key in keys]

    def _is_free(self, name: str, as_paths: bool) -> bool:
        valid = len(name) <= MAX_NAME and not name.startswith("..") and {"", ".", ".."}.isdisjoint(name.split("/"))
        nested = name in self._folders or not self._files.isdisjoint(_folders(name))
        return valid and name not in self._files and not (as_paths and nested)


def _folders(name: str) -> list[str]:
    return [name[: slash.start()] for slash in re.finditer("/", name)]


class RenamingLog:
    """Stands in for one ``MLflowCallback``'s ``on_log``, so that the Trainer's own ``logs`` are left as they are."""

    def __init__(self, callback: Any) -> None:
        # Weakly, because the callback ends its run when it is freed.
        self._callback, self._names = weakref.proxy(callback), KeyNames()
        self._on_log = type(callback).on_log

    def __call__(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> Any:
        import mlflow

        names = self._names.of(logs, as_paths=not mlflow.get_tracking_uri().startswith(_DATABASES))
        return self._on_log(
            self._callback, args, state, control, dict(zip(names, logs.values(), strict=True)), **kwargs
        )
