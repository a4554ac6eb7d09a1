"""A command's result in Python: a dict to a program, and the command's screen to a person."""

from collections.abc import Callable, Mapping
from typing import Any


class Readable(dict[str, Any]):
    def __init__(self, fields: Mapping[str, Any], screen: Callable[[Any], str]) -> None:
        super().__init__(fields)
        self._screen = screen

    def __str__(self) -> str:
        return self._screen(self)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """What IPython shows for a cell's last value."""
        printer.text(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a plain dict, which opens without metricsbus."""
        return dict, (dict(self),)
