"""Pairs two runs, or two steps of one, by prompt."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from metricsbus.analysis.compare_sides import Score, Side, choose_metric, choose_split
from metricsbus.analysis.rounds import Examples
from metricsbus.analysis.text import counted
from metricsbus.store.run import Run, open_run

#: A run's folder, with or without ``@STEP``; an open run; or one of the two with a step.
Given = str | os.PathLike[str] | Run | tuple[str | os.PathLike[str] | Run, int | None]

_RISK = 0.05
#: The same numbers added in another order may differ by this share.
_ROUNDING = 1e-12
#: These differ between any two runs, and do not change what is learned.
_NAMES_OF_RUNS = {"args.output_dir", "args.run_name", "args.logging_dir", "args.hub_model_id"}


@dataclass(frozen=True)
class Interval:
    """The mean of some prompts' differences. One prompt gives no error and no bounds."""

    prompts: int
    difference: float
    stderr: float | None
    low: float | None
    high: float | None


def interval(differences: Sequence[float], risk: float = _RISK) -> Interval:
    """Student's interval. The prompt is the unit, since its completions are not independent of each other."""
    import numpy as np
    from scipy.special import stdtrit

    count, mean = len(differences), float(np.mean(differences))
    if count < 2:
        return Interval(count, mean, None, None, None)
    stderr = float(np.std(differences, ddof=1) / count**0.5)
    reach = float(stdtrit(count - 1, 1 - risk / 2)) * stderr
    return Interval(count, mean, stderr, mean - reach, mean + reach)


def compare(
    a: Given,
    b: Given,
    *,
    split: str | None = None,
    metric: str | None = None,
    slice_by: str | None = None,
    limit: int = 3,
) -> dict[str, Any]:
    """B minus A, in JSON's types; docs/commands.md lists the fields. ``flipped`` has ``limit`` prompts each way.

    Raises ValueError if the two have no split, metric or prompt in common.
    """
    (examples_a, step_a), (examples_b, step_b) = _open(a), _open(b)
    both = examples_a, examples_b
    split, notes = choose_split(both, split)
    metric = choose_metric(both, metric)
    side_a = Side("A", examples_a, split, step_a, metric, slice_by)
    side_b = Side("B", examples_b, split, step_b, metric, slice_by)
    pairs = _pairs(side_a, side_b)
    differences = {prompt: _difference(*pair) for prompt, pair in pairs.items()}
    gains = {prompt: -value if metric == "loss" else value for prompt, value in differences.items()}
    overall = interval(list(differences.values()))
    config = _config_differences(examples_a.run.config, examples_b.run.config)
    return {
        "metric": metric,
        "split": split,
        **asdict(overall),
        "better": sum(gain > 0 for gain in gains.values()),
        "worse": sum(gain < 0 for gain in gains.values()),
        "a": side_a.summary(pairs.keys()),
        "b": side_b.summary(pairs.keys()),
        "slices": _slices(pairs, differences),
        "flipped": _flipped(side_a, side_b, gains, limit),
        "config": config,
        "notes": [*notes, *_cautions(metric, overall, config), *side_a.gaps(), *side_b.gaps()],
    }


def _open(given: Given) -> tuple[Examples, int | None]:
    run, step = given if isinstance(given, tuple) else (given, None)
    if isinstance(run, Run):
        return Examples(run), step
    path, at, ending = os.fspath(run).rpartition("@")
    if step is None and at and ending.isdecimal() and not Path(run).expanduser().exists():
        run, step = path, int(ending)
    return Examples(open_run(run)), step


def _pairs(a: Side, b: Side) -> dict[str, tuple[Score, Score]]:
    pairs = {prompt: (score, b.scores[prompt]) for prompt, score in a.scores.items() if prompt in b.scores}
    if a.examples.run.folder.samefile(b.examples.run.folder) and a.step != b.step:
        # A training prompt that did not come up between the two steps would be compared with itself.
        pairs = {prompt: pair for prompt, pair in pairs.items() if pair[0].step != pair[1].step}
    if not pairs:
        raise ValueError(
            f"A and B have no prompts in common in {a.split}: A has {counted(len(a.scores), 'prompt')} at step "
            f"{a.step} and B has {len(b.scores):,} at step {b.step}. Prompts match only if their content is the same, "
            "system prompt included, and in training only if they came up on both sides."
        )
    return pairs


def _difference(a: Score, b: Score) -> float:
    return b.value - a.value if abs(b.value - a.value) > _ROUNDING * max(abs(a.value), abs(b.value), 1e-3) else 0.0


def _slices(pairs: Mapping[str, tuple[Score, Score]], differences: Mapping[str, float]) -> list[dict[str, Any]]:
    """Largest change first. The risk is shared among the slices, or one in twenty would seem to move by chance."""
    by_label = defaultdict(list)
    for prompt, (a, b) in pairs.items():
        if (label := b.label if a.label is None else a.label) is not None:
            by_label[label].append(differences[prompt])
    slices = [
        {"slice": label, **asdict(interval(values)), "moved": _moved(values, _RISK / len(by_label))}
        for label, values in by_label.items()
    ]
    return sorted(slices, key=lambda row: (not row["moved"], -abs(row["difference"]), row["slice"]))


def _moved(differences: Sequence[float], risk: float) -> bool:
    # A few prompts that change alike give a narrow interval, though as many coins would often fall alike too.
    if 2 * 0.5 ** sum(value != 0 for value in differences) > risk:
        return False
    found = interval(differences, risk)
    return found.low is not None and found.high is not None and not found.low <= 0 <= found.high


def _flipped(a: Side, b: Side, gains: Mapping[str, float], limit: int) -> list[dict[str, Any]]:
    """The largest gains, then the largest losses, each with the two answers that show it best."""
    ranked = sorted(gains, key=lambda prompt: (-abs(gains[prompt]), prompt))
    better, worse = [p for p in ranked if gains[p] > 0][:limit], [p for p in ranked if gains[p] < 0][:limit]
    rose = {prompt: b.scores[prompt].value > a.scores[prompt].value for prompt in better + worse}
    shown_a = a.answers({prompt: not up for prompt, up in rose.items()})
    shown_b = b.answers(rose)
    return [
        {
            "prompt_id": prompt,
            "prompt": shown_a[prompt].prompt or shown_b[prompt].prompt,
            "better": gains[prompt] > 0,
            "a": {"value": a.scores[prompt].value, "answer": shown_a[prompt].text},
            "b": {"value": b.scores[prompt].value, "answer": shown_b[prompt].text},
        }
        for prompt in rose
    ]


def _config_differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[dict[str, Any]]:
    flat_a, flat_b = dict(_flatten(a)), dict(_flatten(b))
    keys = sorted((flat_a.keys() | flat_b.keys()) - _NAMES_OF_RUNS)
    return [
        {"key": key, "a": flat_a.get(key), "b": flat_b.get(key)} for key in keys if flat_a.get(key) != flat_b.get(key)
    ]


def _flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _cautions(metric: str, overall: Interval, config: Sequence[Mapping[str, Any]]) -> list[str]:
    notes = ["The interval is over prompts. It leaves out the variance between training seeds."]
    if overall.stderr is None:
        notes.append("One prompt is too few for an interval.")
    elif overall.stderr <= max(_ROUNDING, 1e-6 * abs(overall.difference)):  # rewards come as float32
        notes.append("Every prompt changed by the same amount, so the interval has no width and is too sure.")
    elif overall.prompts < 20:
        notes.append("With fewer than 20 prompts the interval is rough.")
    changed = {row["key"].split(".")[0] for row in config}
    if metric == "reward" and "reward_weights" in changed:
        notes.append("The runs add up their rewards differently. To compare one reward, name it with --metric.")
    if metric == "correct" and "correct" in changed:
        notes.append("The runs decide what is right by different rewards.")
    return notes
