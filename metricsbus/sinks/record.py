"""The run's own record: ``metrics.jsonl`` and ``samples.jsonl``. docs/formats.md describes the lines."""

import itertools
import json
import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from metricsbus.entry import Entry
from metricsbus.notices import Notices

FORMAT = 1
FOLDER = "metricsbus"
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
MAX_BACKLOG_BYTES = 256 * 2**20

Line = dict[str, Any]


def read_lines(path: Path, notices: Notices | None = None) -> Iterator[Line]:
    """The whole lines of a record file, which may be missing, still growing, or cut short by a kill."""
    if not path.is_file():
        return
    notices = notices or Notices()
    with path.open("rb") as file:
        for number, raw in enumerate(file, 1):
            line = _parse(raw)
            if line is None:
                if raw.strip() and raw.endswith(b"\n"):
                    notices.warn(str(path), f"line {number} of {path} is damaged; damaged lines are skipped.")
            elif line["format"] > FORMAT:
                raise ValueError(f"{path} has format {line['format']}, newer than {FORMAT}: upgrade metricsbus.")
            else:
                yield line


class Record:
    """Appends each log before any reporter sees it. What a full disk refuses is held and tried again."""

    def __init__(self, output_dir: str | os.PathLike[str], notices: Notices) -> None:
        self.folder = Path(output_dir) / FOLDER
        self._notices = notices
        self._backlog: deque[tuple[str, bytes]] = deque()

    def write(self, entry: Entry) -> None:
        head = {"format": FORMAT, "step": entry.step, "split": entry.split, "time": entry.time}
        # Rows go first: a metrics line then shows that its log is whole.
        if entry.samples:
            self._backlog.append((SAMPLES, b"".join(_encode(head | dict(row) | head) for row in entry.samples)))
        body = {name: getattr(entry, name) for name in ("metrics", "counts", "exactness", "histograms", "alerts")}
        self._backlog.append((METRICS, _encode(head | body)))
        self.close()

    def close(self) -> None:
        try:
            while self._backlog:
                name, data = self._backlog[0]
                _append(self.folder / name, data)
                self._backlog.popleft()
        except OSError as error:
            self._notices.warn("record", f"cannot write to {self.folder} ({error}); holding its logs to try again.")
            excess = sum(len(data) for _, data in self._backlog) - MAX_BACKLOG_BYTES
            while excess > 0:
                self._notices.warn("backlog", f"{self.folder} is still not writable; dropping the oldest held logs.")
                excess -= len(self._backlog.popleft()[1])

    def start(self) -> None:
        """Begin a fresh run. An earlier run is set aside; evaluations made just before this one stay."""
        lines = self._parsed(METRICS)
        trained = [line["time"] for line in lines if line["step"] > 0 or line["split"] == "train"]
        if trained:
            self._keep(lambda line: line["step"] == 0 and line["time"] > trained[-1])

    def rewind(self, step: int, time: float = math.inf) -> None:
        """Go back to a checkpoint, setting aside what was logged after it."""
        self._keep(lambda line: (line["step"], line["time"]) <= (step, time))

    def _parsed(self, name: str) -> Iterator[Line]:
        with suppress(OSError), (self.folder / name).open("rb") as file:
            yield from filter(None, map(_parse, file))

    def _keep(self, wanted: Callable[[Line], bool]) -> None:
        try:
            numbered = (self.folder / "superseded" / str(number) for number in itertools.count(1))
            aside = next(folder for folder in numbered if not folder.exists())
            for name in (SAMPLES, METRICS):
                if not all(map(wanted, self._parsed(name))):
                    _split(self.folder / name, aside / name, wanted)
        except OSError as error:
            self._notices.warn("rewind", f"cannot set old logs aside in {self.folder} ({error}); steps may repeat.")


def _split(path: Path, aside: Path, wanted: Callable[[Line], bool]) -> None:
    aside.parent.mkdir(parents=True, exist_ok=True)
    fresh = path.with_suffix(".tmp")
    with path.open("rb") as source, fresh.open("wb") as kept, aside.open("wb") as rest:
        for raw in source:
            line = _parse(raw)
            (kept if line is not None and wanted(line) else rest).write(raw)
    fresh.replace(path)


def _append(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b", buffering=0) as file:
        end = size = file.seek(0, os.SEEK_END)
        # A kill can leave half a line, which must not swallow the next one.
        block = 1
        while end:
            start = file.seek(max(0, end - block))
            newline = file.read(end - start).rfind(b"\n")
            end, block = start + newline + 1, 2**16
            if newline >= 0:
                break
        if end < size:
            file.truncate(end)
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(end)
            raise


def _parse(raw: bytes) -> Line | None:
    try:
        line = json.loads(raw)
        newer = line["format"] > FORMAT
        whole = newer or (isinstance(line["step"] + line["time"], int | float) and isinstance(line["split"], str))
    except (ValueError, KeyError, TypeError):
        return None
    if newer:
        return {"step": math.inf, "time": math.inf, "split": ""} | line
    return line if whole else None


def _encode(line: Line) -> bytes:
    try:
        text = json.dumps(line, allow_nan=False, separators=(",", ":"), ensure_ascii=False)
    except (ValueError, TypeError):
        text = json.dumps(_strict(line), separators=(",", ":"), ensure_ascii=False)
    # A lone surrogate has no UTF-8 form, and Unicode's line breaks would split the line for some readers.
    for mark in "\x85\u2028\u2029":
        text = text.replace(mark, f"\\u{ord(mark):04x}")
    return text.encode(errors="backslashreplace") + b"\n"


def _strict(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if hasattr(value, "tolist"):
        return _strict(value.tolist())
    return value if value is None or isinstance(value, str | int) else str(value)
