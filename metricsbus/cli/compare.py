"""``metricsbus compare``."""

import argparse
import json
from typing import Any


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("compare", help="compare two runs, or two steps of one, prompt by prompt")
    parser.add_argument("a", metavar="A", help="RUN or RUN@STEP")
    parser.add_argument("b", metavar="B", help="RUN or RUN@STEP; differences are B minus A")
    parser.add_argument("--split", help="default: the evaluation that both have, or else train")
    parser.add_argument("--metric", metavar="NAME", help="a reward or a column; default: reward, or DPO's accuracy")
    parser.add_argument("--slice-by", metavar="COLUMN", help="default: the run's own slice_by")
    parser.add_argument("--limit", type=int, default=3, metavar="N", help="prompts to show each way; default: 3")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=_compare)


def _compare(options: argparse.Namespace) -> None:
    from metricsbus.analysis.compare import compare
    from metricsbus.analysis.compare_screen import lines_of

    if options.limit < 0:
        raise ValueError(f"--limit must be 0 or more, got {options.limit}.")
    chosen = {name: getattr(options, name) for name in ("split", "metric", "slice_by", "limit")}
    result = compare(options.a, options.b, **chosen)
    print(json.dumps(result, indent=2) if options.json else "\n".join(lines_of(result)))
