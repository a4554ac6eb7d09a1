"""``metricsbus explain``."""

import argparse
import json
from pathlib import Path
from typing import Any


def add_parser(commands: Any) -> None:
    explain = commands.add_parser("explain", help="say what a run is learning, and where its time goes")
    explain.add_argument("path", type=Path, metavar="RUN", help="a trainer's output_dir; it may still be training")
    explain.add_argument("--json", action="store_true", help="print every finding, as JSON")
    explain.set_defaults(run=_explain)


def _explain(options: argparse.Namespace) -> None:
    from metricsbus.analysis.explain import explain
    from metricsbus.analysis.explain.screen import screen

    result = explain(options.path)
    print(json.dumps(result, indent=2, allow_nan=False) if options.json else screen(result))
