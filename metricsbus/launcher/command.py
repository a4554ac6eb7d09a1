"""Starts a command with the bus turned on."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from metricsbus.launcher.startup import metricsbus_hook


def launch(command: Sequence[str], options: Mapping[str, Any]) -> int:
    """Become ``command``, which so gets this process's signals and gives its exit status.

    It returns a shell's status for a command that cannot start, and on Windows the command's own.
    """
    # Before the check, whose imports set variables of their own.
    environment = os.environ | {metricsbus_hook.OPTIONS: json.dumps(dict(options))}
    paths = [str(Path(metricsbus_hook.__file__).parent), os.environ.get("PYTHONPATH", "")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if options:
        _check(options)
    try:
        if sys.platform == "win32":
            return subprocess.call(command, env=environment)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
            signal.signal(number, signal.SIG_DFL)
        sys.stdout.flush()
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        hint = f" Put python before {command[0]}." if command[0].endswith(".py") else ""
        print(f"metricsbus: cannot run {command[0]!r}: {error.strerror}.{hint}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def _check(options: Mapping[str, Any]) -> None:
    """A mistake should show now, not once every rank has loaded its model."""
    from metricsbus.bus.callback import MetricsBus

    try:
        MetricsBus(**options)
    except TypeError as error:
        raise ValueError(str(error)) from None
