"""``metricsbus check``."""

import argparse
import json
from pathlib import Path
from typing import Any

#: The exit status of a run with problems. 1 and 2 are for errors and usage.
_PROBLEMS = 3


def add_parser(commands: Any) -> None:
    check = commands.add_parser("check", help="say what is wrong with a run; exits with 3 if anything is")
    check.add_argument("path", type=Path, metavar="RUN", help="a trainer's output_dir; it may still be training")
    check.add_argument("--json", action="store_true", help="print the verdict as JSON")
    check.set_defaults(run=_check)


def _check(options: argparse.Namespace) -> int:
    from metricsbus.checks import check
    from metricsbus.checks.screen import screen

    result = check(options.path)
    print(json.dumps(result, indent=2, allow_nan=False) if options.json else screen(result))
    return _PROBLEMS if result["problems"] else 0
