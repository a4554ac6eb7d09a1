"""Starts a command with the bus turned on."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from metricsbus.launcher.startup import metricsbus_hook

#: These start their processes with an environment of their own. torchrun, Accelerate, DeepSpeed and Slurm pass ours on.
_REMOTE_LAUNCHERS = {"mpirun", "mpiexec", "horovodrun", "ssh", "pdsh", "ray", "sky", "docker", "podman", "kubectl"}


def launch(command: Sequence[str], options: Mapping[str, Any]) -> int:
    """Replace this process with ``command``, so that signals reach it and its exit status is ours.

    It returns a shell's status for a command that cannot start, and on Windows the command's own.
    """
    # Before the check, whose imports set variables of their own.
    text = json.dumps(dict(options))
    environment = os.environ | {metricsbus_hook.OPTIONS: text, metricsbus_hook.FORWARDED_OPTIONS: text.encode().hex()}
    paths = [str(Path(metricsbus_hook.__file__).parent), os.environ.get("PYTHONPATH", "")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if options:
        _check(options)
    if (launcher := _launcher_that_drops_variables(command)) is not None:
        print(
            f"metricsbus: {launcher} may not pass this environment on to other machines or containers, and trainers "
            f"there would have no bus. Put `metricsbus run` in the command that it starts: "
            f"{launcher} ... metricsbus run -- python train.py",
            file=sys.stderr,
        )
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


def _launcher_that_drops_variables(command: Sequence[str]) -> str | None:
    name = Path(command[0]).name.partition(".")[0]
    if "metricsbus run" in " ".join(command):
        return None
    if name in ("srun", "sbatch"):
        exported = re.search(r"--export[= ](\S+)", " ".join(command))
        return name if exported and "ALL" not in exported[1].upper().split(",") else None
    return name if name in _REMOTE_LAUNCHERS else None


def _check(options: Mapping[str, Any]) -> None:
    """A mistake should show now, not once every rank has loaded its model."""
    from metricsbus.bus.callback import MetricsBus

    try:
        MetricsBus(**options)
    except TypeError as error:
        raise ValueError(str(error)) from None
