"""The record of a run's logs, written by the main process."""

import json
import os
from collections import deque
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Any

import msgspec

from metricsbus.common.entry import Entry
from metricsbus.common.notices import Notices
from metricsbus.store import folder as names
from metricsbus.store import lines
from metricsbus.store.attempt import Attempt, root_of
from metricsbus.store.folder import Link, Manifest
from metricsbus.store.journal import Event, Journal
from metricsbus.store.lock import lock
from metricsbus.store.rewind import claim, current_manifest, rewind

__all__ = ["Attempt", "Record", "Resume"]

#: For each of the two files, how much is held while the disk refuses it.
MAX_HELD_BYTES = 128 * 2**20
_CONTENTS = {names.METRICS: "logs", names.SAMPLES: "sampled tables"}


@dataclass(frozen=True)
class Resume:
    """The checkpoint that training goes on from."""

    step: int
    #: What :meth:`Record.ancestry` gave. None if the checkpoint has format 1, or was made without the bus.
    ancestry: Any | None = None
    #: When a checkpoint of format 1 was saved.
    time: float | None = None


class Record:
    """Appends each log before any sink sees it. What the disk refuses is held and tried again; it never raises."""

    def __init__(self, output_dir: str | os.PathLike[str], notices: Notices) -> None:
        self._root = root_of(output_dir)
        #: Where the logs go.
        self.folder = self._root
        self._notices = notices
        self._lock: IO[bytes] | None = None
        self._open: _OpenAttempt | None = None
        self._is_rewound = True

    def begin_training(self, config: Mapping[str, Any], resume: Resume | None = None) -> Attempt:
        """Set aside whatever the folder holds that this run does not go on from."""
        self._take_folder()
        earlier = self._evaluations_before() if resume is None else self._ancestry_of(resume)
        return self._begin(Manifest((*earlier, Link(names.new_attempt_id())), _as_json(config)))

    def begin_evaluation(self, config: Mapping[str, Any]) -> Attempt:
        """For a call outside ``train()``. It goes on with this record's attempt, or else adds to the folder's run."""
        self._take_folder()
        found = self._found()
        if self._open is not None and self._open.attempt.folder == self.folder:
            is_current = self._open.attempt.manifest.ancestry[-1] in found.ancestry
            if is_current or not self._open.has_manifest:
                return self._open.attempt
        link = Link(names.new_attempt_id(), trained=False)
        return self._begin(Manifest((*found.ancestry, link), found.config or _as_json(config)))

    def write(self, entry: Entry, evaluation: str | None = None) -> None:
        """``evaluation`` is the one that the log's examples name."""
        self._begun().write(entry, evaluation)

    def note_config(self, **fields: Any) -> None:
        """Add to the run's stored config what is known only once the run is under way."""
        self._begun().note_config(_as_json(fields))

    def ancestry(self) -> list[dict[str, Any]]:
        """For a checkpoint's state: which logs come before it. It is JSON, and holds no text."""
        begun = self._begun()
        begun.flush()
        *earlier, own = begun.attempt.manifest.ancestry
        return [asdict(link) for link in (*earlier, replace(own, logs=begun.logs))]

    def save_window(self, rows: Any, step: int) -> str | None:
        """Keep the open window's rows, which are any JSON, out of the checkpoint: that may be uploaded.

        Returns their name for :meth:`load_window`, or None if the disk refused them.
        """
        attempt = self._begun().attempt.id
        path = self.folder / names.WINDOWS / f"{attempt}.jsonl"
        line = json.dumps({"format": names.FORMAT, "step": step, "rows": rows}).encode() + b"\n"
        try:
            lines.append(path, line)
            return f"{attempt}-{path.stat().st_size - len(line)}"
        except OSError as error:
            self._notices.warn("window", f"cannot write to {path} ({error}); a resume's first table will lack rows.")
            return None

    def load_window(self, name: str | None, checkpoint: str | os.PathLike[str] | None = None) -> Any | None:
        """The rows, from this ``output_dir`` or the one that holds ``checkpoint``. None if they are in neither.

        It only reads, so any rank may call it, and before any attempt has begun.
        """
        attempt, _, offset = (name or "").partition("-")
        roots = [self._root] if checkpoint is None else [self._root, root_of(Path(checkpoint, os.pardir))]
        for folder in (folder for root in roots for folder in (root, *root.glob(f"{names.CONCURRENT}/*"))):
            with (
                suppress(OSError, ValueError, KeyError),
                (folder / names.WINDOWS / f"{attempt}.jsonl").open("rb") as file,
            ):
                file.seek(int(offset))
                return json.loads(file.readline())["rows"]
        return None

    def close(self) -> None:
        """Try what is held once more, say what was lost, and let another run have the folder."""
        held, self._lock = self._lock, None
        with held or nullcontext():
            if self._open is not None:
                if held is not None and not self._is_rewound:  # there may be room by now
                    self._rewind(self._open.attempt)
                self._open.finish()

    def _begun(self) -> "_OpenAttempt":
        if self._open is None:
            raise RuntimeError("call begin_training or begin_evaluation first.")
        return self._open

    def _take_folder(self) -> None:
        if self._lock is not None:
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError:  # the first write says so
            return
        try:
            while (held := lock(self.folder)) is None:
                self._move_to_new_folder()
            self._lock = held
        except OSError as error:
            self._notices.warn("lock", f"cannot lock {self.folder} ({error}); start no other run there meanwhile.")

    def _move_to_new_folder(self) -> None:
        for folder in names.numbered(self._root / names.CONCURRENT):
            with suppress(FileExistsError):
                folder.mkdir(parents=True)
                break
        busy, self.folder = self.folder, folder
        self._notices.warn(
            f"concurrent/{folder}",
            f"another run is writing to {busy}, so this one's record goes to {folder}. "
            "Give each run its own output_dir, or they will overwrite each other's checkpoints.",
        )

    def _found(self) -> Manifest:
        try:
            return current_manifest(self.folder)
        except OSError:
            return Manifest((), {})

    def _evaluations_before(self) -> list[Link]:
        """A fresh run keeps the baseline that this trainer measured, or else one that is alone in the folder."""
        if self._open is not None and not (own := self._open.attempt.manifest.ancestry[-1]).trained:
            return [replace(own, step=0)]
        found = self._found().ancestry
        return [] if any(link.trained for link in found) else [replace(link, step=0) for link in found[-1:]]

    def _ancestry_of(self, resume: Resume) -> list[Link]:
        with suppress(msgspec.ValidationError, ValueError):
            *earlier, last = msgspec.convert(resume.ancestry, list[Link])
            return [*earlier, replace(last, step=resume.step)]
        if resume.ancestry is None and resume.time is not None:
            return [Link(names.FORMAT_1, step=resume.step, time=resume.time)]
        # The checkpoint does not say where it came from, so take it to be of the run in the folder.
        found = [link for index, link in enumerate(self._found().ancestry) if link.trained or index == 0]
        return [
            link if link.step is not None and link.step <= resume.step else replace(link, step=resume.step, logs=None)
            for link in found
        ]

    def _begin(self, manifest: Manifest) -> Attempt:
        if self._open is not None:
            self._open.finish()
        attempt = Attempt(self._root, self.folder, manifest)
        self._rewind(attempt)
        self._open = _OpenAttempt(attempt, self._notices)
        return attempt

    def _rewind(self, attempt: Attempt) -> None:
        self._is_rewound = False
        try:
            claim(attempt)
            rewind(attempt)
            self._is_rewound = True
        except (OSError, ValueError) as error:
            if self._found().ancestry:
                self._notices.warn("rewind", f"cannot set old logs aside in {self.folder} ({error}); steps may repeat.")


def _as_json(config: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(lines.encode(config))


class _OpenAttempt:
    """Writes one attempt's lines. Each file has its own backlog, so metrics never wait behind samples."""

    def __init__(self, attempt: Attempt, notices: Notices) -> None:
        self.attempt, self._notices = attempt, notices
        self.logs = 0
        found = names.read_manifest(attempt.folder)
        self.has_manifest = found is not None and found.ancestry == attempt.manifest.ancestry
        self._journal = Journal(attempt.folder, attempt.id, None)
        #: For each file, the number and the lines of each log that is not in it yet.
        self._held: dict[str, deque[tuple[int, bytes]]] = {name: deque() for name in _CONTENTS}
        self._lost = dict.fromkeys(_CONTENTS, 0)

    def write(self, entry: Entry, evaluation: str | None) -> None:
        encoded = lines.encode_entry(entry, lines.log_id(self.attempt.id, self.logs), evaluation)
        for name, data in zip(_CONTENTS, encoded, strict=True):
            if data:
                self._held[name].append((self.logs, data))
        self.logs += 1
        self.flush()

    def note_config(self, fields: dict[str, Any]) -> None:
        # A later evaluation leaves alone the config of the run that it adds to.
        manifest = self.attempt.manifest
        is_later = len(manifest.ancestry) > 1 and not manifest.ancestry[-1].trained
        if is_later or manifest.config | fields == manifest.config:
            return
        if self.has_manifest and names.read_manifest(self.attempt.folder) != manifest:
            return
        self.attempt = replace(self.attempt, manifest=replace(manifest, config=manifest.config | fields))
        self.has_manifest = False
        self.flush()

    def flush(self) -> None:
        folder = self.attempt.folder
        for name, held in self._held.items():
            try:
                while held:
                    lines.append(folder / name, held[0][1])
                    held.popleft()
            except OSError as error:
                self._drop(name, MAX_HELD_BYTES)
                self._notices.warn("record", f"cannot write to {folder} ({error}); holding its logs to try again.")
        if not self.has_manifest:
            with suppress(OSError):
                lines.write_manifest(folder, self.attempt.manifest)
                self.has_manifest = True
        self._journal.flush()

    def _drop(self, name: str, bytes_to_keep: int) -> None:
        held = self._held[name]
        excess = sum(len(data) for _, data in held) - bytes_to_keep
        while excess > 0:
            number, data = held.popleft()
            excess -= len(data)
            self._lost[name] += 1
            self._journal.add(Event(names.FORMAT, number, lost=1, what=_CONTENTS[name], why="the disk refused them"))

    def finish(self) -> None:
        self.flush()
        for name in _CONTENTS:
            self._drop(name, 0)
        self._journal.flush()
        lost = " and ".join(f"{count:,} {_CONTENTS[name]}" for name, count in self._lost.items() if count)
        self._lost = dict.fromkeys(_CONTENTS, 0)
        if lost:
            topic = f"lost/{self.attempt.id}/{self.logs}"
            self._notices.warn(topic, f"{lost} could not be written to {self.attempt.folder}, and are lost.")
