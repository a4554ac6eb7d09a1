"""Waits for ``transformers.Trainer`` to be imported, so that a process which never trains loads nothing heavy."""

import functools
import importlib.util
import json
import os
import sys
from typing import Any

#: The environment variable that holds the bus's options, as JSON.
OPTIONS = "METRICSBUS_RUN"
#: The same in hex, for other nodes: DeepSpeed passes on variables that start with PYTHON, through a shell.
FORWARDED_OPTIONS = "PYTHON_METRICSBUS_RUN"
_TRAINER_MODULE = "transformers.trainer"


def install() -> None:
    if FORWARDED_OPTIONS in os.environ:
        os.environ[OPTIONS] = bytes.fromhex(os.environ[FORWARDED_OPTIONS]).decode()
    # This file may be imported under two names, so the class is told by its own name.
    if OPTIONS in os.environ and not any(type(finder).__name__ == "MetricsBusFinder" for finder in sys.meta_path):
        sys.meta_path.insert(0, MetricsBusFinder(json.loads(os.environ[OPTIONS])))


class MetricsBusFinder:
    """Lets the other finders find the Trainer's module, and adds a step to loading it."""

    def __init__(self, options: "dict[str, Any]") -> None:
        self._options, self._searching = options, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _TRAINER_MODULE or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            spec.loader.exec_module = functools.partial(self._load, spec.loader.exec_module)
        return spec

    def _load(self, exec_module: Any, module: Any) -> None:
        exec_module(module)
        if importlib.util.find_spec("metricsbus") is None:
            print(f"metricsbus: not installed for {sys.executable}, so its trainers get no bus.", file=sys.stderr)
        else:
            from metricsbus.launcher.attach import attach_to_every

            attach_to_every(module.Trainer, self._options)
