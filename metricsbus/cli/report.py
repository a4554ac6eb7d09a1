"""``metricsbus report``."""

import argparse
from pathlib import Path
from typing import Any


def add_parser(commands: Any) -> None:
    report = commands.add_parser("report", help="write one self-contained HTML report of one or more runs")
    report.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a trainer's output_dir")
    report.add_argument(
        "-o", "--output", type=Path, default=Path("report.html"), metavar="FILE", help="default: %(default)s"
    )
    report.set_defaults(run=_report)


def _report(options: argparse.Namespace) -> None:
    from metricsbus.viewer.report import write_report

    print(write_report(options.runs, options.output))
