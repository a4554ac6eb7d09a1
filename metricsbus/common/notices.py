"""Warnings that are worth hearing once."""

import warnings


class MetricsBusWarning(UserWarning):
    """A number may be less than exact, or an output is incomplete."""


class Notices:
    """Warns once per topic. Python's own filter goes by text and line, and libraries reset it."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            warnings.warn(f"metricsbus: {message}", MetricsBusWarning, stacklevel=2)
