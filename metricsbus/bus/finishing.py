"""From a window's merged table to its logged values and its alerts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from metricsbus.bus.phase import STEP_LOSS
from metricsbus.bus.result import Part
from metricsbus.bus.self_check import SelfCheck
from metricsbus.bus.trainer_values import add_reweighted
from metricsbus.collector import Setup
from metricsbus.measures import timing
from metricsbus.measures.alert_rules import UNLOGGED
from metricsbus.measures.declared import finish
from metricsbus.observations.correct import Correct, deciding_function
from metricsbus.observations.timing import Timing
from metricsbus.recording.logs import Logs
from metricsbus.recording.samples import Row, highest_kl
from metricsbus.recording.statistics import Table

#: The training loss is among the Trainer's own keys because the optimizer saw that one.
_TRAINERS_OWN = ("epoch", "step", "grad_norm", "learning_rate")


def values_of(split: str, evaluating: bool, table: Table, setup: Setup, check: SelfCheck, not_means: set[str]) -> Part:
    table = check.trusted(table)
    logs, step_loss = finish(table, setup.diagnostics, setup.notices), table.state(STEP_LOSS)
    logs.drop(*check.distrusted - table.reductions.keys())  # those that are worked out after the merge
    if not evaluating:
        for key in logs.keys() & set(_TRAINERS_OWN):
            setup.notices.warn(f"taken/{key}", f"{key!r} is the Trainer's own key; record yours under another.")
        logs.drop("loss", *_TRAINERS_OWN)
    if "loss" not in logs:
        if evaluating and STEP_LOSS in table.reductions:
            logs.put("loss", step_loss.value("mean"), step_loss.weight, exact=False)
        if step_loss.nonfinite and "nonfinite/loss" not in logs:
            logs.put("nonfinite/loss", step_loss.nonfinite, step_loss.nonfinite + step_loss.weight)
    replacing = add_reweighted(logs, table, not_means)
    if setup.ranks.cuts_sequences:
        logs.reweighted.update(logs)
    return Part(split, f"{split}_" if evaluating else "", logs, replacing)


def add_time(logs: Logs, by_rank: Mapping[int, Timing], diagnostics: frozenset[str]) -> None:
    timings = list(by_rank.values())
    found = [(timing.throughput(timings), sum(own.tokens for own in timings))] if "throughput" in diagnostics else []
    found += [(timing.step_time(by_rank), timings[0].steps)] if "time" in diagnostics else []
    for values, count in found:
        for key, value in values.items():
            if key not in logs:
                logs.put(key, value, count)


def watched(logs: Logs, table: Table) -> dict[str, float]:
    """What the alerts read: the logged values, and some that are kept for them alone."""
    means = {name: state.value("mean") for (name, _, _), state in table.by_name().items() if name.startswith(UNLOGGED)}
    return {**logs, **{name: mean for name, mean in means.items() if mean is not None}}


def row_with_highest_kl(rows: Sequence[Row]) -> dict[str, Any] | None:
    row = highest_kl(rows) if rows else None
    if row is None or math.isnan(row.candidate.kl) or not row.origin:
        return None
    return {**row.cells, **row.origin, "kl": row.candidate.kl}


def rule_for_right(correct: Correct, functions: Mapping[str, Any]) -> tuple[str | None, str | None]:
    """The reward function that says what is right, and what to tell a user who has not chosen."""
    deciding = deciding_function(correct, functions)
    if correct is not None or len(functions) < 2:
        return deciding, None
    what = "its total reward" if deciding is None else f"its reward from {deciding!r}"
    return deciding, (
        f"a completion counts as right, in pass_at_k and groups/*, when {what} is above 0. "
        f"To choose, pass MetricsBus(correct=...) with a function, or one of {', '.join(map(repr, functions))}."
    )
