"""``metricsbus prompts``."""

import argparse
from pathlib import Path
from typing import Any

_STATUSES = ("never", "always", "newly", "no-longer", "sometimes", "unscored")
#: The problems that do not make sound prompts look useless.
_UNRELATED = ("eval_overlap", "eval_falling", "ended_early", "no_signal", "length_bias", "chosen_falling", "kl_spike")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("prompts", help="show which prompts a run solves, and list them to filter a dataset")
    parser.add_argument("path", type=Path, metavar="RUN", help="a trainer's output_dir")
    parser.add_argument("--split", help="default: train, if the run has it")
    parser.add_argument("--status", nargs="+", action="extend", choices=_STATUSES, help="show and list only these")
    parser.add_argument("--limit", type=int, metavar="N", help="default: 5 prompts of each status, or 10 pairs")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--prompt", metavar="ID", help="show every attempt at one prompt")
    either.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="write a list for drop_prompts(); default: all prompts never or always solved, or the pairs shown",
    )
    parser.set_defaults(run=_prompts)


def _prompts(options: argparse.Namespace) -> None:
    from metricsbus.analysis.lists import write_list
    from metricsbus.analysis.prompts_screen import one_prompt, overview
    from metricsbus.analysis.text import counted
    from metricsbus.checks import check_run
    from metricsbus.reader import open_run

    if options.limit is not None and options.limit < 1:
        raise ValueError(f"--limit must be above 0, got {options.limit}.")
    examples = open_run(options.path).require_examples()
    if options.prompt is not None:
        print(*one_prompt(examples, options.prompt, options.split), sep="\n")
        return
    screen = overview(examples, options.split, options.status, options.limit)
    print(*screen.lines, "", sep="\n")
    if options.output is None:
        print("--prompt ID shows a prompt's attempts, and --output FILE writes a list to filter a dataset by.")
        return
    count = write_list(options.output.expanduser(), screen.listed)
    listed = f"Listed {counted(count, 'prompt')}: {screen.description}."
    problems = [one["name"] for one in check_run(examples.run, examples)["problems"] if one["name"] not in _UNRELATED]
    if problems:
        print(f"{listed} Drop none yet: metricsbus check finds {problems[0]}, which may be why they are listed.")
        return
    print(f"{listed} To leave them out:")
    print(f"  dataset = metricsbus.drop_prompts(dataset, {str(options.output)!r})")
