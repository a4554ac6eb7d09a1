"""The record of a run's logs, written by the main process."""

import json
import os
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Any

import msgspec

from metricsbus.common.entry import Entry
from metricsbus.common.notices import Notices
from metricsbus.store import folder as names
from metricsbus.store import forwarding, lines, probe
from metricsbus.store.attempt import Attempt, root_of
from metricsbus.store.budget import Budget, bytes_in_examples
from metricsbus.store.folder import Link, Manifest
from metricsbus.store.lock import lock
from metricsbus.store.log_writer import LogWriter
from metricsbus.store.rewind import claim, current_manifest, rewind

__all__ = ["Attempt", "Record", "Resume"]

_WAY_OUT = (
    'Keep it on a local or network disk with MetricsBus(directory="..."), or with --directory for metricsbus run.'
)


class _Muted(Notices):
    def warn(self, topic: str, message: str) -> None:
        pass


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

    def __init__(self, output_dir: str | os.PathLike[str], notices: Notices, budget: Budget | None = None) -> None:
        self._root, self._budget = root_of(output_dir), budget
        #: Where the logs go.
        self.folder = self._root
        self._notices = notices
        self._lock: IO[bytes] | None = None
        self._open: LogWriter | None = None
        self._is_rewound = True
        #: What the file system cannot do, once it has been tried.
        self._lacking: list[str] | None = None

    def begin_training(self, config: Mapping[str, Any], resume: Resume | None = None) -> Attempt:
        """Set aside whatever the folder holds that this run does not go on from."""
        self._take_folder()
        earlier = self._evaluations_before() if resume is None else self._ancestry_of(resume)
        attempt = self._begin(Manifest((*earlier, Link(names.new_attempt_id())), _as_json(config)))
        self._forward_here()
        return self._with_reserved_bytes(attempt)

    def begin_evaluation(self, config: Mapping[str, Any]) -> Attempt:
        """For a call outside ``train()``. It goes on with this record's attempt, or else adds to the folder's run."""
        if self._lock is None and self.folder == self._root:
            self.folder = forwarding.current_folder(self._root)
        self._take_folder()
        found = _manifest_in(self.folder)
        if self._open is not None and self._open.attempt.folder == self.folder:
            is_current = self._open.attempt.manifest.ancestry[-1] in found.ancestry
            if is_current or not self._open.has_manifest:
                return self._with_reserved_bytes(self._open.attempt)
        link = Link(names.new_attempt_id(), trained=False)
        attempt = self._begin(Manifest((*found.ancestry, link), found.config or _as_json(config)))
        return self._with_reserved_bytes(attempt)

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
        self._forward_here()
        *earlier, last = begun.attempt.manifest.ancestry
        return [asdict(link) for link in (*earlier, replace(last, logs=begun.logs))]

    def save_window(self, rows: Any, step: int) -> str | None:
        """Keep the open window's rows, which are any JSON, out of the checkpoint: that may be uploaded.

        Returns their name for :meth:`load_window`, or None if the disk or the budget had no room for them.
        """
        return self._begun().save_window(rows, step)

    def load_window(self, name: str | None, checkpoint: str | os.PathLike[str] | None = None) -> Any | None:
        """The rows, from this record or the one beside ``checkpoint``. None if they are in neither.

        It only reads, so any rank may call it, and before any attempt has begun.
        """
        attempt, _, offset = (name or "").partition("-")
        roots = [self._root] if checkpoint is None else [self._root, root_of(Path(checkpoint, os.pardir))]
        for folder in (folder for root in roots for folder in (root, *root.glob(f"{names.CONCURRENT}/*"))):
            with (
                suppress(OSError, ValueError, KeyError),
                names.window_path(folder, attempt).open("rb") as file,
            ):
                file.seek(int(offset))
                return json.loads(file.readline())["rows"]
        return None

    def close(self) -> None:
        """Try what is held once more, say what was lost, and let another run have the folder."""
        held, self._lock = self._lock, None
        with held or nullcontext():
            if self._open is not None:
                self._forward_here()
                if held is not None and not self._is_rewound:  # there may be room by now
                    self._open.flush()
                    self._rewind(self._open.attempt)
                self._open.finish()

    def _begun(self) -> LogWriter:
        if self._open is None:
            raise RuntimeError("call begin_training or begin_evaluation first.")
        return self._open

    def _with_reserved_bytes(self, attempt: Attempt) -> Attempt:
        tables = self._budget.table_bytes if self._budget else 0
        return replace(attempt, reserved_bytes=tables + bytes_in_examples(attempt.folder, attempt.manifest.ancestry))

    def _take_folder(self) -> None:
        if self._lock is not None or not self._probe():
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if (held := lock(self.folder)) is None and self.folder == self._root:
                self.folder = forwarding.current_folder(self._root)
            while (held := held or lock(self.folder)) is None:
                self._move_to_new_folder()
            self._lock = held
        except OSError as error:
            self._notices.warn("lock", f"cannot lock {self.folder} ({error}); start no other run there meanwhile.")

    def _probe(self) -> bool:
        """Say what the file system lacks. False if the folder cannot be made."""
        if self._lacking is not None:
            return True
        try:
            self._lacking = probe.lacking_operations(self._root)
        except OSError as error:
            if error.errno not in probe.NO_ROOM:
                self._notices.warn("record", f"cannot write the record to {self._root} ({error}). {_WAY_OUT}")
            return os.path.isdir(self._root)
        if self._lacking:
            # Each later failure would only say the same again.
            notices, self._notices = self._notices, _Muted()
            notices.warn(
                f"lacking/{self._root}",
                f"the file system of {self._root} cannot {' or '.join(self._lacking)}, so the record will be "
                f"incomplete or lost. {_WAY_OUT}",
            )
        return True

    def _move_to_new_folder(self) -> None:
        for folder in names.numbered(self._root / names.CONCURRENT):
            with suppress(FileExistsError):
                folder.mkdir(parents=True)
                break
        busy, self.folder = self.folder, folder
        self._notices.warn(
            f"concurrent/{folder}",
            f"another run is writing to {busy}, or has left its lock behind, so this one's record goes to {folder}. "
            "Give each run its own output_dir, or they will overwrite each other's checkpoints.",
        )

    def _forward_here(self) -> None:
        """Have the run's folder lead here, if this run goes on from the one that holds its lock, or that has died."""
        ancestry = self._begun().attempt.manifest.ancestry
        if self.folder == self._root or not ancestry[-1].trained:
            return
        if (locked := forwarding.current_folder(self._root)) == self.folder:
            return
        theirs = {link.attempt for link in _manifest_in(locked).ancestry}
        is_starting = self._begun().logs == 0
        if (is_starting and any(link.attempt in theirs for link in ancestry)) or forwarding.is_abandoned(locked):
            forwarding.forward(locked, self.folder)

    def _evaluations_before(self) -> list[Link]:
        """A fresh run keeps the baseline that this trainer measured, or else one that is alone in the folder."""
        if self._open is not None and not (last := self._open.attempt.manifest.ancestry[-1]).trained:
            return [replace(last, step=0)]
        found = _manifest_in(self.folder).ancestry
        return [] if any(link.trained for link in found) else [replace(link, step=0) for link in found[-1:]]

    def _ancestry_of(self, resume: Resume) -> list[Link]:
        with suppress(msgspec.ValidationError, ValueError):
            *earlier, last = msgspec.convert(resume.ancestry, list[Link])
            return [*earlier, replace(last, step=resume.step)]
        if resume.ancestry is None and resume.time is not None:
            return [Link(names.FORMAT_1, step=resume.step, time=resume.time)]
        # The checkpoint does not say where it came from, so take it to be of the run in the folder.
        found = [link for index, link in enumerate(_manifest_in(self.folder).ancestry) if link.trained or index == 0]
        return [
            link if link.step is not None and link.step <= resume.step else replace(link, step=resume.step, logs=None)
            for link in found
        ]

    def _begin(self, manifest: Manifest) -> Attempt:
        if self._open is not None:
            self._open.finish()
        attempt = Attempt(self._root, self.folder, manifest, can_rename=probe.RENAME not in (self._lacking or ()))
        if attempt.can_rename:
            self._rewind(attempt)
        self._open = LogWriter(attempt, self._budget, self._notices)
        return attempt

    def _rewind(self, attempt: Attempt) -> None:
        self._is_rewound = False
        try:
            claim(attempt)
            rewind(attempt)
            self._is_rewound = True
        except (OSError, ValueError) as error:
            if _manifest_in(self.folder).ancestry:
                self._notices.warn("rewind", f"cannot set old logs aside in {self.folder} ({error}); steps may repeat.")


def _manifest_in(folder: Path) -> Manifest:
    try:
        return current_manifest(folder)
    except OSError:
        return Manifest((), {})


def _as_json(config: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(lines.encode(config))
