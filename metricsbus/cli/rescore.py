"""``metricsbus rescore``."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from typing import Any


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("rescore", help="try other rewards on a run's completions, without training again")
    parser.add_argument("source", metavar="RUN", help="the run to read; it is never changed")
    parser.add_argument(
        "--reward",
        required=True,
        nargs="+",
        action="extend",
        metavar="FILE.py:NAME[=WEIGHT]",
        help="all of the new run's rewards; NAME[=WEIGHT] alone keeps a stored one. Default weight: the run's, or 1",
    )
    parser.add_argument("--output", required=True, metavar="RUN2", help="the folder of the new run")
    parser.add_argument(
        "--dataset",
        action="append",
        metavar="FILE",
        help="JSONL or Parquet with a prompt column, for columns not stored",
    )
    parser.add_argument("--correct", metavar="NAME", help="the reward that is above 0 if right; default: the run's")
    parser.add_argument("--split", help="default: all")
    parser.add_argument("--steps", metavar="FIRST:LAST", help="such as 20, 10:20 or 10:; default: all")
    parser.add_argument("--sample", type=int, metavar="N", help="score only N groups, drawn at random")
    parser.add_argument("--resume", action="store_true", help="keep the saved scores of a function that has changed")
    parser.add_argument("--limit", type=int, default=3, metavar="N", help="completions to show each way; default: 3")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=_rescore)


def _rescore(options: argparse.Namespace) -> int:
    from metricsbus.analysis.rescore import rescore
    from metricsbus.analysis.rescore.screen import screen_of

    names = ("dataset", "correct", "split", "steps", "sample", "resume", "limit")
    try:
        with redirect_stdout(sys.stderr):  # a reward function may print
            result = rescore(options.source, options.reward, options.output, **{n: getattr(options, n) for n in names})
    except KeyboardInterrupt as interrupt:
        print(f"metricsbus: {str(interrupt) or 'interrupted.'}", file=sys.stderr)
        return 130
    print(json.dumps(result, indent=2) if options.json else screen_of(result))
    return 0
