"""Notes the calls that a trainer makes to its own methods."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from metricsbus.common.swapping import Wrapper


class Call(NamedTuple):
    #: In the order of the method's parameters, however they were passed.
    arguments: tuple[Any, ...]
    result: Any


#: By the method's name.
Calls = dict[str, list[Call]]


class CallLog:
    def __init__(self) -> None:
        self._calls: Calls | None = None
        #: By the method's name: the place of each of its parameters.
        self._places: dict[str, dict[str, int]] = {}

    def wrappers(self, *names: str) -> dict[str, Wrapper]:
        return {name: partial(self.record, name) for name in names}

    @contextmanager
    def calls(self) -> Iterator[Calls]:
        """Those made within the block. Outside one, nothing is kept."""
        heard: Calls = defaultdict(list)
        outer, self._calls = self._calls, heard
        try:
            yield heard
        finally:
            self._calls = outer

    def record(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if self._calls is not None:
            self._calls[name].append(Call((*args, *self._in_order(name, method, kwargs)), result))
        return result

    def _in_order(self, name: str, method: Callable[..., Any], kwargs: dict[str, Any]) -> list[Any]:
        if len(kwargs) < 2:
            return list(kwargs.values())
        if name not in self._places:
            self._places[name] = {one: place for place, one in enumerate(inspect.signature(method).parameters)}
        places = self._places[name]
        return [kwargs[one] for one in sorted(kwargs, key=lambda one: places.get(one, len(places)))]
