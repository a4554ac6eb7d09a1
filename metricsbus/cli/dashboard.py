"""``metricsbus dashboard``."""

import argparse
from typing import Any


def add_parser(commands: Any) -> None:
    dashboard = commands.add_parser("dashboard", help="save a ready-made workspace")
    dashboard.add_argument("service", choices=("wandb",))
    dashboard.add_argument("project", metavar="ENTITY/PROJECT")
    dashboard.add_argument("--method", choices=("dpo", "grpo"), default="grpo", help="default: %(default)s")
    dashboard.set_defaults(run=_dashboard)


def _dashboard(options: argparse.Namespace) -> None:
    from metricsbus.sinks.dashboard import save_workspace

    print(save_workspace(options.project, options.method))
