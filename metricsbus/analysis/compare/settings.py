"""How the runs were set up differently, and which of their numbers that makes incomparable."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from metricsbus.analysis.compare.scores import RunScores, Side
from metricsbus.reader import Run

#: These differ between any two runs, and do not change what is learned.
_NAMES_OF_RUNS = {"args.output_dir", "args.run_name", "args.logging_dir", "args.hub_model_id"}
_SEEDS = {"args.seed", "args.data_seed"}
#: Two jobs of one setting may differ in these too.
_OF_THE_JOB = {
    *("args.resume_from_checkpoint", "args.local_rank", "args.report_to", "args.disable_tqdm", "keep"),
    *("args.vllm_server_base_url", "args.vllm_server_host", "args.vllm_server_port", "args.vllm_group_port"),
}


def between_sides(a: Side, b: Side) -> list[dict[str, Any]]:
    """A setting that varies within a side has the list of that side's values."""
    settings_a, settings_b = [_settings(scores) for scores in a], [_settings(scores) for scores in b]
    skipped = _SEEDS if len(a) + len(b) > 2 else set()
    rows = []
    for key in _differing([*settings_a, *settings_b]):
        values_a, values_b = (_distinct(one.get(key) for one in side) for side in (settings_a, settings_b))
        if key not in skipped and values_a != values_b:
            value_a, value_b = (values[0] if len(values) == 1 else values for values in (values_a, values_b))
            rows.append({"key": key, "a": value_a, "b": value_b})
    return rows


def within_side(side: Side) -> list[dict[str, Any]]:
    """What a side's runs differ in besides their seed, with each run's value."""
    settings = [_settings(scores) | {"step": scores.step} for scores in side]
    keys = [key for key in _differing(settings) if key not in _SEEDS | _OF_THE_JOB]
    return [{"key": key, "values": [one.get(key) for one in settings]} for key in keys]


def setting_of(run: Run) -> dict[str, Any]:
    """What two runs share if they differ only in their seed."""
    setting = _run_settings(run) | {"rescored_from": "rescored_from" in run.config}
    return {key: value for key, value in setting.items() if key not in _NAMES_OF_RUNS | _SEEDS | _OF_THE_JOB}


def repeated_seeds(side: Side) -> list[int]:
    seeds = [(scores.seed, _settings(scores).get("args.data_seed")) for scores in side]
    return sorted({pair[0] for pair in seeds if pair[0] is not None and seeds.count(pair) > 1})


def why_incomparable(runs: Sequence[RunScores], metric: str) -> list[str]:
    """Sentences on why ``metric`` may not measure the same thing in all of the runs."""
    reasons = []
    if _known_to_differ(scores.dataset.fingerprint for scores in runs):
        reasons.append(f"The runs have different {'training' if runs[0].split == 'train' else 'eval'} sets.")
    if any(scores.run.kind != "rollouts" for scores in runs):
        return reasons
    rewards = [scores.run.rewards for scores in runs]
    deciding = {scores.run.correct.function for scores in runs}
    used = []
    if metric == "correct" and len(deciding) > 1:
        reasons.append("The runs decide what is right by different rewards.")
    elif metric == "correct" and (function := next(iter(deciding))) is not None:
        used = [function]
    elif metric == "correct" and all(scores.run.correct.chosen for scores in runs):
        used = list(rewards[0])  # the user's own rule may look at any of them
    elif metric in ("reward", "correct"):
        weights = [{name: one.weight for name, one in functions.items() if one.weight} for functions in rewards]
        if len(_distinct(weights)) > 1:
            reasons.append("The runs add up their rewards differently.")
        used = list(weights[0])
    elif metric.startswith("rewards/"):
        used = [metric.removeprefix("rewards/")]
    for name in used:
        if _known_to_differ(functions[name].fingerprint for functions in rewards if name in functions):
            reasons.append(f"The code of the reward function {name} differs between the runs.")
    return reasons


def _known_to_differ(fingerprints: Iterable[str | None]) -> bool:
    return len(set(fingerprints) - {None}) > 1


def _settings(scores: RunScores) -> dict[str, Any]:
    return _run_settings(scores.run) | {f"dataset.{scores.split}": scores.dataset.fingerprint}


def _run_settings(run: Run) -> dict[str, Any]:
    fingerprints = {f"reward_code.{name}": function.fingerprint for name, function in run.rewards.items()}
    return dict(_flatten(run.config)) | fingerprints | {"dataset.train": run.training_set.fingerprint}


def _differing(settings: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for key in sorted(set().union(*settings) - _NAMES_OF_RUNS):
        values = _distinct(one.get(key) for one in settings)
        if key.startswith(("reward_code.", "dataset.")):  # an older run has no fingerprints, which is no difference
            values = [value for value in values if value is not None]
        if len(values) > 1:
            yield key


def _distinct(values: Iterable[Any]) -> list[Any]:
    """Settings may be lists, which cannot go in a set."""
    found: list[Any] = []
    for value in values:
        if value not in found:
            found.append(value)
    return found


def _flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
