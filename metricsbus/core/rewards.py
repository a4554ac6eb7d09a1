"""Reward functions and reward models, called as TRL calls them."""

import asyncio
import copy
import functools
import inspect
import math
import threading
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from metricsbus.collecting.recorder import current, current_collector
from metricsbus.common.reward_columns import named_columns
from metricsbus.core import models, parts
from metricsbus.core.ranks import together
from metricsbus.core.reporting import about, examples, report, timed
from metricsbus.core.rollouts import Rollout
from metricsbus.observations.online import Completions, total_reward
from metricsbus.observations.timing import FUNCTION
from metricsbus.recording.rows import RESERVED
from metricsbus.tensors.devices import current_device, use_device
from metricsbus.text import keys

_SUPPLIED_ARGUMENTS = ("prompt", "prompts", "completion", "completions", "completion_ids")


@dataclass(frozen=True)
class Rewarded:
    """What the reward functions made of this rank's completions."""

    names: list[str]
    #: ``[completions, functions]``, unweighted, with NaN for None.
    values: Tensor
    weights: Tensor
    #: The tokens in each completion.
    lengths: list[int] | None = None
    #: The completions that the loss will leave out.
    masked: list[bool] | None = None

    @property
    def total(self) -> Tensor:
        """``[completions]``: the weighted sum, and NaN where every function gave None."""
        return total_reward(self.values, self.weights)


class Rewards:
    """One or more reward functions, plain or async, or sequence classifiers with their ``processing_classes``."""

    def __init__(
        self,
        functions: Any,
        tokenizer: Any,
        *,
        weights: Sequence[float] | None = None,
        processing_classes: Any = None,
        accelerator: Any = None,
    ) -> None:
        self._functions = list(functions) if isinstance(functions, list | tuple) else [functions]
        count = len(self._functions)
        if not count or not all(map(callable, self._functions)):
            raise TypeError(f"expected one or more reward functions or models, got {functions!r}.")
        if not isinstance(processing_classes, list | tuple):
            processing_classes = [None] * count if processing_classes is None else [processing_classes]
        for name, given in (("weights", weights), ("processing classes", processing_classes)):
            if given is not None and len(given) != count:
                raise ValueError(f"there are {len(given)} reward {name} for {count} reward functions.")
        self._names = keys.distinct([keys.clean(_name(function)) for function in self._functions])
        for name, function, reader in zip(self._names, self._functions, processing_classes, strict=True):
            if is_reward_model(function) and reader is None:
                raise ValueError(f"the reward model {name!r} needs its tokenizer in processing_classes.")
        self._weights = torch.ones(count) if weights is None else torch.tensor(weights, dtype=torch.float32)
        self._tokenizer, self._readers, self._accelerator = tokenizer, processing_classes, accelerator
        self._columns = [name for function in self._functions for name in named_columns(function)]

    @property
    def named(self) -> dict[str, tuple[Any, float]]:
        """Each function and its weight, by the name that its values are logged under."""
        return dict(zip(self._names, zip(self._functions, self._weights.tolist(), strict=True), strict=True))

    def __call__(self, rollouts: Sequence[Rollout], rows: Sequence[Mapping[str, Any]], **extra: Any) -> Rewarded:
        """Score the rollouts. ``rows[rollout.group]`` is each one's dataset row; ``extra`` goes to every function."""
        if (collector := current_collector()) is not None:
            collector.setup.add_reward_columns(self._columns)
        with timed("reward"), together(self._accelerator), about(examples(len(rollouts))):
            rows = [rows[rollout.group] for rollout in rollouts]
            prompts, ids = [row["prompt"] for row in rows], [list(rollout.completion_ids) for rollout in rollouts]
            texts = self._tokenizer.batch_decode(ids, skip_special_tokens=True)
            report(functools.partial(_observed, rollouts, prompts, texts))

            columns = dict.fromkeys(name for row in rows for name in row if name not in _SUPPLIED_ARGUMENTS)
            shared: dict[str, Any] = {name: [row.get(name) for row in rows] for name in columns}
            shared |= {"log_metric": _log_metric, "log_extra": _log_extra} | extra
            results = []
            for name, function, reader in zip(self._names, self._functions, self._readers, strict=True):
                # Lists of its own, since a function may change them.
                given = {"prompts": list(prompts), "completions": _as_replies(prompts, texts)}
                with timed(FUNCTION + name):
                    if is_reward_model(function):
                        results.append(_classify(function, reader, **given))
                    else:
                        results.append(function(**given, completion_ids=[list(tokens) for tokens in ids], **shared))
            results = _awaited(self._names, results)
            values = [_numbers(*named, len(ids)) for named in zip(self._names, results, strict=True)]
            table = torch.tensor(values, dtype=torch.float32).T
            parts.offer_rewards(rollouts, self._names, table, self._weights)
        return Rewarded(list(self._names), table, self._weights.clone(), [len(tokens) for tokens in ids])


def _observed(rollouts: Sequence[Rollout], prompts: Sequence[Any], texts: Sequence[str]) -> Completions:
    return Completions(
        prompts=copy.deepcopy(prompts),  # a reward function may edit a chat
        completions=_as_replies(prompts, texts),
        completion_ids=[rollout.completion_ids for rollout in rollouts],
        prompt_ids=[rollout.prompt_ids for rollout in rollouts],
        truncated=[rollout.finish_reason == "length" for rollout in rollouts],
    )


def _as_replies(prompts: Sequence[Any], texts: Sequence[str]) -> list[Any]:
    pairs = zip(prompts, texts, strict=True)
    return [text if isinstance(prompt, str) else [{"role": "assistant", "content": text}] for prompt, text in pairs]


def _log_metric(name: str, value: float) -> None:
    """TRL takes any name, so a function written for it may use one that the recorder would refuse."""
    if (collector := current_collector()) is not None and not keys.is_plain(name):
        collector.window.add_number(name.lstrip(keys.HIDDEN), "mean", float(value), collector.batch)
    else:
        current().mean(name, value)


def _log_extra(column: str, values: Iterable[Any]) -> None:
    current().samples(**{f"extra/{column}" if column in RESERVED else column: values})


def is_reward_model(function: Any) -> bool:
    return isinstance(function, nn.Module) and hasattr(function, "config")


def _name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    path = function.config.name_or_path.rstrip("/").rpartition("/")[2] if is_reward_model(function) else ""
    return path or getattr(function, "__name__", type(function).__name__)


def _classify(model: Any, tokenizer: Any, prompts: list[Any], completions: list[Any]) -> Tensor:
    whole = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    texts = [one if isinstance(one, str) else tokenizer.apply_chat_template(one, tokenize=False) for one in whole]
    inputs = tokenizer(texts, padding=True, padding_side="right", add_special_tokens=False, return_tensors="pt")
    with models.evaluating(model):
        return model(**inputs.to(model.device)).logits[:, 0]


def _numbers(name: str, result: Any, count: int) -> list[float]:
    items = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(items, list | tuple) or len(items) != count:
        got = f"{len(items)} values" if isinstance(items, list | tuple) else f"{result!r:.80}"
        raise ValueError(f"the reward {name!r} must return a number or None for each of {count} completions: {got}.")
    for index, item in enumerate(items):
        if item is not None and (not hasattr(item, "__float__") or math.isinf(item)):
            raise ValueError(f"the reward {name!r} gave {item!r:.80} for completion {index}: not a finite number.")
    return [math.nan if item is None else float(item) for item in items]


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the process, so that a function's clients outlive a batch; on a thread, as a notebook runs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="metricsbus-rewards", daemon=True).start()
    return loop


def _awaited(names: Sequence[str], results: list[Any]) -> list[Any]:
    device = current_device()

    async def wait(name: str, result: Awaitable[Any]) -> Any:
        use_device(device)  # a thread starts on the first device, whatever its rank
        with timed(FUNCTION + name):
            return await result

    futures = {
        index: asyncio.run_coroutine_threadsafe(wait(names[index], result), _loop())
        for index, result in enumerate(results)
        if inspect.isawaitable(result)
    }
    return [futures[index].result() if index in futures else result for index, result in enumerate(results)]
