"""``metricsbus import``."""

import argparse
import math
from pathlib import Path
from typing import Any


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("import", help="make a run from TRL's completions files or verl's dumps")
    parser.add_argument("source", type=Path, metavar="SOURCE", help="a folder of .parquet or .jsonl files, or one file")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="RUN", help="a folder that holds no run yet"
    )
    parser.add_argument("--split", default="train", help="eval for validation dumps; default: %(default)s")
    parser.add_argument(
        "--rewards",
        nargs="+",
        action="extend",
        type=_reward,
        metavar="NAME[=WEIGHT]",
        help="the reward columns; default: all columns of numbers",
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
    found = import_run(source, output, options.split, dict(options.rewards or ()), options.correct)
    print(*lines_of(found, output, options.split), sep="\n")
