"""Guesses what formats 1 and 2 did not write down. No other reader may work out a meaning from a name."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from metricsbus.common.entry import Key
from metricsbus.store import lines
from metricsbus.store.facts import KIND_OF_METHOD, CorrectRule, Ending, Evaluation, Kind, RewardFunction
from metricsbus.store.lines import NumbersLine, ungrouped

EVALUATED_ON_TRAIN = "train_eval"
_SLICE = re.compile(r"(.+)/by_([^/]+)/(.+)")
#: Format 1 has no config, and format 2 names no method for the bundled trainers. Each has a key that only it logs.
_TELLING_KEYS = {"reward": "grpo", "rewards/accuracies": "dpo", "rewards/margins": "kto", "mean_reward": "reward"}
_SAYS_CORRECT = re.compile("correct|accura|(?<![a-z])acc(?![a-z])", re.IGNORECASE)
_PAIR_CELLS = {f"{side}{part}" for side in ("chosen", "rejected") for part in ("", "_reward", "_length", "_score")}
_ROLLOUT_CELLS = {"group", "reward", "advantage", "correct", "finish_reason", "turns", "tool_calls", "tool_errors"}
_OUR_CELLS: dict[Kind, set[str]] = {
    "rollouts": {"completion", "length", *_ROLLOUT_CELLS},
    "pairs": {"margin", "truncated", "same_tokens", *_PAIR_CELLS},
    "unpaired": {"completion", "length", "label", "reward"},
    "supervised": {"completion", "length", "loss"},
    "other": {"completion", "length", "loss", "reward", "correct"},
}


class LogLine(lines.Head):
    """As much of a log as tells what became of the run."""

    log_id: str | None = None
    evaluation: str | None = None
    metrics: dict[str, Any] = {}  # noqa: RUF012  msgspec copies it

    @property
    def is_summary(self) -> bool:
        return "train_runtime" in self.metrics


def method_of(keys: Collection[str]) -> str | None:
    return next((method for key, method in _TELLING_KEYS.items() if key in keys), None)


def kind_of(method: str | None, cells: Collection[str]) -> Kind:
    if method in KIND_OF_METHOD:
        return KIND_OF_METHOD[method]
    if "margin" in cells and "chosen_reward" in cells:
        return "pairs"
    return "rollouts" if "reward" in cells and ("group" in cells or "advantage" in cells) else "other"


def is_our_cell(cell: str, kind: Kind) -> bool:
    """Ours chose their names first, so a column by the name of one that this kind has is that one."""
    shared = cell in ("prompt", "slice", "kl", "entropy")
    return shared or cell in _OUR_CELLS[kind] or (kind == "rollouts" and cell.startswith("rewards/"))


def rewards_of(config: Mapping[str, Any], cells: Iterable[str]) -> dict[str, RewardFunction]:
    names = (cell.removeprefix("rewards/") for cell in cells if cell.startswith("rewards/"))
    weights = dict.fromkeys(names, 1.0) | (config.get("reward_weights") or {})
    return {name: RewardFunction(weight) for name, weight in weights.items()}


def correct_of(config: Mapping[str, Any]) -> CorrectRule:
    """A function that our own guess would not have picked is the user's choice."""
    function = None if config.get("correct") == "reward" else config.get("correct")
    return CorrectRule(function, chosen=function is not None and not _SAYS_CORRECT.search(function))


def evaluations_of(logs: Iterable[LogLine], config: Mapping[str, Any]) -> dict[str, Evaluation]:
    reloads = (config.get("args") or {}).get("load_best_model_at_end")
    found, finished = {}, set()
    for log in logs:
        attempt = lines.attempt_of(log.log_id or "")
        if log.is_summary:
            finished.add(attempt)
        elif log.evaluation is not None:
            model_step = None if reloads and attempt in finished else log.step
            found[log.evaluation] = Evaluation(log.split, log.step, model_step, of_training_set=log.split == "train")
    return found


def ending_of(logs: Iterable[LogLine]) -> Ending:
    """Only a run that reached its end left a trace: the Trainer's summary, after the last training log."""
    ending = Ending("unknown")
    for log in logs:
        if log.is_summary:
            ending = Ending("finished", log.step)
        elif log.split == "train" and "loss" in log.metrics:
            ending = Ending("unknown")
    return ending


def checkpoints_of(folder: Path) -> dict[int, Path]:
    """The record was always in the ``output_dir``, beside them."""
    steps = {path: path.name.removeprefix("checkpoint-") for path in folder.resolve().parent.glob("checkpoint-*")}
    return {int(step): path for path, step in steps.items() if step.isdecimal()}


def keys_of(line: NumbersLine, logged: Collection[str]) -> dict[str, Key]:
    """The line's ``Entry.keys``. Format 1 stored none, so there they are read from the spelling."""
    if line.format > 1:
        return ungrouped(line.keys)
    split = line.split
    own = "" if split == "train" else f"{split}_"
    # A log of eval_b can hold pooled eval values.
    wider = ["eval_", "test_"] if split == "train" else [own[: mark.end()] for mark in re.finditer("_", split)][::-1]
    pooled = next((start for start in wider for key in logged if key.startswith(start) and not key.startswith(own)), "")
    keys = {}
    for key in logged:
        start = next((start for start in (own, *wider) if start and key.startswith(start)), "")
        # With a set named "pass", the pooled eval_pass_at_1 is told by its twin eval_pass_pass_at_1.
        if pooled and start == own and own + key.removeprefix(pooled) in logged:
            start = pooled
        name = key[len(start) :]
        if sliced := _SLICE.fullmatch(name):
            keys[key] = Key(start[:-1] or split, *sliced.groups())
        elif start not in (own, ""):
            keys[key] = Key(start[:-1], name)
    return keys
