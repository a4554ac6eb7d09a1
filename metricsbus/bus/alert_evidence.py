"""From a window's merged statistics to the series that the checks read."""

import math
from collections.abc import Mapping
from typing import Any

from metricsbus.checks.evidence import LOGGED, LOST
from metricsbus.checks.history import Bin, Moments
from metricsbus.checks.recent import CORRECT, PAID
from metricsbus.measures import dpo
from metricsbus.measures.health import AT_STEP, BY_STEP, EARLY_STEPS, HEALTH
from metricsbus.recording.statistics import State
from metricsbus.text.keys import DIAGNOSTIC

States = Mapping[str, State]

_OURS = HEALTH.format("")
#: For each kind of run: the statistic that counts its units, and the series that others feed.
_UNITS = {"rollouts": HEALTH.format("groups"), "pairs": "rewards/chosen"}
_SERIES = {
    "rollouts": {
        "entropy": "entropy",
        "kl": "kl",
        "completions/mean_length": "length",
        "completions/clipped_ratio": "cut",
    },
    "pairs": {
        "rewards/accuracies": "reward",
        "rewards/chosen": "chosen_reward",
        "rewards/rejected": "rejected_reward",
        f"{DIAGNOSTIC}pairs/chosen_below_reference": "chosen_below",
        dpo.MARGIN: "margin",
        dpo.LENGTH_GAP: "length_gap",
        dpo.MARGIN_PLUS_GAP: "margin_plus_gap",
    },
}
#: Their variance is between tokens or completions, and says little of that between prompts.
_MEANS_ONLY = ("entropy", "kl", "length")


def kind_of(states: States) -> str:
    if HEALTH.format("groups") in states:
        return "rollouts"
    return "pairs" if {"rewards/accuracies", "logps/chosen", "rewards/chosen"} <= states.keys() else "other"


def has_reference(states: States) -> bool:
    """Both are recorded only for pairs that have one."""
    return HEALTH.format("reference_gap") in states or f"{DIAGNOSTIC}pairs/chosen_below_reference" in states


def group_size_of(states: States) -> float | None:
    groups = states.get(HEALTH.format("groups"), State())
    return groups.weight / groups.total if groups.total else None


def bins_of(states: States, kind: str, first: int, last: int) -> dict[str, list[Bin]]:
    """For the window of these steps."""
    if kind not in _UNITS or not (units := _units(states.get(_UNITS[kind]), kind)):
        return {}
    names = {name: series for name, series in _SERIES[kind].items() if name in states}
    for name in states:
        if name.startswith(_OURS) and name != _UNITS[kind]:
            names[name] = name.removeprefix(_OURS)
        elif name.startswith(CORRECT):
            names[name] = "right"
        elif name.startswith(PAID):
            names[name] = "paid/" + name.removeprefix(PAID)
    bins = {}
    for name, series in names.items():
        # The weight is in completions, pairs or tokens, so it is scaled to the units that have the value.
        known = (
            states[name].weight / (group_size_of(states) or 1) if series in ("reward", "right", "sides_cut") else units
        )
        whole = _bin(first, last, known, states[name], series)
        if name in BY_STEP and first < min(last, EARLY_STEPS + 1):
            bins[series] = _by_step(states, kind, name, series, whole)
        else:
            bins[series] = [whole]
    return _sound(bins | _derived(states, kind, first, last, units))


def logged_bins(log: Mapping[str, Any], first: int, last: int) -> dict[str, list[Bin]]:
    bins = {}
    for key, series in LOGGED.items():
        if isinstance(value := log.get(key), int | float):
            bins[series] = [Bin(first, last, 1.0, float(value), float(value) * value)]
    return _sound(bins)


def moments_of(states: States, kind: str) -> dict[str, Moments]:
    names = {"rewards/accuracies" if kind == "pairs" else "reward": "reward"}
    names |= {name: "right" for name in states if name.startswith(CORRECT)}
    moments = {}
    for name, series in names.items():
        if kind in _UNITS and (state := states.get(name, State())).weight:
            low, high = (0.0, 1.0) if kind == "pairs" else (state.low, state.high)
            squares = state.spread + state.total * state.total / state.weight
            moments[series] = Moments(state.weight, state.total, squares, low, high)
    return {series: one for series, one in moments.items() if math.isfinite(one.squares)}


def _units(state: State | None, kind: str) -> float:
    return 0.0 if state is None else state.total if kind == "rollouts" else state.weight


def _bin(first: int, last: int, units: float, state: State, series: str) -> Bin:
    if not state.weight:
        return Bin(first, last, 0.0, 0.0, 0.0)
    mean, variance = state.total / state.weight, 0.0 if series in _MEANS_ONLY else state.spread / state.weight
    return Bin(first, last, units, units * mean, units * (mean * mean + variance))


def _by_step(states: States, kind: str, name: str, series: str, whole: Bin) -> list[Bin]:
    """A bin for each early step, and one for the rest of the window."""
    bins, first, last = [], int(whole.first), int(whole.last)
    rest, units_left = states[name], _units(states[_UNITS[kind]], kind)
    weight, total, squares = rest.weight, rest.total, _squares(rest)
    for step in range(first, min(last, EARLY_STEPS) + 1):
        if (state := states.get(AT_STEP.format(step, name))) is not None:
            units = _units(states.get(AT_STEP.format(step, _UNITS[kind])), kind)
            bins.append(_bin(step, step, units, state, series))
            weight, total, squares = weight - state.weight, total - state.total, squares - _squares(state)
            units_left -= units
    if not bins:
        return [whole]
    if last > EARLY_STEPS and weight >= 1:
        rest = State(weight, total, max(squares - total * total / weight, 0.0))
        bins.append(_bin(EARLY_STEPS + 1, last, units_left, rest, series))
    return bins


def _squares(state: State) -> float:
    return state.spread + state.total * state.total / state.weight if state.weight else 0.0


def _derived(states: States, kind: str, first: int, last: int, units: float) -> dict[str, list[Bin]]:
    means = {}
    if kind == "pairs" and "entropy" in states:
        means["length"] = states["entropy"].weight / 2 / units
    for name, state in states.items():
        if name.startswith(_OURS + LOST) and state.weight:
            function = name.removeprefix(_OURS + LOST)
            scored = states.get(f"rewards/{function}/mean")
            unscored = state.total if scored is None else state.weight - scored.weight - scored.nonfinite
            means[f"unscored/{function}"] = unscored / state.weight
    return {series: [Bin(first, last, units, units * mean, units * mean * mean)] for series, mean in means.items()}


def _sound(bins: Mapping[str, list[Bin]]) -> dict[str, list[Bin]]:
    """A checkpoint's JSON can hold no NaN."""
    return {name: [one for one in listed if one.units > 0 and one.squares < math.inf] for name, listed in bins.items()}
