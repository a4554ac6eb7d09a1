"""Knows which files hold our sample text, and makes a mirror of a folder without it."""

import json
import os
import re
import shutil
import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

#: Paths that are left out whole, at any depth.
_PRIVATE = re.compile(
    r"""(^|/)(
        metricsbus/ | \.metricsbus-[0-9a-f]+/   # a run, and one that is being imported
        | metricsbus_state\.json.               # a state that was never finished
        | \.?wandb/ | artifacts/(staging|obj)/  # W&B's runs, and its copies of their tables
        | trackio/
        | [0-9a-f]{32}/artifacts/(samples|table_images)/  # in an MLflow run
    )""",
    re.VERBOSE,
)
#: What holds tables in Trackio's folder, which may also be the output folder itself.
_IN_TRACKIO = re.compile(r"(media|inbox)/.*|[^/]+\.(db|db-wal|db-shm|db-journal|parquet)", re.DOTALL)
_STATE = "metricsbus_state.json"
#: How a report says what it is, now and in the first release.
_REPORT_MARKS = (b"<!-- metricsbus report -->", b"<title>metricsbus report</title>")
#: Our tables' tag, after its field's number and length, or their markup. Either will do, as one may be damaged.
_TABLE = re.compile(rb"\n.{1,2}samples/.{1,4096}?/text_summary|</th></tr></thead><tbody><tr><td><pre>", re.DOTALL)
#: Starts each record of an event file: the length of the event, and that length's checksum.
_HEADER = struct.Struct("<QI")
_EVENT_CHECKSUM_BYTES = 4


def mirror_without_text(folder: Path, files: Sequence[str], mirror: Path) -> None:
    """Each of ``files``, named relative to ``folder``, goes into ``mirror`` as a link or a scrubbed copy, or not."""
    trackio_folders = _trackio_folders(folder, files)
    for name in files:
        source, target = folder / name, mirror / name
        if _PRIVATE.search(name) or any(_is_trackios(source, store) for store in trackio_folders):
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # training goes on meanwhile, and may have removed it
            if "tfevents" in source.name:
                _copy_events(source, target)
            elif source.name == _STATE:
                _copy_state(source, target)
            elif not _is_report(source):
                target.symlink_to(source)


def _trackio_folders(folder: Path, files: Sequence[str]) -> set[Path]:
    """The one in use, and those of earlier runs, in which each project's database has a lock file beside it."""
    databases = [folder / name for name in files if name.endswith(".db")]
    found = {path.parent for path in databases if path.with_suffix(".lock").exists()}
    return found | {Path(chosen).resolve()} if (chosen := os.environ.get("TRACKIO_DIR")) else found


def _is_trackios(path: Path, store: Path) -> bool:
    return path.is_relative_to(store) and _IN_TRACKIO.fullmatch(path.relative_to(store).as_posix()) is not None


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1024)
    return b"<!doctype html>" in start.lower() and any(mark in start for mark in _REPORT_MARKS)


def _copy_state(source: Path, target: Path) -> None:
    """Without the rows that format 1 has, and without the salt, with which a redacted slice value could be guessed.

    A state that cannot be read is of no use to a resume, and is left out.
    """
    with suppress(ValueError, TypeError, LookupError):
        state = json.loads(source.read_bytes())
        if state["format"] == 1:
            target.write_text(json.dumps(state | {"rows": []}), encoding="ascii")
        elif state.get("salt"):
            del state["salt"]
            target.write_text(json.dumps(state), encoding="ascii")
        else:
            shutil.copyfile(source, target)


def _copy_events(source: Path, target: Path) -> None:
    """Copy the records that are not our tables. Like TensorBoard, stop at one that is unfinished or damaged."""
    with source.open("rb") as events, target.open("wb") as copy:
        while len(header := events.read(_HEADER.size)) == _HEADER.size:
            length, checksum = _HEADER.unpack(header)
            if checksum != _checksum(header[:8]):
                return
            rest = events.read(length + _EVENT_CHECKSUM_BYTES)
            if len(rest) < length + _EVENT_CHECKSUM_BYTES:
                return
            if not _TABLE.search(rest):
                copy.write(header + rest)


@lru_cache(1024)
def _checksum(data: bytes) -> int:
    """The masked CRC-32C of event files. TensorBoard has one, but may be missing where an earlier run's files are."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
