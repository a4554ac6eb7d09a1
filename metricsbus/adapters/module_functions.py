"""Wraps plain functions that a trainer's methods call, in whichever module those methods were written."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from metricsbus.common.swapping import Wrapper, swapped


@contextmanager
def wrapped_functions(trainer: Any, method: str, /, **wrappers: Wrapper) -> Iterator[None]:
    """Wraps those of the named functions that ``method`` can see, in the trainer's class or in its parents."""
    kind: type = type(trainer)
    with ExitStack() as stack:
        for names in _namespaces(kind, method):
            found = {name: partial(wrapper, names[name]) for name, wrapper in wrappers.items() if name in names}
            stack.enter_context(swapped(names, **found))
        yield


@cache
def _namespaces(kind: type, method: str) -> list[dict[str, Any]]:
    functions = [inspect.unwrap(vars(cls)[method]) for cls in kind.__mro__ if method in vars(cls)]
    return list({id(one.__globals__): one.__globals__ for one in functions if inspect.isfunction(one)}.values())
