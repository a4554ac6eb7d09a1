"""``metricsbus demo``."""

import argparse
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any


def add_parser(commands: Any) -> None:
    demo = commands.add_parser("demo", help="train a small model, and show exact values beside TRL's own")
    demo.add_argument("method", nargs="?", choices=("dpo", "grpo"), help="default: DPO, then GRPO")
    demo.add_argument("--model", metavar="NAME", help="a hub name or a folder; default: a tiny model made on the spot")
    demo.add_argument("--data", type=Path, metavar="FILE", help="dpo: prompt, chosen, rejected; grpo: prompt, answer")
    demo.add_argument("--output-dir", type=Path, default=Path("runs/demo"), metavar="DIR", help="default: %(default)s")
    demo.add_argument("--ranks", type=_positive, default=2, metavar="N", help="default: %(default)s")
    demo.add_argument("--steps", type=_positive, metavar="N", help="optimizer steps for each method")
    demo.add_argument("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    demo.set_defaults(run=_demo)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _demo(options: argparse.Namespace) -> None:
    if options.data is not None and options.method is None:
        raise ValueError("say which method the data is for: metricsbus demo dpo --data FILE, or grpo.")
    from metricsbus.demo.launch import print_verdict, run
    from metricsbus.viewer.report import write_report

    given = {name: getattr(options, name) for name in ("model", "data", "output_dir", "ranks", "steps", "seed")}
    runs = run([options.method] if options.method else ["dpo", "grpo"], **given)
    print(f"Report:      {write_report(runs, options.output_dir / 'report.html')}")
    print(f"TensorBoard: {_beside_python('tensorboard', '--logdir', str(options.output_dir))}")
    for folder in runs:
        print_verdict(folder)


def _beside_python(program: str, *arguments: str) -> str:
    """A command line that works even when this environment is not the active one."""
    own = Path(sys.executable).with_name(program)
    if own.exists() and shutil.which(program) != str(own):
        program = str(own.relative_to(Path.cwd()) if own.is_relative_to(Path.cwd()) else own)
    return shlex.join([program, *arguments])
