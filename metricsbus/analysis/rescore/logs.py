"""The new run's logs: the old ones, with all that depends on the rewards worked out again or left out."""

import pickle
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import IO, Any, NamedTuple

import numpy as np

from metricsbus.analysis.importing.logs import Group, measure_columns, sample_groups, sample_rows
from metricsbus.analysis.rescore.reading import slices_of
from metricsbus.analysis.rescore.rollouts import StoredRollouts, starts_of
from metricsbus.common.entry import Entry, Key
from metricsbus.reader import Run

#: Our own names for values that follow from the rewards. Those of the policy, such as its KL, still hold for the text.
_FROM_REWARDS = re.compile(
    r"(nonfinite/)?(reward(_std|/stderr)?|rewards/.+|frac_reward_zero_std|groups/.+|pass_at_\d+(/stderr)?|waste/.+"
    r"|hist/(reward|advantage)|completions/mean_length_(right|wrong))"
)
_ALERTS_ON_REWARDS = {"no_signal", "rewards_missing", "reward_collapse", "correct_falling"}
#: A window's groups are thinned to its sample whenever it holds this many with their text.
_MOST_CANDIDATES = 256


class LogSpan(NamedTuple):
    """The completions that one log is about."""

    split: str
    evaluation: str | None
    step: int


class Logged(NamedTuple):
    """One call of ``log_metric``, made while scoring ``completions`` from ``row`` on."""

    name: str
    value: float
    row: int
    completions: int


class RescoredLogs:
    """``cells`` are the new numbers of the ``rollouts``. The samples hold text, so they wait in ``spool``."""

    def __init__(
        self,
        run: Run,
        rollouts: StoredRollouts,
        cells: Mapping[str, np.ndarray],
        weights: Mapping[str, float],
        logged: Iterable[Logged],
        spool: IO[bytes],
    ) -> None:
        self._run, self._rollouts, self._cells, self._weights, self._spool = run, rollouts, cells, weights, spool
        steps = np.unique([log.entry.step for log in run.logs() if _has_training_rewards(log.entry)])
        firsts = rollouts.table.select(["split", "evaluation", "first_step"]).take(starts_of(rollouts.batch))
        #: Each batch's window, and the rows of each window's batches.
        self._windows = [_window_of(steps, *row.values()) for row in firsts.to_pylist()]
        self._rows: dict[LogSpan, list[slice]] = defaultdict(list)
        for window, rows in zip(self._windows, slices_of(rollouts.batch), strict=True):
            self._rows[window].append(rows)
        self._logged: dict[LogSpan, dict[str, list[Logged]]] = defaultdict(lambda: defaultdict(list))
        for call in logged:
            self._logged[self._windows[rollouts.batch[call.row]]][call.name].append(call)
        self._candidates: dict[LogSpan, list[Group]] = defaultdict(list)
        self._offsets: dict[LogSpan, int] = {}

    def offer(self, group: Group, last_row: int) -> None:
        """Takes each of the new run's groups in turn, to choose the samples from."""
        window = self._windows[self._rollouts.batch[last_row]]
        self._candidates[window].append(group)
        if last_row + 1 == self._rows[window][-1].stop:
            self._offsets[window] = self._spool.tell()
            pickle.dump(sample_rows(sample_groups(self._candidates.pop(window))), self._spool)
        elif len(self._candidates[window]) >= _MOST_CANDIDATES:
            self._candidates[window] = sample_groups(self._candidates[window])

    def entries(self) -> Iterator[tuple[Entry, str | None]]:
        """Those of the splits and the steps that were chosen. Completions that no log covered get one of their own."""
        waiting = dict.fromkeys(self._rows)
        steps = [window.step for window in waiting if window.split == "train"]
        trained, time = range(min(steps), max(steps) + 1) if steps else range(0), 0.0
        for _, old, evaluation in self._run.logs():
            time, window = old.time, LogSpan(old.split, evaluation, old.step)
            if window in waiting and (old.split != "train" or _has_training_rewards(old)):
                del waiting[window]
                yield _joined(old, self._values(window, old), self._samples(window)), evaluation
            elif old.split == "train" and old.step in trained:
                yield _joined(old, {}, []), evaluation
        for window in waiting:
            empty = Entry(step=window.step, split=window.split, time=time)
            yield _joined(empty, self._values(window, empty), self._samples(window)), window.evaluation

    def _values(self, window: LogSpan, old: Entry) -> dict[Key, tuple[float, int]]:
        """With the slices that the old log has."""
        split, rows = window.split, np.r_[tuple(self._rows[window])]
        values = {Key(split, name): _weighted_mean(calls) for name, calls in self._logged[window].items()}
        parts = {("", ""): rows}
        if slices := {(key.column, key.value) for key in old.keys.values() if key.column and key.split == split}:
            labels = np.concatenate([self._rollouts.table["slice"][batch].to_numpy() for batch in self._rows[window]])
            parts |= {(column, label): rows[labels == label] for column, label in sorted(slices)}
        for (column, label), part in parts.items():
            cells = {cell: numbers[part] for cell, numbers in self._cells.items()}
            measured = measure_columns(self._rollouts.group[part], cells, self._weights, split) if len(part) else {}
            values |= {Key(split, name, column, label): one for name, one in measured.items()}
        return values

    def _samples(self, window: LogSpan) -> list[dict[str, Any]]:
        self._spool.seek(self._offsets[window])
        return pickle.load(self._spool)


def _weighted_mean(calls: Sequence[Logged]) -> tuple[float, int]:
    count = sum(call.completions for call in calls)
    return sum(call.value * call.completions for call in calls) / count, count


def _has_training_rewards(entry: Entry) -> bool:
    return entry.split == "train" and ("reward" in entry.metrics or "reward" in entry.counts)


def _window_of(logged_steps: np.ndarray, split: str, evaluation: str | None, step: int) -> LogSpan:
    """Training's completions are in the first log after they were generated."""
    if split == "train" and (later := np.searchsorted(logged_steps, step)) < len(logged_steps):
        step = int(logged_steps[later])
    return LogSpan(split, evaluation, step)


def _joined(old: Entry, values: Mapping[Key, tuple[float, int]], samples: Sequence[Mapping[str, Any]]) -> Entry:
    names = {key: old.key(key).name for key in (*old.metrics, *old.counts, *old.histograms)}
    stale = {key for key, name in names.items() if Key(old.split, name) in values or _FROM_REWARDS.fullmatch(name)}

    def kept(by_key: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in by_key.items() if key not in stale}

    prefix = "" if old.split == "train" else f"{old.split}_"
    new = {prefix + key.unprefixed: key for key in values}
    return replace(
        old,
        metrics=kept(old.metrics) | {name: float(values[key][0]) for name, key in new.items()},
        counts=kept(old.counts) | {name: values[key][1] for name, key in new.items()},
        exactness=kept(old.exactness) | dict.fromkeys(new, "exact"),
        histograms=kept(old.histograms),
        keys=kept(old.keys) | {name: key for name, key in new.items() if key.column},
        alerts=[alert for alert in old.alerts if alert.get("name") not in _ALERTS_ON_REWARDS],
        samples=samples,
    )
