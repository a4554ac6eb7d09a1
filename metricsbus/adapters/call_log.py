"""Notes the calls that a trainer makes to its own methods."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from metricsbus.common.swapping import Wrapper
from metricsbus.recording.values import copied


class Call(NamedTuple):
    #: In the order of the method's parameters, however they were passed.
    arguments: tuple[Any, ...]
    result: Any


#: By the method's name.
Calls = dict[str, list[Call]]


class CallLog:
    def __init__(self) -> None:
        self._calls: Calls | None = None
        #: By the method's name: the position of each of its parameters.
        self._positions: dict[str, dict[str, int]] = {}

    def wrappers(self, *names: str) -> dict[str, Wrapper]:
        return {name: partial(self.record, name) for name in names}

    @contextmanager
    def calls(self) -> Iterator[Calls]:
        """Those made within the block. Outside one, nothing is kept."""
        calls: Calls = defaultdict(list)
        outer, self._calls = self._calls, calls
        try:
            yield calls
        finally:
            self._calls = outer

    def record(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if self._calls is not None:
            self._calls[name].append(Call((*args, *self._in_order(name, method, kwargs)), result))
        return result

    def record_copies(self, name: str, start: int, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The arguments from ``start`` on are kept as they were passed, whatever the method does to them."""
        if self._calls is None:
            return method(*args, **kwargs)
        arguments = [*args, *self._in_order(name, method, kwargs)]
        arguments[start:] = copied(arguments[start:])
        result = method(*args, **kwargs)
        self._calls[name].append(Call(tuple(arguments), result))
        return result

    def _in_order(self, name: str, method: Callable[..., Any], kwargs: dict[str, Any]) -> list[Any]:
        if len(kwargs) < 2:
            return list(kwargs.values())
        if name not in self._positions:
            self._positions[name] = {one: n for n, one in enumerate(inspect.signature(method).parameters)}
        positions = self._positions[name]
        return [kwargs[one] for one in sorted(kwargs, key=lambda one: positions.get(one, len(positions)))]
