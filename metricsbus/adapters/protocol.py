"""What an adapter for a trainer of your own looks like."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol


class Adapter(Protocol):
    """Given as ``MetricsBus(adapter=...)``."""

    def wrappers(self, trainer: Any, observe: Callable[[Any], None]) -> Mapping[str, Callable[..., Any]]:
        """For each of the trainer's methods to follow, a wrapper, which takes that method and then its arguments.

        A wrapper calls the method, gives ``observe`` what happened, and returns the method's result. The wrappers are
        in place until ``train``, ``evaluate`` or ``predict`` returns.
        """
