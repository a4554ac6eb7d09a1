"""``metricsbus view``."""

import argparse
from pathlib import Path
from typing import Any


def add_parser(commands: Any) -> None:
    view = commands.add_parser("view", help="serve the report's page, live, over everything that runs have kept")
    view.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a trainer's output_dir")
    view.add_argument("--port", type=_port, metavar="N", help="default: 7878, or a free one if that is taken")
    view.set_defaults(run=_view)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 65535, got {text!r}")
    return int(text)


def _view(options: argparse.Namespace) -> None:
    from metricsbus.viewer.server import serve

    serve(options.runs, options.port)
