"""Sentences on a comparison. A warning says that its headline may mislead; a note says what it covers."""

from collections.abc import Mapping, Sequence
from typing import Any

from metricsbus.analysis.compare.intervals import ROUNDING, Interval
from metricsbus.analysis.compare.scores import RunScores, Side
from metricsbus.analysis.compare.settings import repeated_seeds, why_incomparable, within_side
from metricsbus.analysis.text import counted, excerpt, number

FEWEST_SEEDS = 3

Row = Mapping[str, Any]


def comparability_warnings(runs: Sequence[RunScores], metric: str, rows: Sequence[Row]) -> list[str]:
    reasons = why_incomparable(runs, metric)
    if not reasons:
        return []
    what = "totals" if metric == "reward" else f"values of {metric}"
    sentences = [*reasons, f"So the {what} are not comparable."]
    if sound := [row["metric"].removeprefix("rewards/") for row in rows if row["comparable"]]:
        sentences.append(f"Compare these instead: {', '.join(sound)}.")
    return [" ".join(sentences)]


def rescoring_warnings(runs: Sequence[RunScores]) -> list[str]:
    """Two runs that were rescored alike are a fair comparison of their models."""
    rescored = [scores for scores in runs if "rescored_from" in scores.run.config]
    if len(rescored) == len(runs):
        return []
    return [
        f"{scores.name} was not trained with its rewards: it is {scores.run.config['rescored_from']}, rescored."
        for scores in rescored
    ]


def gaming_warnings(rows: Sequence[Row]) -> list[str]:
    """Where the total does not point to the side that is right more often."""
    by_metric = {row["metric"]: row for row in rows}
    correct = by_metric.get("correct")
    if "reward" not in by_metric:
        return []
    if not (sign := _sign(by_metric["reward"])):
        if correct is None or not correct["comparable"] or not _sign(correct):
            return []
        worse, better = "AB" if _sign(correct) > 0 else "BA"
        return [f"The total hides that {worse} is right less often than {better}: {_shares(correct, worse, better)}."]
    winner, loser = "BA" if sign > 0 else "AB"
    functions = [row for row in rows if row["metric"].startswith("rewards/") and row["comparable"]]
    higher, lower = (
        ", ".join(row["metric"].removeprefix("rewards/") for row in functions if _sign(row) == way)
        for way in (sign, -sign)
    )
    if correct is None or not correct["comparable"]:
        return [f"{winner} has the higher total, but scores lower than {loser} on {lower}."] if lower else []
    if _sign(correct) == sign:
        return []
    how = "is right less often" if _sign(correct) else "is not clearly right more often"
    source = f" It scores higher on {higher}." if higher else ""
    return [f"{winner} has the higher total, but {how} than {loser}: {_shares(correct, winner, loser)}.{source}"]


def _shares(correct: Row, *sides: str) -> str:
    return " against ".join(number(correct[side.lower()]) for side in sides)


def _sign(row: Row) -> int:
    return 0 if row["low"] is None else (row["low"] > 0) - (row["high"] < 0)


def seed_warnings(a: Side, b: Side) -> list[str]:
    if len(a) == len(b) == 1:
        return []
    warnings = []
    if min(len(a), len(b)) < FEWEST_SEEDS:
        warnings.append(
            f"Too few seeds to tell the settings apart: A has {counted(len(a), 'run')} and B has {len(b)}, "
            f"and it takes {FEWEST_SEEDS} a side."
        )
    for name, side in (("A", a), ("B", b)):
        if keys := [row["key"] for row in within_side(side)]:
            warnings.append(f"The runs of {name} differ in more than their seed: {excerpt(', '.join(keys), 200)}.")
        if seeds := repeated_seeds(side):
            warnings.append(
                f"Runs of {name} share the seed {', '.join(map(str, seeds))}. "
                "If they repeat each other, the interval is too narrow."
            )
    return warnings


def interval_notes(a: Side, b: Side, overall: Interval) -> list[str]:
    if len(a) == len(b) == 1:
        notes = ["The interval is over prompts. It leaves out the variance between training seeds."]
    elif len(a) == 1 or len(b) == 1:
        single, seeded = "AB" if len(a) == 1 else "BA"
        notes = [f"The interval is over prompts and {seeded}'s seeds. It leaves out the variance between {single}'s."]
    else:
        notes = ["The interval is over both prompts and training seeds."]
    if overall.stderr is None:
        notes.append("One prompt is too few for an interval.")
    elif overall.stderr <= max(ROUNDING, 1e-6 * abs(overall.difference)):  # rewards come as float32
        notes.append("Every prompt changed by the same amount, so the interval has no width and is too sure.")
    elif overall.prompts < 20:
        notes.append("With fewer than 20 prompts the interval is rough.")
    return notes


def record_notes(runs: Sequence[RunScores], metric: str) -> list[str]:
    notes = []
    if metric == "accuracy" and any(scores.ties for scores in runs):
        notes.append(
            "A margin of 0, as before the first update, is a tie. It counts as half right, unlike in the logs."
        )
    rewarded = [scores for scores in runs if scores.run.rewards]
    unknown = [scores.name for scores in rewarded if not any(one.fingerprint for one in scores.run.rewards.values())]
    if unknown and len({scores.run.folder.resolve() for scores in runs}) > 1:
        notes.append(
            f"Whether the reward functions' code is the same cannot be told: {', '.join(unknown)} did not record it."
        )
    if rewarded and not all(scores.examples.right_is_defined for scores in runs):
        notes.append(
            "Nothing defines a right answer here, so "
            + ("correct is only a guess." if metric == "correct" else "correctness is not compared.")
        )
    for scores in runs:
        evaluation = scores.evaluation
        if evaluation is not None and evaluation.model_step is None:
            notes.append(f"{scores.name}: it is not known which checkpoint was evaluated at step {evaluation.step}.")
        elif evaluation is not None and evaluation.model_step != evaluation.step:
            notes.append(
                f"{scores.name}: this evaluation was made after step {evaluation.step}, "
                f"of the reloaded checkpoint of step {evaluation.model_step}."
            )
        notes += [f"{scores.name}: {sentence}" for sentence in scores.run.gaps()]
    return notes
