"""From a window's merged table to its logged values and its alerts."""

from collections.abc import Mapping

from metricsbus.bus.phase import STEP_LOSS
from metricsbus.bus.result import SplitValues
from metricsbus.bus.self_check import SelfCheck
from metricsbus.bus.trainer_values import add_reweighted
from metricsbus.collecting.collector import Setup
from metricsbus.measures import timing
from metricsbus.measures.declared import finish
from metricsbus.measures.work import FILLER_IN_LOSS
from metricsbus.observations.timing import Timing
from metricsbus.recording.logs import Logs
from metricsbus.recording.statistics import Table

#: The training loss is among the Trainer's own keys because the optimizer saw that one.
_TRAINER_KEYS = ("epoch", "step", "grad_norm", "learning_rate")


def values_of(
    split: str, evaluating: bool, table: Table, setup: Setup, check: SelfCheck, not_means: set[str]
) -> SplitValues:
    table = check.trusted(table)
    logs, step_loss = finish(table, setup.diagnostics, setup.notices), table.state(STEP_LOSS)
    if "nonfinite/loss" in logs and "nonfinite/loss" not in table.reductions:
        logs.nonfinite["loss"] = logs["nonfinite/loss"]  # a value of its own, worked out after the merge
    logs.drop(*check.distrusted - table.reductions.keys())  # those that are worked out after the merge
    if not evaluating:
        for key in logs.keys() & set(_TRAINER_KEYS):
            setup.notices.warn(f"taken/{key}", f"{key!r} is the Trainer's own key; record yours under another.")
        logs.drop("loss", *_TRAINER_KEYS)
    if "loss" not in logs:
        if evaluating and STEP_LOSS in table.reductions:
            logs.put("loss", step_loss.value("mean"), step_loss.weight, exact=False)
        if step_loss.nonfinite and "nonfinite/loss" not in logs:
            logs.put_nonfinite("loss", step_loss.nonfinite, step_loss.nonfinite + step_loss.weight)
    elif table.state(FILLER_IN_LOSS).total:
        logs.reweighted.add("loss")
    replacing = add_reweighted(logs, table, not_means)
    if setup.ranks.cuts_sequences:
        logs.reweighted.update(logs)
    return SplitValues(split, f"{split}_" if evaluating else "", logs, replacing)


def add_time(logs: Logs, by_rank: Mapping[int, Timing], diagnostics: frozenset[str]) -> None:
    timings = list(by_rank.values())
    found = []
    if "throughput" in diagnostics:
        found.append((timing.throughput(timings), sum(rank.tokens for rank in timings)))
    if "time" in diagnostics:
        found.append((timing.step_time(by_rank), timings[0].steps))
    for values, count in found:
        for key, value in values.items():
            if key not in logs:
                logs.put(key, value, count)
