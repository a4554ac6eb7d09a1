"""``metricsbus run``."""

import argparse
from typing import Any

_LISTS = ("columns", "diagnostics", "stop_on", "alerts")


def add_parser(commands: Any) -> None:
    run = commands.add_parser(
        "run",
        help="run a command with the bus turned on for every Trainer in it",
        usage="%(prog)s [OPTIONS] -- COMMAND ...",
        description="Run a command with the bus turned on for every Trainer in it. The options are MetricsBus's.",
        argument_default=argparse.SUPPRESS,  # so that the defaults are the bus's own
    )
    several = {"nargs": "+", "action": "extend"}
    run.add_argument("--directory", metavar="FOLDER", help="keep the record there, not in output_dir")
    run.add_argument("--keep", choices=["text", "numbers", "none"], help="what to store of every example")
    run.add_argument("--disk-budget-gb", type=float, metavar="GB", help="the most disk that the store's text may take")
    run.add_argument("--slice-by", metavar="COLUMN", help="a dataset column to break the metrics down by")
    run.add_argument("--columns", metavar="COLUMN", help="dataset columns to show in the tables", **several)
    run.add_argument("--max-samples", type=int, metavar="N", help="the rows in each log's table; 0 turns tables off")
    run.add_argument("--max-chars", type=int, metavar="N", help="longer cells are cut in the middle")
    run.add_argument("--correct", metavar="FUNCTION", help="the reward function that is above 0 for a right answer")
    run.add_argument("--console", action="store_true", help="also print the tables")
    run.add_argument("--audit", action="store_true", help="also log TRL's own value of each key, as stock/<key>")
    run.add_argument("--diagnostics", metavar="GROUP", help="the groups to keep, or none", **several)
    run.add_argument("--alerts", metavar="NAME=LEVEL", help="thresholds, NAME=off for one, or none", **several)
    run.add_argument("--stop-on", metavar="ALERT", help="the alerts that stop training", **several)
    run.add_argument("--no-resume", dest="resume", action="store_false", help="ignore a checkpoint's open window")
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: trl dpo --config dpo.yaml")
    run.set_defaults(run=_run)


def _run(given: argparse.Namespace) -> int:
    from metricsbus.launcher.command import launch

    options = {name: value for name, value in vars(given).items() if name != "run"}
    command = options.pop("command", [])
    if not (command := command[1:] if command[:1] == ["--"] else command):
        raise ValueError("give a command after --, as in: metricsbus run -- python train.py")
    for name in options.keys() & _LISTS:
        options[name] = [item for items in options[name] for item in items.split(",") if item]
    if "directory" in options:  # now, since the command may change its working directory
        from metricsbus.bus.settings import directory_from

        options["directory"] = directory_from(options["directory"])
    if options.get("keep") == "none":
        options["keep"] = None
    if options.get("diagnostics") == ["none"]:
        options["diagnostics"] = False
    if "alerts" in options:
        options["alerts"] = False if options["alerts"] == ["none"] else dict(map(_threshold, options["alerts"]))
    return launch(command, options)


def _threshold(given: str) -> tuple[str, float | None]:
    name, _, level = given.partition("=")
    try:
        return name, None if level == "off" else float(level)
    except ValueError:
        raise ValueError(f"--alerts takes NAME=NUMBER, NAME=off or none; got {given!r}.") from None
