"""What a run is: its facts where it wrote them down, and else the guesses of ``upgrade``."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from metricsbus.common.notices import Notices
from metricsbus.common.weight_change import WeightChange
from metricsbus.reader import upgrade
from metricsbus.reader.ending import is_alive
from metricsbus.reader.files import Files, list_files
from metricsbus.store import facts, lines
from metricsbus.store import folder as names
from metricsbus.store.facts import CorrectRule, DatasetFacts, Ending, Evaluation, Facts, Kind, RewardFunction
from metricsbus.store.forwarding import current_folder

#: Added to the splits of a script that only evaluated, in a folder that held a run already. Its step is 0 whatever
#: model it loaded, so under the split's own name it would pass for the run's baseline.
LATER = " (later)"


class Meaning:
    """The base of ``Run``. Each fact is read when it is first asked for."""

    def __init__(self, folder: Path, mark_later: bool = True) -> None:
        manifest = names.read_manifest(folder)
        if manifest is not None:
            names.check_format(folder / names.MANIFEST, manifest.format)
        self.folder = folder
        self._root = folder.parent.parent if folder.parent.name == names.CONCURRENT else folder
        self.name = output_dir_of(Path(os.path.abspath(folder))).name
        #: Empty in format 1.
        self.config: dict[str, Any] = manifest.config if manifest else {}
        #: None in format 1.
        self.ancestry = manifest.ancestry if manifest else None
        self._later = [link.attempt for link in (self.ancestry or ())[1:] if not link.trained]
        #: By attempt.
        self.split_suffixes = dict.fromkeys(self._later if mark_later else (), LATER)
        self._notices = Notices()

    def read(self, file: str, shape: type[lines.Line]) -> Iterator[lines.Line]:
        """The lines of one of the record's files, as they were logged."""
        return (line for line, _ in lines.read_lines(self.folder / file, shape, self._notices))

    @cached_property
    def files(self) -> Files:
        return list_files(self.folder, self.ancestry)

    @cached_property
    def method(self) -> str | None:
        """The algorithm, such as ``grpo`` or ``online_dpo``."""
        if (known := self._facts.method or self.config.get("method")) or self._facts.kind:
            return known
        logs = self.read(names.METRICS, upgrade.LogLine)
        return upgrade.method_of({key.removeprefix(f"{log.split}_") for log in logs for key in log.metrics})

    @cached_property
    def kind(self) -> Kind:
        # A user's column could pass for a reward in the logs, so the cells go before a method that is only guessed.
        known = self._facts.kind or upgrade.kind_of(self.config.get("method"), self.files.notes)
        return known if self._facts.kind or known != "other" else upgrade.kind_of(self.method, ())

    @cached_property
    def rewards(self) -> dict[str, RewardFunction]:
        """By name. A function's values are in the cell ``rewards/<name>``."""
        cells = self.files.notes if self.kind == "rollouts" else ()
        return self._facts.rewards or upgrade.rewards_of(self.config, cells)

    @property
    def correct(self) -> CorrectRule:
        return self._facts.correct or upgrade.correct_of(self.config)

    @property
    def training_set(self) -> DatasetFacts:
        return self._facts.training_set or DatasetFacts()

    @property
    def has_reference(self) -> bool:
        """For pairs: whether their rewards are measured against a reference model."""
        return self._facts.has_reference is not False

    @property
    def dtype(self) -> str | None:
        return self._facts.dtype

    @cached_property
    def evaluations(self) -> dict[str, Evaluation]:
        """Those that were logged, in order, by the label that their examples have in ``evaluation``."""
        written = {label: one for own in self._by_attempt.values() for label, one in own.evaluations.items()}
        found = upgrade.evaluations_of(self.read(names.METRICS, upgrade.LogLine), self.config)
        for label, guessed in found.items():
            evaluation, attempt = written.get(label, guessed), lines.attempt_of(label)
            split = upgrade.EVALUATED_ON_TRAIN if evaluation.split == "train" else evaluation.split
            model_step = None if attempt in self._later else evaluation.model_step
            split += self.split_suffixes.get(attempt, "")
            found[label] = msgspec.structs.replace(evaluation, split=split, model_step=model_step)
        return found

    @cached_property
    def ending(self) -> Ending:
        """That of the last ``train()`` call."""
        attempts = [link.attempt for link in self.ancestry or () if link.trained]
        if attempts and (written := self._by_attempt[attempts[-1]].ending) is not None:
            return written
        if attempts and (alive := is_alive(self.folder, attempts[-1])) is not None:
            # It may have ended since its facts were read.
            ended = None if alive else self._read_facts(attempts[-1]).ending
            steps = (line.step for line in self.read(names.METRICS, lines.Head))
            return ended or Ending("live" if alive else "dead", max(steps, default=None))
        return upgrade.ending_of(self.read(names.METRICS, upgrade.LogLine))

    @property
    def checkpoints(self) -> dict[int, Path]:
        """The folders of this run's checkpoints that exist now, by rising step."""
        found: dict[int, Path] = {}
        for link in self.ancestry or (names.Link(names.FORMAT_1),):
            written = self._by_attempt.get(link.attempt)
            if written is not None and written.kind is not None:
                paths = {step: self._root / path for step, path in written.checkpoints.items()}
            else:
                paths = upgrade.checkpoints_of(self.folder) if link.trained else {}
            found |= {step: path for step, path in paths.items() if link.step is None or step <= link.step}
        return {step: Path(os.path.realpath(found[step])) for step in sorted(found) if _is_whole(found[step])}

    @property
    def weights(self) -> dict[int, WeightChange]:
        """How a sample of the trainable weights had changed by each training log, by rising step."""
        found: dict[int, WeightChange] = {}
        for link in self.ancestry or ():
            written = self._by_attempt[link.attempt].weights
            found |= {step: change for step, change in written.items() if link.step is None or step <= link.step}
        return dict(sorted(found.items()))

    @cached_property
    def _by_attempt(self) -> dict[str, Facts]:
        return {link.attempt: self._read_facts(link.attempt) for link in self.ancestry or ()}

    @cached_property
    def _facts(self) -> Facts:
        """A later evaluation leaves alone the meaning of the run that it adds to."""
        own = (written for attempt, written in self._by_attempt.items() if attempt not in self._later)
        return facts.merged(own, Facts(names.FORMAT))

    def _read_facts(self, attempt: str) -> Facts:
        found = lines.read_lines(facts.facts_path(self.folder, attempt), Facts, self._notices)
        written = [line for line, _ in found]
        # Cleaning up after an error may raise another.
        raised = [line for line in written if line.ending is not None and line.ending.state == "raised"]
        return facts.merged([*written, *raised[:1]], Facts(names.FORMAT))


def output_dir_of(folder: Path) -> Path:
    """The folder that a user knows the run by."""
    if folder.parent.name == names.CONCURRENT and current_folder(folder.parent.parent) == folder:
        folder = folder.parent.parent
    return folder.parent if folder.name == names.FOLDER else folder


def _is_whole(checkpoint: Path) -> bool:
    """The Trainer writes this file last."""
    return (checkpoint / "trainer_state.json").is_file()
