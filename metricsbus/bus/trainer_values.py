"""The values that the trainer works out for itself, and whether ours may take their place in its log.

TRL keeps a list for each key, with a value for each microbatch, and logs the list's plain mean. We tally the same
values weighted by their real examples. At a log, ours replace the trainer's only if the plain mean of its list gives
the very value that it logged. Otherwise it does something else with that list, and its value stands.
"""

import math
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

from metricsbus.adapters.generic import Generic
from metricsbus.adapters.lists import REDUCTIONS, Lists, TrainersList
from metricsbus.bus.result import Result, SplitValues
from metricsbus.measures.declared import is_the_trainers
from metricsbus.recording.logs import Logs
from metricsbus.recording.statistics import Table

#: These start the names of the weighted and the unweighted tallies, and mark a key that cannot be weighted.
_WEIGHTED, _PLAIN, _UNWEIGHABLE = "~theirs/", "~audit/", "~unweighable/"
#: ORPO and CPO take their means in float32.
_TOLERANCE = 1e-6


def numbers(values: Sequence[Any]) -> list[float] | None:
    """None if they are not all numbers. A tensor among them is read from its device."""
    try:
        return [float(value) for value in values] if not any(isinstance(x, str | bytes) for x in values) else None
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


class Tally:
    """The trainer's values in one window. They are not looked at before the log, since they may be on a device."""

    def __init__(self) -> None:
        #: A key, some values, and the real examples behind each; None for values from outside any microbatch.
        self.items: list[tuple[str, list[Any], int | None]] = []
        self.unweighable: set[str] = set()
        #: In a snapshot, which shares the growing list: how many of the items are its own.
        self._count: int | None = None

    def snapshot(self) -> "Tally":
        """Its values so far. Nothing is copied, as a window may have many."""
        other = Tally()
        other.items, other.unweighable, other._count = self.items, set(self.unweighable), len(self.items)
        return other

    def take(self, nan_is_none: bool, audit: bool) -> Table:
        table, self.items = self.table(nan_is_none, audit), []
        return table

    def table(self, nan_is_none: bool, audit: bool) -> Table:
        reductions: dict[str, str] = {}
        found: list[tuple[str, float, float]] = []
        for key, values, weight in self.items[: self._count]:
            known = numbers(values)
            if known is None:
                self.unweighable.add(key)
                continue
            known = [x for x in known if x == x] if nan_is_none else known
            reductions[_WEIGHTED + key] = REDUCTIONS.get(key, "mean")
            found += [(_WEIGHTED + key, value, weight or 0) for value in known]
            if audit:
                reductions[_PLAIN + key] = "max" if key == "num_tokens" else "mean"
                found += [(_PLAIN + key, value, 1) for value in known]
        return Table.of_numbers(reductions | {_UNWEIGHABLE + key: "sum" for key in self.unweighable}, found)


def add_reweighted(logs: Logs, table: Table, not_means: set[str]) -> set[str]:
    """Add the trainer's keys that we have not measured. Gives all keys of ``logs`` that stand for one of its own."""
    replacing = set()
    for (name, _, _), state in table.by_name().items():
        # TRL keeps no list of its losses, so a list of that name is the user's, and no loss of ours stands for it.
        if not name.startswith(_WEIGHTED) or name == f"{_WEIGHTED}loss":
            continue
        key = name.removeprefix(_WEIGHTED)
        if key in table.reductions or (key in logs and is_the_trainers(key)):
            replacing.add(key)
        elif _UNWEIGHABLE + key not in table.reductions and key not in not_means:
            replacing.add(key)
            logs.drop(key)  # a diagnostic of that name
            logs.put(key, state.value(table.reductions[name]), state.weight, exact=False)
            if state.nonfinite:
                logs.put_nonfinite(key, state.nonfinite, state.nonfinite + state.weight)
    return replacing


def audited(table: Table) -> dict[str, float]:
    """What TRL would have logged: the plain mean of its per-batch values."""
    states = ((name, state) for (name, _, _), state in table.by_name().items() if name.startswith(_PLAIN))
    values = {name.removeprefix(_PLAIN): state.value(table.reductions[name]) for name, state in states}
    return {f"stock/{key}": value for key, value in values.items() if value is not None}


class TrainerValues:
    def __init__(self, trainer: Any, adapter: Generic, not_means: set[str], audit: bool) -> None:
        """``not_means`` are the keys whose last logged value was not the mean of their list. It outlives this."""
        self._lists, self._adapter, self._not_means, self._audit = Lists(trainer), adapter, not_means, audit
        self._copies: list[TrainersList] = []
        self._given: Mapping[str, Any] = {}
        self._microbatch: tuple[int, list[tuple[str, list[Any]]]] | None = None
        self.skip()

    def skip(self) -> None:
        """Pass over what the lists hold so far."""
        self._lists.new_values()

    @contextmanager
    def microbatch(self, tally: Tally, real_examples: int) -> Iterator[list[tuple[str, list[Any]]]]:
        """What is added to the lists meanwhile weighs as this microbatch. By its end, the list given holds all that."""
        self.note(tally)
        outer, self._microbatch = self._microbatch, (real_examples, [])
        try:
            yield self._microbatch[1]
            self.note(tally)
        finally:
            self._microbatch = outer

    def note(self, tally: Tally) -> None:
        """Tally the values that are new in the lists."""
        weight, added = self._microbatch or (None, [])
        added += (new := self._lists.new_values())
        for key, values in new if self._adapter.reweights else ():
            tally.items.append((key, values, weight))
            if weight is None:
                tally.unweighable.add(key)

    def take(self, tally: Tally) -> Table:
        self.note(tally)
        return tally.take(self._adapter.nan_is_none, self._audit)

    def copy_lists(self) -> None:
        """Call this before the trainer's ``log``, which may empty them."""
        self._copies = self._lists.copies()

    def forget_copies(self) -> None:
        self._copies, self._given = [], {}

    def note_given(self, values: Mapping[str, Any]) -> None:
        """What a log holds that does not come from the lists."""
        self._given = dict(values)

    def keep_for_the_window(self, logs: MutableMapping[str, Any], tally: Tally) -> None:
        """The user's own log has drained the lists. What we have tallied is taken out of it, and logged on schedule."""
        if "loss" not in logs and self._adapter.reweights:  # with a loss it is the log of a loop that we do not know
            for listed in self._in(logs):
                if self._is_the_mean(listed, logs[listed.logged]) and listed.key not in tally.unweighable:
                    self._take_back(logs, listed.logged)

    def merge_into(self, logs: MutableMapping[str, Any], result: Result) -> set[str]:
        """Decide between each value that the trainer has put into ``logs`` and ours. Gives those values' keys."""
        stock = set()
        for listed in self._in(logs):
            key, logged, value = listed.key, listed.logged, logs[listed.logged]
            is_the_mean = self._is_the_mean(listed, value)
            if listed.evaluating != result.evaluating:
                # TRL goes by the model's mode, not by the call. We have this key under the right prefix.
                if is_the_mean and key in result.values.replacing:
                    self._take_back(logs, logged)
                continue
            if logged != result.values.prefix + key:  # TRL says eval_, whatever the call's prefix
                self._take_back(logs, logged)
            for part in result.parts():
                target = part.prefix + key
                if target == logged or target in result.offered or target not in logs:  # else it is the user's
                    logs[target] = _chosen(part, key, value, is_the_mean)
                    stock.add(target)
        return stock

    def _in(self, logs: Mapping[str, Any]) -> list[TrainersList]:
        """The lists for which the trainer has put a value into ``logs``."""
        untouched = {key for key, value in self._given.items() if logs.get(key) is value}
        return [one for one in self._copies if one.logged in logs and one.logged not in untouched]

    def _take_back(self, logs: MutableMapping[str, Any], key: str) -> None:
        if key in self._given:
            logs[key] = self._given[key]
        else:
            del logs[key]

    def _is_the_mean(self, listed: TrainersList, logged: Any) -> bool:
        holds = _reproduces(listed, logged)
        (self._not_means.discard if holds else self._not_means.add)(listed.key)
        return holds


def _chosen(part: SplitValues, key: str, stock: Any, is_the_mean: bool) -> Any:
    if is_the_mean and key in part.replacing and key in part.logs:
        return part.logs[key]
    if key in part.logs:
        part.logs.drop(key)
    return stock


def _reproduces(listed: TrainersList, logged: Any) -> bool:
    """Some trainers leave NaN out of their mean, and log None if nothing is left."""
    values, stock = numbers(listed.values), [math.nan] if logged is None else numbers([logged])
    if values is None or stock is None:
        return False
    known = [value for value in values if value == value]
    if stock[0] != stock[0]:
        return len(known) < len(values) or math.isnan(sum(known))
    if not known:
        return False
    extreme = {"min": min, "max": max}.get(REDUCTIONS.get(listed.key, ""))
    slack = _TOLERANCE * max(map(abs, known))
    readings = [sum(known) / len(known), *([extreme(known)] if extreme else [])]
    return any(stock[0] == reading or abs(stock[0] - reading) <= slack < math.inf for reading in readings)
