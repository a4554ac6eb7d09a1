"""Scores the chosen completions with each function, saving as it goes."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from metricsbus.analysis.rescore.arguments import Arguments
from metricsbus.analysis.rescore.calling import Returned, call_reward
from metricsbus.analysis.rescore.logs import Logged
from metricsbus.analysis.rescore.reading import chunks_of, slices_of
from metricsbus.analysis.rescore.rewards import GivenReward, describe_error
from metricsbus.analysis.rescore.rollouts import StoredRollouts, runs_in, starts_of
from metricsbus.analysis.rescore.saved import SavedCall, SavedCalls
from metricsbus.analysis.text import counted, excerpt, safe
from metricsbus.store.structure import pack
from metricsbus.text.content import content_of
from metricsbus.text.redaction import Redactor

#: A larger batch is scored in several calls, of whole groups.
_MOST_PER_CALL = 2048

#: Gives the arguments for some rows.
Given = Callable[[np.ndarray], dict[str, Any]]


class Scorer:
    """One function's results: those saved by an earlier try, and those of its calls now."""

    def __init__(self, reward: GivenReward, rollouts: StoredRollouts, output: Path, dataset_fingerprint: str) -> None:
        assert reward.function is not None
        self.name, self._function, self._rollouts = reward.name, reward.function, rollouts
        self._fingerprint = reward.facts.fingerprint and reward.facts.fingerprint + dataset_fingerprint
        self._redact = Redactor()
        self.saved = SavedCalls(output, reward.name)
        self.values = np.full(len(rollouts), np.nan)
        self.is_done = np.zeros(len(rollouts), dtype=bool)
        self.metrics: list[Logged] = []
        #: Each ``log_extra`` column: numbers, and packed text.
        self.extras: dict[str, np.ndarray] = {}
        #: The errors that went away when their batch was tried again in parts.
        self.passing_errors: list[str] = []

    def load_saved(self, resume: bool) -> int:
        """Returns the number of scores. Those of other code are only used with ``resume``."""
        rows_of: dict[str, int] = {}
        for call in self.saved.read():
            rows_of = rows_of or {one: row for row, one in enumerate(self._rollouts.table["example_id"].to_pylist())}
            rows = np.array([rows_of.get(one, -1) for one in call.example_ids])
            if rows.max() < 0:
                continue
            if not resume and (call.fingerprint != self._fingerprint or self._fingerprint is None):
                raise ValueError(
                    f"{self.saved.path} has scores from before {safe(self.name)} or the dataset changed. If they still "
                    "hold, pass --resume to keep them. Otherwise delete that file."
                )
            self._take(call, rows)
        # A live run's group may have grown since.
        self.is_done &= ~self._rollouts.any_in_group(~self.is_done)
        return int(self.is_done.sum())

    def score(self, rows: np.ndarray, given: Given) -> None:
        """If the function raises, halving the batch finds the example. What is scored on the way is saved."""
        rows = rows[~self.is_done[rows]]
        if len(rows) and (error := self._try(rows, given)) is not None:
            self._narrow(rows, given, error)
            self.passing_errors.append(describe_error(error))

    def _try(self, rows: np.ndarray, given: Given) -> BaseException | None:
        try:
            returned = call_reward(self._function, given(rows))
        except (Exception, SystemExit) as error:
            return error
        self._save(rows, returned)
        return None

    def _narrow(self, rows: np.ndarray, given: Given, error: BaseException) -> None:
        starts = starts_of(self._rollouts.group[rows])
        if len(starts) == 1:
            raise self._failure(rows, given, error) from error
        for half in np.split(rows, [starts[len(starts) // 2]]):
            if (again := self._try(half, given)) is not None:
                # An error of another type may only say that the function wants its whole batch.
                self._narrow(half, given, again if type(again) is type(error) else error)

    def _failure(self, group: np.ndarray, given: Given, error: BaseException) -> ValueError:
        culprit, which = group[:1], "the group of"
        for row in np.split(group, len(group)):
            try:
                call_reward(self._function, given(row))
            except (Exception, SystemExit) as alone:
                if type(alone) is type(error):
                    culprit, which = row, "the"
                    break
        arguments = given(culprit)
        prompt, completion = (content_of(arguments[name][0], str).text for name in ("prompts", "completions"))
        return ValueError(
            f"{safe(self.name)} failed on {which} {name_example(self._rollouts, int(culprit[0]))}.\n"
            f"  {describe_error(error)}\n"
            f"  prompt:     {excerpt(prompt, 200)}\n  completion: {excerpt(completion, 200)}"
        )

    def _save(self, rows: np.ndarray, returned: Returned) -> None:
        call = self.saved.add(
            fingerprint=self._fingerprint,
            example_ids=self._rollouts.table["example_id"]
            .slice(rows[0], rows[-1] - rows[0] + 1)
            .take(rows - rows[0])
            .to_pylist(),
            values=list(map(repr, returned.values)),
            metrics=[(name, repr(value)) for name, value in returned.metrics],
            extras={column: list(map(self._storable, values)) for column, values in returned.extras.items()},
        )
        self._take(call, rows)

    def _storable(self, value: Any) -> Any:
        value = value.item() if getattr(value, "shape", None) == () else value
        return value if isinstance(value, int | float | None) else pack(content_of(value, self._redact))

    def _take(self, call: SavedCall, rows: np.ndarray) -> None:
        """A row of -1 is not among those chosen now."""
        chosen = np.flatnonzero(rows >= 0)
        self.values[rows[chosen]] = np.array(call.values, dtype=float)[chosen]
        self.is_done[rows[chosen]] = True
        self.metrics += [Logged(name, float(value), rows[chosen[0]], len(chosen)) for name, value in call.metrics]
        for column, values in call.extras.items():
            if column not in self.extras:
                self.extras[column] = np.full(len(self.values), None, dtype=object)
            self.extras[column][rows[chosen]] = np.fromiter(values, object, len(values))[chosen]


def score_all(scorers: Sequence[Scorer], rollouts: StoredRollouts, arguments: Arguments) -> None:
    """Each call gets a generation batch, as in training."""
    group_starts, batch_starts = starts_of(rollouts.group)[rollouts.group], starts_of(rollouts.batch)[rollouts.batch]
    calls = runs_in(batch_starts + (group_starts - batch_starts) // _MOST_PER_CALL)
    current = 0
    try:
        with progress("Scoring", len(rollouts)) as bar:
            for chunk in chunks_of(rollouts, calls):
                current = chunk.start
                if all(scorer.is_done[chunk].all() for scorer in scorers):
                    bar.update(chunk.stop - chunk.start)
                    continue
                read = arguments.read(rollouts.table[chunk])
                for call in slices_of(calls[chunk], chunk.start):
                    current = call.start
                    step, split = (rollouts.table[name][current].as_py() for name in ("first_step", "split"))
                    given = partial(_given, partial(arguments.for_call, read, step=step, split=split), chunk.start)
                    for scorer in scorers:
                        scorer.score(np.arange(call.start, call.stop), given)
                    bar.update(call.stop - call.start)
    except KeyboardInterrupt:
        message = f"interrupted in the batch that starts with the {name_example(rollouts, current)}."
        raise KeyboardInterrupt(message + _what_is_saved(scorers)) from None
    except ValueError as error:
        raise ValueError(f"{error}{_what_is_saved(scorers)}") from error.__cause__


def _given(for_call: Callable[[list[int]], dict[str, Any]], first_row: int, rows: np.ndarray) -> dict[str, Any]:
    return for_call((rows - first_row).tolist())


def progress(what: str, completions: int) -> tqdm:
    """A log file gets a line now and then, and quick work shows nothing."""
    every = 0.2 if sys.stderr.isatty() else 10
    return tqdm(desc=what, total=completions, unit=" completions", mininterval=every, delay=0.5, leave=False)


def name_example(rollouts: StoredRollouts, row: int) -> str:
    (found,) = rollouts.table.slice(row, 1).to_pylist()
    return safe(f"example {found['example_id']} ({found['split']}, step {found['step']}, prompt {found['prompt_id']})")


def _what_is_saved(scorers: Sequence[Scorer]) -> str:
    if not (count := sum(int(scorer.is_done.sum()) for scorer in scorers)):
        return ""
    return (
        f"\nSaved in {scorers[0].saved.path.parent}: {counted(count, 'score')}. Run the same command to go on from "
        "there; if you change a function and its scores so far still hold, add --resume."
    )
