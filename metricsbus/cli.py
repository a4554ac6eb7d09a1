"""The ``metricsbus`` command. Each subcommand imports what it needs, so that ``--help`` is quick."""

import argparse
import io
import shlex
import shutil
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # samples hold any text, whatever the terminal's encoding
    try:
        options.run(options)
    except ModuleNotFoundError as error:
        hint = "; in a clone of metricsbus, run: pip install '.[all]'" if error.name else ""
        print(f"metricsbus: {error}{hint}", file=sys.stderr)
        return 1
    except (ValueError, OSError, ImportError) as error:
        print(f"metricsbus: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="metricsbus", description="Exact metrics for DPO and GRPO training.")
    parser.add_argument("--version", action="version", version=version("metricsbus"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="train a small model, and show exact values beside TRL's own")
    demo.add_argument("method", nargs="?", choices=("dpo", "grpo"), help="default: DPO, then GRPO")
    demo.add_argument("--model", metavar="NAME", help="a hub name or a folder; default: a tiny model made on the spot")
    demo.add_argument("--data", type=Path, metavar="FILE", help="dpo: prompt, chosen, rejected; grpo: prompt, answer")
    demo.add_argument("--output-dir", type=Path, default=Path("runs/demo"), metavar="DIR", help="default: %(default)s")
    demo.add_argument("--ranks", type=_positive, default=2, metavar="N", help="default: %(default)s")
    demo.add_argument("--steps", type=_positive, metavar="N", help="optimizer steps for each method")
    demo.add_argument("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    demo.set_defaults(run=_demo)

    report = commands.add_parser("report", help="write one self-contained HTML report of one or more runs")
    report.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a trainer's output_dir")
    report.add_argument(
        "-o", "--output", type=Path, default=Path("report.html"), metavar="FILE", help="default: %(default)s"
    )
    report.set_defaults(run=_report)

    dashboard = commands.add_parser("dashboard", help="save a ready-made workspace")
    dashboard.add_argument("service", choices=("wandb",))
    dashboard.add_argument("project", metavar="ENTITY/PROJECT")
    dashboard.add_argument("--method", choices=("dpo", "grpo"), default="grpo", help="default: %(default)s")
    dashboard.set_defaults(run=_dashboard)
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _demo(options: argparse.Namespace) -> None:
    if options.data is not None and options.method is None:
        raise ValueError("say which method the data is for: metricsbus demo dpo --data FILE, or grpo.")
    from metricsbus.demo.launch import run
    from metricsbus.report.html import write_report

    given = {name: getattr(options, name) for name in ("model", "data", "output_dir", "ranks", "steps", "seed")}
    runs = run([options.method] if options.method else ["dpo", "grpo"], **given)
    print(f"Report:      {write_report(runs, options.output_dir / 'report.html')}")
    print(f"TensorBoard: {_beside_python('tensorboard', '--logdir', str(options.output_dir))}")


def _beside_python(program: str, *arguments: str) -> str:
    """A command line that works even when this environment is not the active one."""
    own = Path(sys.executable).with_name(program)
    if own.exists() and shutil.which(program) != str(own):
        program = str(own.relative_to(Path.cwd()) if own.is_relative_to(Path.cwd()) else own)
    return shlex.join([program, *arguments])


def _report(options: argparse.Namespace) -> None:
    from metricsbus.report.html import write_report

    print(write_report(options.runs, options.output))


def _dashboard(options: argparse.Namespace) -> None:
    from metricsbus.sinks.dashboard import save_workspace

    print(save_workspace(options.project, options.method))
