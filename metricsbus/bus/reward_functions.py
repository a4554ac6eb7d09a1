"""Finds a trainer's reward functions."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

from metricsbus.common.reward_columns import named_columns
from metricsbus.core.rewards import Rewards
from metricsbus.text import keys


class TrainerReward(NamedTuple):
    #: None if it is no function, such as an environment's own reward.
    function: Any
    weight: float
    #: The dataset columns that it names.
    columns: tuple[str, ...]


def reward_functions(trainer: Any) -> dict[str, TrainerReward]:
    """By the names that their values are logged under. Empty for a trainer that has none, or keeps them elsewhere."""
    known = _column_names(trainer)
    found = {}
    for name, (function, weight) in _weighted(trainer).items():
        columns = () if function is None else named_columns(function)
        found[name] = TrainerReward(function, weight, tuple(x for x in columns if known is None or x in known))
    return found


def is_asynchronous(trainer: Any) -> bool:
    """Whether another process scores its rollouts, so that only their totals reach us."""
    return hasattr(trainer, "rollout_worker")


def _weighted(trainer: Any) -> Mapping[str, tuple[Any, float]]:
    for value in vars(trainer).values():
        if isinstance(value, Rewards):
            return value.named
    try:
        if is_asynchronous(trainer):
            functions = trainer.rollout_worker._loop_kwargs.get("reward_funcs") or ()  # noqa: SLF001
            names = keys.distinct([getattr(getattr(x, "func", x), "__name__", type(x).__name__) for x in functions])
            return {name: (function, 1.0) for name, function in zip(names, functions, strict=True)}
        names = keys.distinct(trainer.reward_func_names)
        weights = [float(weight) for weight in trainer.reward_weights]
        return dict(zip(names, zip_longest(trainer.reward_funcs, weights), strict=False))
    except (AttributeError, TypeError, ValueError):
        return {}


def _column_names(trainer: Any) -> set[str] | None:
    """Those of all its datasets. None if one of them does not say."""
    evals = trainer.eval_dataset
    datasets = [trainer.train_dataset, *(evals.values() if isinstance(evals, Mapping) else [evals])]
    listed = [_columns_of(dataset) for dataset in datasets if dataset is not None]
    return None if not listed or None in listed else {name for names in listed for name in names or ()}


def _columns_of(dataset: Any) -> list[str] | None:
    if type(dataset) is list and dataset and isinstance(dataset[0], Mapping):
        return list(dataset[0])
    return names if isinstance(names := getattr(dataset, "column_names", None), list) else None
