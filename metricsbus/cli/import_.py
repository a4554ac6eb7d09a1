"""``metricsbus import``."""

import argparse
import math
from pathlib import Path
from typing import Any

_COLUMNS = ("prompt", "completion", "step", "group")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("import", help="make a run from files of rollouts, such as TRL's or verl's")
    parser.add_argument("source", type=Path, metavar="SOURCE", help="a JSONL, JSON, Parquet or CSV file, or a folder")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="RUN", help="a folder that holds no run yet"
    )
    parser.add_argument("--split", help="eval for validation dumps; default: train, or eval if there are no steps")
    for name in _COLUMNS:
        parser.add_argument(f"--{name}", metavar="COLUMN", help=f"the column that holds a row's {name}")
    parser.add_argument(
        "--rewards",
        nargs="+",
        action="extend",
        type=_reward,
        metavar="NAME[=WEIGHT]",
        help="the reward columns; default: reward or score, or those that the program writes",
    )
    parser.add_argument("--correct", metavar="NAME", help="the reward that is above 0 for a right answer")
    parser.set_defaults(run=_import)


def _reward(text: str) -> tuple[str, float | None]:
    name, equals, weight = text.rpartition("=")
    if not equals:
        return text, None
    try:
        if math.isfinite(float(weight)):
            return name, float(weight)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected NAME or NAME=WEIGHT with a number as the weight, got {text!r}")


def _import(options: argparse.Namespace) -> None:
    from metricsbus.analysis.importing.convert import import_run
    from metricsbus.analysis.importing.screen import lines_of

    source, output = options.source.expanduser(), options.output.expanduser()
    named = {name: column for name in _COLUMNS if (column := getattr(options, name)) is not None}
    found = import_run(source, output, options.split, dict(options.rewards or ()), options.correct, named)
    print(*lines_of(found, output), sep="\n")
