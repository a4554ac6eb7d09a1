"""Calls one reward function on one batch, as TRL does."""

import asyncio
import inspect
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from metricsbus.analysis.text import excerpt


class Returned(NamedTuple):
    #: NaN for None, and rounded to float32 as in training.
    values: list[float]
    metrics: list[tuple[str, float]]
    extras: dict[str, list[Any]]


def call_reward(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Returned:
    count = len(arguments["completions"])
    metrics: list[tuple[str, float]] = []
    extras: dict[str, list[Any]] = defaultdict(list)

    def log_metric(name: str, value: float) -> None:
        metrics.append((str(name), float(value)))

    def log_extra(column: str, values: Iterable[Any]) -> None:
        extras[str(column)] += values

    result = function(**{**arguments, "log_metric": log_metric, "log_extra": log_extra})
    if inspect.isawaitable(result):
        result = _wait_for(result)
    items = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(items, Iterable) and not isinstance(items, str | Mapping):
        items = list(items)
    if not isinstance(items, list) or len(items) != count:
        got = f"{len(items)} values" if isinstance(items, list) else excerpt(repr(result), 80)
        raise TypeError(f"it must return a number or None for each completion, but gave {got} for {count}")
    for item in items:
        if item is not None and not hasattr(item, "__float__"):
            raise TypeError(f"it must return numbers or None, but gave {excerpt(repr(item), 80)}")
    with np.errstate(over="ignore"):
        values = np.array([np.nan if item is None else float(item) for item in items]).astype(np.float32).tolist()
    return Returned(values, metrics, {column: listed for column, listed in extras.items() if len(listed) == count})


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """A function's clients belong to one loop, so it outlives a batch. It has a thread, as a notebook runs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="metricsbus-rescore", daemon=True).start()
    return loop


def _wait_for(result: Awaitable[Any]) -> Any:
    async def outcome() -> tuple[Any, BaseException | None]:
        try:
            return await result, None
        except (Exception, SystemExit, KeyboardInterrupt) as error:  # the last two would end the loop
            return None, error

    future = asyncio.run_coroutine_threadsafe(outcome(), _event_loop())
    try:
        value, error = future.result()
    finally:
        future.cancel()
    if error is not None:
        raise error
    return value
