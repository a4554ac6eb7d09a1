"""The new run's logs: the old ones, with all that depends on the rewards worked out again or left out."""

import pickle
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import IO, Any, NamedTuple

import numpy as np

from metricsbus.analysis.importing.logs import Group, measure_groups, sample_groups, sample_rows
from metricsbus.analysis.rescore.rollouts import Rollouts, starts_of
from metricsbus.common.entry import Entry, Example, Key
from metricsbus.reader import Run
from metricsbus.text import keys

#: Our own names for values that follow from the rewards. Those of the policy, such as its KL, still hold for the text.
_FROM_REWARDS = re.compile(
    r"(nonfinite/)?(reward(_std|/stderr)?|rewards/.+|frac_reward_zero_std|groups/.+|pass_at_\d+(/stderr)?|waste/.+"
    r"|hist/(reward|advantage)|completions/mean_length_(right|wrong))"
)
_ALERTS_ON_REWARDS = {"no_signal", "rewards_missing", "reward_collapse", "correct_falling"}
_MEASURED_CELLS = ("reward", "advantage", "correct", "slice")
#: A window's groups are thinned to its sample whenever it holds this many with their text.
_MOST_WITH_TEXT = 256


class Window(NamedTuple):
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


class Logs:
    """Takes the new examples a group at a time. A finished window waits in ``spool``, since its samples hold text."""

    def __init__(
        self,
        run: Run,
        rollouts: Rollouts,
        weights: Mapping[str, float],
        logged: Iterable[Logged],
        spool: IO[bytes],
    ) -> None:
        self._run, self._weights, self._spool = run, weights, spool
        self._cells = [*_MEASURED_CELLS, *(f"rewards/{name}" for name in weights)]
        steps = np.unique([log.entry.step for log in run.logs() if _has_training_rewards(log.entry)])
        firsts = rollouts.table.select(["split", "evaluation", "first_step"]).take(starts_of(rollouts.batch))
        #: For each batch.
        self._windows = [_window_of(*row.values(), steps) for row in firsts.to_pylist()]
        self._batch = rollouts.batch
        self._last_batch = {window: batch for batch, window in enumerate(self._windows)}
        self._logged: dict[Window, dict[str, list[Logged]]] = defaultdict(lambda: defaultdict(list))
        for call in logged:
            self._logged[self._windows[self._batch[call.row]]][call.name].append(call)
        self._numbers: dict[Window, list[Group]] = defaultdict(list)
        self._with_text: dict[Window, list[Group]] = defaultdict(list)
        self._offsets: dict[Window, int] = {}

    def add(self, group: Group, last_row: int) -> None:
        batch = self._batch[last_row]
        window = self._windows[batch]
        self._numbers[window].append([self._without_text(example) for example in group])
        self._with_text[window].append(group)
        if len(self._with_text[window]) >= _MOST_WITH_TEXT:
            self._with_text[window] = sample_groups(self._with_text[window])
        ends_batch = last_row + 1 == len(self._batch) or self._batch[last_row + 1] != batch
        if ends_batch and batch == self._last_batch[window]:
            self._offsets[window] = self._spool.tell()
            pickle.dump(self._finished(window), self._spool)

    def entries(self) -> Iterator[tuple[Entry, str | None]]:
        """Those of the splits and the steps that were chosen. Completions that no log covered get one of their own."""
        waiting, steps = dict(self._offsets), defaultdict(list)
        for window in waiting:
            steps[window.split].append(window.step)
        spans = {split: (min(found), max(found)) for split, found in steps.items()}
        time = 0.0
        for _, old, evaluation in self._run.logs():
            time, window = old.time, Window(old.split, evaluation, old.step)
            if window in waiting and (old.split != "train" or _has_training_rewards(old)):
                yield _joined(old, *self._load(waiting.pop(window))), evaluation
            elif old.split == "train" in spans and spans["train"][0] <= old.step <= spans["train"][1]:
                yield _joined(old, {}, []), evaluation
        for window, offset in waiting.items():
            yield (
                _joined(Entry(step=window.step, split=window.split, time=time), *self._load(offset)),
                window.evaluation,
            )

    def _without_text(self, example: Example) -> Example:
        cells = {name: example.cells.get(name) for name in self._cells}
        return Example(step=example.step, split=example.split, cells=cells)

    def _finished(self, window: Window) -> tuple[dict[Key, tuple[float, int]], list[dict[str, Any]]]:
        groups, split = self._numbers.pop(window), window.split
        values = {Key(split, name): _weighted_mean(calls) for name, calls in self._logged.pop(window, {}).items()}
        values |= {Key(split, name): one for name, one in measure_groups(groups, self._weights).items()}
        if isinstance(column := self._run.config.get("slice_by"), str):
            slices = defaultdict(list)
            for group in groups:
                slices[str(group[0].cells["slice"])].append(group)
            for label, part in slices.items():
                measured = measure_groups(part, self._weights)
                values |= {Key(split, name, keys.clean(column), label): one for name, one in measured.items()}
        return values, sample_rows(sample_groups(self._with_text.pop(window)))

    def _load(self, offset: int) -> Any:
        self._spool.seek(offset)
        return pickle.load(self._spool)


def _weighted_mean(calls: Sequence[Logged]) -> tuple[float, int]:
    count = sum(call.completions for call in calls)
    return sum(call.value * call.completions for call in calls) / count, count


def _has_training_rewards(entry: Entry) -> bool:
    return entry.split == "train" and ("reward" in entry.metrics or "reward" in entry.counts)


def _window_of(split: str, evaluation: str | None, step: int, logged_steps: np.ndarray) -> Window:
    """Training's completions are in the first log after they were generated."""
    if split == "train" and (later := np.searchsorted(logged_steps, step)) < len(logged_steps):
        step = int(logged_steps[later])
    return Window(split, evaluation, step)


def _joined(old: Entry, values: Mapping[Key, tuple[float, int]], samples: Sequence[Mapping[str, Any]]) -> Entry:
    names = {key: old.key(key).name for key in (*old.metrics, *old.counts, *old.histograms)}
    stale = {key for key, name in names.items() if Key(old.split, name) in values or _FROM_REWARDS.fullmatch(name)}

    def kept(by_key: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in by_key.items() if key not in stale}

    # A run logs only so many slices.
    slices = {(key.column, key.value) for key in old.keys.values()} | {("", "")}
    prefix = "" if old.split == "train" else f"{old.split}_"
    new = {prefix + key.unprefixed: key for key in values if (key.column, key.value) in slices}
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
