"""Exact metrics and sample tables for DPO and GRPO training, on any number of ranks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from metricsbus.analysis.compare import compare
    from metricsbus.analysis.explain import explain
    from metricsbus.analysis.lists import drop_prompts
    from metricsbus.analysis.load import load_run
    from metricsbus.analysis.rescore import rescore
    from metricsbus.bus.callback import MetricsBus, MetricsMixin
    from metricsbus.checks import check
    from metricsbus.collecting.recorder import Recorder, current
    from metricsbus.common.entry import Entry
    from metricsbus.sinks.base import Sink
    from metricsbus.tensors.layout import SequenceLayout
    from metricsbus.viewer.notebook import report

__all__ = [
    "Entry",
    "MetricsBus",
    "MetricsMixin",
    "Recorder",
    "SequenceLayout",
    "Sink",
    "check",
    "compare",
    "current",
    "drop_prompts",
    "explain",
    "load_run",
    "report",
    "rescore",
]

# Loaded on first use, so that a plain Accelerate loop or a report does not wait for transformers.
_HOMES = {
    "Entry": "common.entry",
    "MetricsBus": "bus.callback",
    "MetricsMixin": "bus.callback",
    "Recorder": "collecting.recorder",
    "SequenceLayout": "tensors.layout",
    "Sink": "sinks.base",
    "check": "checks",
    "compare": "analysis.compare",
    "current": "collecting.recorder",
    "drop_prompts": "analysis.lists",
    "explain": "analysis.explain",
    "load_run": "analysis.load",
    "report": "viewer.notebook",
    "rescore": "analysis.rescore",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'metricsbus' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"metricsbus.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
