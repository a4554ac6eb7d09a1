"""A reward function gives None or NaN for a real share of the completions.

A function that is meant for one source skips whole prompts, the same ones every time, and leaves them to another.
That is no problem.
"""

import numpy as np

from metricsbus.checks.evidence import LOST, Evidence
from metricsbus.checks.problem import CannotCheck, Check, Problem, Remark, Threshold
from metricsbus.checks.recent import UNREWARDED, Log, RecentLogs
from metricsbus.checks.series import HighStretch, Series, high_stretch
from metricsbus.checks.stored import literal

_USUAL, _LEAST = 0.02, 0.08
_ADVICE = "checking the reward functions, and any service that they call"
#: A function that has scored none of this many prompts is hardly meant for a source among them.
_MANY_PROMPTS = 64
#: A column with more values than this does not name a source.
_SOURCES = 16


def find(evidence: Evidence) -> Problem | Remark | None:
    lost, unscored = evidence.named(LOST), evidence.named("unscored/")
    if not lost:
        raise CannotCheck("The run has no record of what each reward function gave.")
    found = []
    for name, shares in lost.items():
        stretch = _outage(evidence, unscored[name]) or high_stretch(shares, _USUAL, _LEAST, evidence.setting.group_size)
        if stretch is not None:
            found.append((name, stretch))
    if not found:
        idle = [name for name, shares in unscored.items() if shares.mean == 1]
        return Remark(f"{', '.join(map(repr, idle))} has scored no completion so far.") if idle else None
    name, stretch = max(found, key=lambda item: item[1].share)
    share = unscored[name].between(stretch.step, stretch.until).mean
    finding = f"{name!r} gives None or NaN for {share:.0%} of the completions"
    if others := [other for other, _ in found if other != name]:
        finding += f", and {', '.join(map(repr, others))} failed too"
    elif len(lost) > 1:
        finding += ", which then compete in their groups without that reward"
    explains = {"no_signal", "no_gradient", "answer_unpaid"}
    if share > 0.8:
        explains |= {"reward_constant", "not_moving"}
    if stretch.before is not None:
        explains |= {"reward_drop", "correct_falling", "eval_falling"}
    is_missing = "false" if evidence.stored is None else f"{literal(evidence.stored.functions[name])} IS NULL"
    return Problem(
        "rewards_missing",
        stretch.step,
        finding,
        f"calling {name!r} on such a completion, and check any service that it calls for errors and time-outs",
        {"function": name, "share": share},
        evidence.examples(is_missing, stretch.step, stretch.until),
        stretch.until,
        explains=explains,
    )


def _outage(evidence: Evidence, unscored: Series) -> HighStretch | None:
    """A function that stops scoring new prompts, where another source cannot be the reason."""
    stored = evidence.stored
    has_sources = stored is not None and len(np.unique(stored.units["slice"])) > 1
    if unscored.mean == 1:
        is_sure = unscored.units >= _MANY_PROMPTS and not has_sources
        return HighStretch(int(unscored.first[0]), None, 1.0, None) if is_sure else None
    stretch = high_stretch(unscored, _USUAL, 0.5)
    if stretch is None or (stretch.before is None and stretch.until is None):
        return None
    if evidence.arg("shuffle_dataset"):
        return stretch
    # In a dataset's own order, one source may follow another.
    if stored is None or stretch.before is None or stretch.before >= _LEAST or _source_changes(evidence, stretch):
        return None
    return stretch


def _source_changes(evidence: Evidence, stretch: HighStretch) -> bool:
    """Whether another function takes over in the stretch, or a column with a few values has new ones in it."""
    for unscored in evidence.named("unscored/").values():
        if unscored.between(0, stretch.step - 1).mean - unscored.between(stretch.step, stretch.until).mean > 0.3:
            return True
    examples = evidence.need_examples().examples
    for cell in [cell for cell, column in examples.columns.items() if column.role != "ours" or cell == "slice"]:
        values = examples.rows(f"""
            SELECT min(step) AS first FROM examples
            WHERE split = 'train' AND step <= {stretch.until or evidence.step}
            GROUP BY {examples.identity(cell)} LIMIT {_SOURCES + 1}
        """)
        if len(values) <= _SOURCES and any(abs(value["first"] - stretch.step) <= 1 for value in values):
            return True
    return False


def _all_missing(_: RecentLogs, log: Log, share: float) -> str | None:
    if log.get(UNREWARDED, 0.0) > share:
        return f"every reward was None or NaN in {log[UNREWARDED]:.0%} of the rollouts since the last log"
    return None


CHECK = Check(
    "rewards_missing",
    find,
    ("rollouts",),
    threshold=Threshold("rewards_missing", 0.1, _all_missing, _ADVICE, needs_support=False),
)
