"""The ``metricsbus`` command. Each module here is a subcommand, with an ``add_parser(commands)``.

A subcommand imports what it needs only when it runs, so that ``--help`` is quick.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

#: In the order of ``--help``.
_COMMANDS = (
    "check",
    "explain",
    "view",
    "report",
    "prompts",
    "compare",
    "rescore",
    "import_",
    "run",
    "dashboard",
    "demo",
)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # samples hold any text, whatever the terminal's encoding
    try:
        status = options.run(options) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader has seen enough, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except ModuleNotFoundError as error:
        hint = "; in a clone of metricsbus, run: pip install '.[all]'" if error.name else ""
        print(f"metricsbus: {error}{hint}", file=sys.stderr)
        return 1
    except (ValueError, OSError, ImportError) as error:
        print(f"metricsbus: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="metricsbus", description="Ask a DPO or GRPO run what is wrong with it.")
    parser.add_argument("--version", action="version", version=version("metricsbus"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    for name in _COMMANDS:
        import_module(f"{__name__}.{name}").add_parser(commands)
    return parser
