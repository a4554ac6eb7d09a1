"""Replaces attributes of other people's objects for the length of a block."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import update_wrapper
from typing import Any

#: Takes the method that it wraps, then that method's arguments.
Wrapper = Callable[..., Any]


@contextmanager
def swapped(attributes: MutableMapping[str, Any], **values: Any) -> Iterator[None]:
    """``attributes`` is an object's ``vars()``: some objects, such as a ``DataLoader``, refuse ``setattr``."""
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            attributes.pop(name, None)
        attributes.update(before)


def wrapped(owner: Any, **wrappers: Wrapper) -> Any:
    """For a ``with`` block: wraps those of the named methods that the owner has."""
    methods = {name: getattr(owner, name, None) for name in wrappers}
    return swapped(
        vars(owner), **{name: _Wrapped(wrappers[name], one) for name, one in methods.items() if callable(one)}
    )


class _Wrapped:
    """A copy or a pickle of this is the bare method, so the owner can be copied while it is wrapped."""

    def __init__(self, wrapper: Wrapper, method: Callable[..., Any]) -> None:
        update_wrapper(self, method, updated=())
        self._wrapper, self._method = wrapper, method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._method, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._method, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self._method,)


def _same(method: Any) -> Any:
    return method
