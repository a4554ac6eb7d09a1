"""What the new rewards change: in the groups, in single completions, and in what the other commands find."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from metricsbus.analysis.explain import explain
from metricsbus.analysis.rescore.advantages import AdvantageRule, ranks_in_groups
from metricsbus.analysis.rescore.rollouts import StoredRollouts, starts_of
from metricsbus.analysis.rescore.writing import Scoring
from metricsbus.analysis.text import distinct_excerpts
from metricsbus.reader import Examples

Found = Mapping[str, Any]

#: A smaller change of advantage is only rounding.
_SMALLEST_CHANGE = 1e-4
#: The columns of a prompt's excerpt, and how many more prompts are read to find the template that it leaves out.
_EXCERPT, _OTHER_PROMPTS = 100, 8


def group_changes(rollouts: StoredRollouts, rule: AdvantageRule, old: Scoring, new: Scoring) -> dict[str, Any]:
    """Counts over all groups, and under ``splits`` for each split. A group has a signal if its rewards differ."""
    ranks = [ranks_in_groups(rule.ranked_by(one.scores, rollouts), rollouts.group) for one in (old, new)]
    had, has = (rollouts.any_in_group(one > 0) for one in ranks)
    flags = {
        "groups": np.ones(len(rollouts), dtype=bool),
        "ranked_differently": rollouts.any_in_group(ranks[0] != ranks[1]) & (had | has),
        "gained_signal": has & ~had,
        "lost_signal": had & ~has,
        "without_signal": ~has,
    }
    firsts, totals = starts_of(rollouts.group), (old.scores.totals(), new.scores.totals())

    def counts(rows: np.ndarray) -> dict[str, Any]:
        found = {name: int((values & rows)[firsts].sum()) for name, values in flags.items()}
        return {
            "completions": int(rows.sum()),
            **found,
            "before": _mean(totals[0][rows]),
            "after": _mean(totals[1][rows]),
        }

    splits = sorted(rollouts.table["split"].unique().to_pylist(), key=lambda split: (split != "train", split))
    return counts(flags["groups"]) | {
        "splits": [{"split": split, **counts(rollouts.in_split(split))} for split in splits]
    }


def reward_changes(old: Scoring, new: Scoring, called: Sequence[str]) -> list[dict[str, Any]]:
    """Each reward's weight and unweighted mean, before and after."""

    def described(scoring: Scoring, name: str) -> dict[str, Any] | None:
        if name not in scoring.functions:
            return None
        values = scoring.scores.values[name]
        return {"weight": scoring.scores.weights[name], "mean": _mean(values), "missing": int(np.isnan(values).sum())}

    return [
        {"name": name, "called": name in called, "before": described(old, name), "after": described(new, name)}
        for name in dict.fromkeys([*new.functions, *old.functions])
    ]


def largest_changes(
    examples: Examples, rollouts: StoredRollouts, old: Scoring, new: Scoring, limit: int
) -> dict[str, Any]:
    """The completions whose advantage rises most and falls most, from different groups; of training, if it is there."""
    change = new.advantages - old.advantages
    if (in_training := rollouts.in_split("train")).any():
        change = np.where(in_training, change, 0)

    def largest(gains: np.ndarray) -> list[int]:
        rows = np.flatnonzero(gains > _SMALLEST_CHANGE)
        rows = rows[np.argsort(-gains[rows], kind="stable")]
        return rows[np.sort(np.unique(rollouts.group[rows], return_index=True)[1])[:limit]].tolist()

    gains, losses = largest(change), largest(-change)
    others = np.linspace(0, len(rollouts) - 1, _OTHER_PROMPTS).astype(int).tolist()
    rows = (
        rollouts.table.select(["example_id", "split", "step", "prompt_id"]).take([*gains, *losses, *others]).to_pylist()
    )
    texts = examples.texts(["prompt", "completion"], {row["example_id"] for row in rows})
    excerpts = distinct_excerpts([texts[row["example_id"]]["prompt"] or "" for row in rows], _EXCERPT)
    sides = {"before": (old.scores.totals(), old.advantages), "after": (new.scores.totals(), new.advantages)}
    described = [
        row
        | texts[row["example_id"]]
        | {"excerpt": excerpt or None}
        | {
            name: {"reward": _mean(totals[[n]]), "advantage": float(advantages[n])}
            for name, (totals, advantages) in sides.items()
        }
        for n, row, excerpt in zip([*gains, *losses], rows, excerpts, strict=False)
    ]
    return {"gains": described[: len(gains)], "losses": described[len(gains) :]}


def verdict_changes(before: Path, after: Path) -> dict[str, Any]:
    """What ``explain`` and ``check`` find in two runs of the same completions."""
    explained = [explain(before), explain(after)]
    checked = [found["check"] for found in explained]
    problems = _sorted_out(_problems(checked[0]), _problems(checked[1]), lambda a, b: a["name"] == b["name"])
    # A problem that could not be looked for is not gone.
    skipped = {one["name"] for one in checked[1]["skipped"]}
    problems["unchecked"] = [one for one in problems["gone"] if one["name"] in skipped]
    problems["gone"] = [one for one in problems["gone"] if one["name"] not in skipped]
    shares = [(found["wrong_over_right"] or {}).get("share") for found in explained]
    return {
        "findings": _sorted_out(_findings(explained[0]), _findings(explained[1]), _are_one_pattern),
        "enough_for_findings": all((found["searched"] or {}).get("enough") for found in explained),
        "problems": problems,
        "wrong_over_right": dict(zip(("before", "after"), shares, strict=True)),
    }


def _findings(explained: Found) -> list[dict[str, Any]]:
    """The patterns that are paid for, in the whole run or in one slice."""
    listed = (*explained["patterns"], *explained["slice_patterns"])
    return [{name: one.get(name) for name in ("pattern", "kind", "phrase", "reward", "slice")} for one in listed]


def _problems(verdict: Found) -> list[dict[str, Any]]:
    """With their symptoms, since one of those stands alone once its cause is gone."""
    listed = (one for problem in verdict["problems"] for one in (problem, *problem["symptoms"]))
    return [{name: one[name] for name in ("name", "step", "message")} for one in listed]


def _sorted_out(
    old: Sequence[Found], new: Sequence[Found], same: Callable[[Found, Found], bool]
) -> dict[str, list[Found]]:
    return {
        "gone": [one for one in old if not any(same(one, other) for other in new)],
        "new": [one for one in new if not any(same(other, one) for other in old)],
        "remaining": [one for one in new if any(same(other, one) for other in old)],
    }


def _are_one_pattern(a: Found, b: Found) -> bool:
    """A phrase may be found with a word more or less, and under a function of another name."""
    if a["phrase"] and b["phrase"]:
        return f" {a['phrase']} " in f" {b['phrase']} " or f" {b['phrase']} " in f" {a['phrase']} "
    return a["pattern"] == b["pattern"]


def _mean(values: np.ndarray) -> float | None:
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else None
