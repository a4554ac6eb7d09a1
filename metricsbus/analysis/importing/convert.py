"""Turns files of rollouts into a run's examples and logs."""

import hashlib
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from metricsbus.analysis.importing.advantages import advantages_of, columns_that_fit, group_size, pairs_of
from metricsbus.analysis.importing.files import find_files, read_rows
from metricsbus.analysis.importing.forms import VERL_PADDING, FileRow, Form, form_of, is_from_dataset
from metricsbus.analysis.importing.rewards import RewardColumns, Survey, choose_rewards, is_finite, number_in, survey
from metricsbus.analysis.importing.rollouts import read_rollouts
from metricsbus.analysis.importing.staging import Staged
from metricsbus.analysis.importing.step_log import StepLog
from metricsbus.common.entry import Entry, Example, Role
from metricsbus.reader import find_record
from metricsbus.store.facts import CorrectRule, Evaluation, Facts, RewardFunction
from metricsbus.store.folder import FORMAT
from metricsbus.store.write_run import write_run
from metricsbus.text.content import content_of, conversation_counts, is_chat
from metricsbus.text.redaction import Redactor

#: Analysis reads a meaning into these cells, so a file's column of the same name is stored as ``imported/<name>``.
_OUR_CELLS = {"prompt", "completion", "group", "reward", "correct", "margin", "tokens", *conversation_counts("")}
#: Columns that are taken to mean what ours of that name do.
_LIKE_OURS = {"length", "kl", "entropy", "finish_reason", "slice"}
#: The groups whose advantages decide which columns are rewards.
_TESTED_GROUPS = 200


@dataclass
class Imported:
    """What an import found, and what it had to decide."""

    form: Form
    split: str
    rewards: RewardColumns = field(init=False)
    #: For each column that would be a reward if all of its values were numbers, a sentence on the first that is not.
    passed_over: list[str] = field(default_factory=list)
    #: The columns of numbers that the advantages rule out as rewards.
    no_rewards: list[str] = field(default_factory=list)
    steps: int = 0
    groups: int = 0
    completions: int = 0
    #: The completions without a finite total reward.
    unscored: int = 0
    #: The steps that were left out because they repeat the rollouts of the step before.
    repeats: int = 0
    #: The groups whose advantages in the file do not follow from the total reward that we work out.
    contradictions: int = 0
    #: verl's rows that its own metrics leave out, as we do.
    padding: int = 0
    earlier_outputs: int = 0


def import_run(
    source: Path,
    output: Path,
    split: str | None = None,
    rewards: Mapping[str, float | None] | None = None,
    correct: str | None = None,
    named: Mapping[str, str] | None = None,
) -> Imported:
    """Writes a whole run or nothing.

    ``rewards`` names the reward columns, each with its weight or None, and ``named`` the columns of a ``Form``.
    """
    if split is not None and not re.fullmatch(r"[A-Za-z0-9_.-]+", split):
        raise ValueError(
            f"a split's name may use only letters, digits and _.-, as in train or eval_math; got {split!r}."
        )
    if _holds_a_run(output):
        raise FileExistsError(f"{output} holds a run already; choose another --output.")
    files = find_files(source)
    holding = next(((index, row) for index, file in enumerate(files) for _, row in read_rows(file)), None)
    if holding is None:
        raise ValueError("the files hold no rows.")
    form = form_of(holding[1], files := files[holding[0] :], named or {})
    found = Imported(form, split or ("train" if form.step or form.steps_in_names else "eval"))
    with closing(Staged(form)) as staged, tempfile.TemporaryFile() as logs:
        converter = _Converter(found, staged, logs)
        # Every row is read first, so that whatever is wrong with a file is found before anything is written.
        columns = survey(converter.stage(files))
        _choose_rewards(found, columns, staged, rewards, correct)
        weights, deciding = found.rewards.weights, found.rewards.correct
        config = {"trainer": f"{form.program} (imported)", "method": "grpo", "keep": "text"}
        facts = Facts(
            FORMAT,
            kind="rollouts",
            method="grpo",
            rewards={name: RewardFunction(weight) for name, weight in weights.items()},
            correct=CorrectRule(deciding, chosen=correct is not None),
            evaluations=converter.evaluations,
        )
        settings = config | {"reward_weights": weights, "correct": deciding}
        write_run(output, settings, converter.logs(), converter.examples(), facts)
    return found


def _holds_a_run(folder: Path) -> bool:
    try:
        find_record(folder)
    except FileNotFoundError:
        return False
    return True


def _choose_rewards(
    found: Imported, columns: Survey, staged: Staged, named: Mapping[str, float | None] | None, correct: str | None
) -> None:
    form = found.form
    found.rewards = choose_rewards(form, columns, named, correct)
    if named or form.parts is not None:
        return
    found.passed_over = [columns.others[name] for name in columns.mixed if name not in form.labels]
    if form.advantage is not None:
        groups = [[one.cells for one in group] for group in islice(staged.groups(), _TESTED_GROUPS)]
        paid = [name for name, weight in found.rewards.weights.items() if weight]
        fitting = columns_that_fit(groups, paid, form.advantage)
        if no_rewards := [name for name in paid if name not in fitting]:
            found.no_rewards = no_rewards
            found.rewards = choose_rewards(replace(form, labels=(*form.labels, *no_rewards)), columns, None, correct)


class _Converter:
    def __init__(self, found: Imported, staged: Staged, logs: IO[bytes]) -> None:
        """The logs are written after the examples, and wait in the file ``logs``."""
        self._found, self._form, self._staged, self._logs = found, found.form, staged, logs
        self._redact, self._rows = Redactor(), 0
        #: By step: when its file was written, and a hash of its rows.
        self._times: dict[int, float] = {}
        self._digests: dict[int, bytes] = {}
        self.evaluations: dict[str, Evaluation] = {}

    def stage(self, files: Sequence[Path]) -> Iterator[FileRow]:
        for file, rollout in _with_progress(read_rollouts(self._form, files), "Reading"):
            if VERL_PADDING.fullmatch(rollout.group or ""):
                self._found.padding += 1
                continue
            if rollout.step not in self._times:
                self._times[rollout.step] = file.stat().st_mtime
            if self._form.repeats_batches:
                row = ascii((self._digests.get(rollout.step), rollout.prompt, rollout.completion, rollout.cells))
                self._digests[rollout.step] = hashlib.blake2b(row.encode()).digest()
            self._staged.add(rollout)
            self._rows += 1
            yield rollout

    def logs(self) -> Iterator[tuple[Entry, str | None]]:
        """Those of the examples that have been read."""
        self._logs.seek(0)
        for _ in range(self._found.steps):
            yield pickle.load(self._logs)

    def examples(self) -> Iterator[Example]:
        return iter(_with_progress(self._examples(), "Writing", self._rows))

    def _examples(self) -> Iterator[Example]:
        found, previous = self._found, None
        for step, groups in groupby(self._staged.groups(), lambda group: group[0].step):
            if found.split == "train" and previous is not None and self._digests[step] == previous:
                found.repeats += 1
                continue
            previous, log = self._digests.get(step), StepLog(found.rewards.weights)
            evaluation = None if found.split == "train" else str(step)
            for rollouts in (part for group in groups for part in self._parts(group)):
                log.add(group := self._group(rollouts, evaluation))
                yield from group
            pickle.dump((log.entry(self._times[step]), evaluation), self._logs)
            found.steps += 1
            if evaluation is not None:
                self.evaluations[evaluation] = Evaluation(found.split, step, step)

    def _parts(self, rollouts: list[FileRow]) -> list[list[FileRow]]:
        found, advantage = self._found, self._form.advantage
        if found.split != "train" and rollouts[0].session is not None:
            last = list(_last_outputs(rollouts).values())
            found.earlier_outputs += len(rollouts) - len(last)
            return [last]
        if advantage is None:
            return [rollouts]
        size = group_size(pairs_of([one.cells for one in rollouts], found.rewards, advantage))
        found.contradictions += size is None
        if size is None or self._form.group is not None:
            return [rollouts]
        return [rollouts[start : start + size] for start in range(0, len(rollouts), size)]

    def _advantages(self, rollouts: Sequence[FileRow]) -> list[float | None]:
        total_of = self._found.rewards.total_of
        if self._form.advantage is not None:
            return [number_in(one.cells, self._form.advantage) for one in rollouts]
        if rollouts[0].session is None:
            return advantages_of([total_of(one.cells) for one in rollouts])
        # verl ranks each session by its last output, and gives the others that advantage too.
        last = _last_outputs(rollouts)
        by_session = dict(zip(last, advantages_of([total_of(one.cells) for one in last.values()]), strict=True))
        return [by_session[(one.session or ("", 0))[0]] for one in rollouts]

    def _group(self, rollouts: Sequence[FileRow], evaluation: str | None) -> list[Example]:
        found, first = self._found, rollouts[0]
        prompt_id, prompt = self._staged.prompt_id(first), content_of(first.prompt, self._redact)
        examples = []
        for rollout, advantage in zip(rollouts, self._advantages(rollouts), strict=True):
            shown = prompt if rollout.prompt == first.prompt else content_of(rollout.prompt, self._redact)
            kept, roles = self._kept_cells(rollout)
            cells = {"prompt": shown, **self._our_cells(rollout, advantage), **kept}
            found.unscored += not is_finite(cells["reward"])
            examples.append(
                Example(
                    step=rollout.step,
                    split=found.split,
                    evaluation=evaluation,
                    prompt_id=prompt_id,
                    cells=cells,
                    from_dataset=frozenset({"prompt"}),
                    roles=roles,
                )
            )
        found.groups += 1
        found.completions += len(examples)
        return examples

    def _our_cells(self, rollout: FileRow, advantage: float | None) -> dict[str, Any]:
        rewards, row = self._found.rewards, rollout.cells
        cells: dict[str, Any] = {"completion": content_of(rollout.completion, self._redact, generated=True)}
        cells |= {"group": self._found.groups, "reward": rewards.total_of(row)}
        cells |= {f"rewards/{name}": number_in(row, name) for name in rewards.weights}
        cells |= {"advantage": advantage, "correct": rewards.is_right(row)}
        if is_chat(rollout.completion) or not self._form.flattens_chats:
            cells |= conversation_counts(rollout.completion)
        if isinstance(row.get("is_truncated"), bool):
            cells["finish_reason"] = "length" if row["is_truncated"] else "stop"
        return cells

    def _kept_cells(self, rollout: FileRow) -> tuple[dict[str, Any], dict[str, Role]]:
        used = {self._form.advantage, self._found.rewards.total, *self._found.rewards.weights}
        cells: dict[str, Any] = {}
        roles: dict[str, Role] = {}
        for name, value in rollout.cells.items():
            if name not in used:
                is_taken = name in _OUR_CELLS or name == "advantage" or name.startswith("rewards/")
                stored = f"imported/{name}" if is_taken else name
                is_plain = value is None or isinstance(value, int | float)
                cells[stored] = value if is_plain else content_of(value, self._redact)
                if name not in _LIKE_OURS:
                    roles[stored] = "dataset" if is_from_dataset(name) else "user"
        return cells, roles


def _last_outputs(rollouts: Iterable[FileRow]) -> dict[str, FileRow]:
    in_order = sorted(rollouts, key=lambda one: (one.session or ("", 0))[1])
    return {(one.session or ("", 0))[0]: one for one in in_order}


def _with_progress(items: Iterable[Any], doing: str, total: int | None = None) -> Iterable[Any]:
    return tqdm(items, doing, total, unit=" rows", delay=2, leave=False, mininterval=1)
