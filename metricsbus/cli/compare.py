"""``metricsbus compare``."""

import argparse
import json
from functools import partial
from typing import Any


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="compare two runs, two steps of one, or two settings over seeds",
        usage="%(prog)s A B [options]\n       %(prog)s A1 A2 A3 ... --vs B1 B2 B3 ... [options]",
    )
    parser.add_argument("a", metavar="A", help="RUN or RUN@STEP")
    # One or more, not zero or more: argparse would take that to be empty if an option stood between A and B.
    more = parser.add_argument("more", nargs="+", metavar="B", help="RUN or RUN@STEP; differences are B minus A")
    more.required = False
    parser.add_argument("--vs", nargs="+", metavar="RUN", help="B's runs, one a seed; the runs before it are A's")
    parser.add_argument("--split", help="default: the evaluation that all have, or else train")
    parser.add_argument("--metric", metavar="NAME", help="a reward or a column; default: reward, or DPO's accuracy")
    parser.add_argument("--slice-by", metavar="COLUMN", help="default: the run's own slice_by")
    parser.add_argument("--limit", type=int, default=3, metavar="N", help="prompts to show each way; default: 3")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=partial(_compare, parser))


def _compare(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    runs = [options.a, *(options.more or [])]
    if options.vs is None and len(runs) != 2:
        parser.error("give two runs, or two sets of runs with --vs between them")
    if options.limit < 0:
        raise ValueError(f"--limit must be 0 or more, got {options.limit}.")

    from metricsbus.analysis.compare import compare
    from metricsbus.analysis.compare.screen import screen_of

    a, b = runs if options.vs is None else (runs, options.vs)
    chosen = {name: getattr(options, name) for name in ("split", "metric", "slice_by", "limit")}
    result = compare(a, b, **chosen)
    print(json.dumps(result, indent=2) if options.json else screen_of(result))
