"""Checks the inputs, starts the ranks, and prints what they found."""

import json
import os
import shlex
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from metricsbus.reader import open_run

_SHOWN = {
    "dpo": ("loss", "rewards/margins", "rewards/accuracies", "logps/chosen", "entropy", "mean_token_accuracy"),
    "grpo": (
        "reward",
        "reward_std",
        "rewards/correct/mean",
        "completions/min_length",
        "completions/max_length",
        "entropy",
    ),
}
_SAMPLE_COLUMNS = {"dpo": ("prompt", "chosen", "rejected", "margin"), "grpo": ("prompt", "completion", "reward")}


def run(
    methods: list[str], model: str | None, data: Path | None, output_dir: Path, ranks: int, steps: int | None, seed: int
) -> list[Path]:
    """Train by each method in turn, each from where the last left off. Gives the runs' folders."""
    for package in ("trl", "datasets", "tensorboard", "duckdb", "scipy", "threadpoolctl"):
        if find_spec(package) is None:
            raise ModuleNotFoundError(f"the demo needs {package}", name=package)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    if model is None:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    plan: dict[str, Any] = {
        "methods": methods,
        "model": model,
        "output_dir": str(output_dir),
        "steps": steps,
        "seed": seed,
        "rows": None,
    }
    if data is not None:
        from metricsbus.demo.data import read

        plan["rows"] = rows = read(data, methods[0])
        print(f"Read {len(rows)} rows from {data}.")
    if model is not None:
        _check_model(model)
    output_dir.mkdir(parents=True, exist_ok=True)
    (output_dir / "plan.json").write_text(json.dumps(plan))
    print(f"Starting {ranks} rank{'s' * (ranks > 1)}...", flush=True)
    _start_ranks(ranks, output_dir / "plan.json")
    for method in methods:
        _summarise(method, output_dir / method)
    if "grpo" in methods:
        _explain(output_dir / "grpo")
    print()
    return [output_dir / method for method in methods]


def print_verdict(folder: Path) -> None:
    from metricsbus.checks import check
    from metricsbus.checks.screen import screen

    print(f"\n$ {shlex.join(['metricsbus', 'check', str(folder)])}\n{screen(check(folder))}")


def _check_model(model: str) -> None:
    from transformers import AutoConfig

    try:
        AutoConfig.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the model {model!r}: {str(error).splitlines()[0]}") from None


def _start_ranks(ranks: int, plan: Path) -> None:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = [sys.executable, *launcher * (ranks > 1), "-m", "metricsbus.demo.train", str(plan)]
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // ranks)), "PYTHONUNBUFFERED": "1"}
    try:
        if status := subprocess.run(command, env=threads | os.environ, check=False).returncode:
            raise ChildProcessError(f"training ended with status {status}; the cause is above.")
    finally:
        plan.unlink()


def _summarise(method: str, folder: Path) -> None:
    record = open_run(folder)
    evaluations = [log for log in record.logs() if log.entry.split == "eval"]
    first, last = evaluations[0].entry.metrics, evaluations[-1].entry.metrics
    rows = [row for table in record.samples([evaluations[-1].id]) for row in table.rows]
    print(f"\n{method.upper()}: rows from the last evaluation's table")
    _print_table([_SAMPLE_COLUMNS[method], *([row[name] for name in _SAMPLE_COLUMNS[method]] for row in rows[::8])])
    print(f"\n{method.upper()}: evaluation")
    values = (
        [key, first.get(f"eval_{key}"), last.get(f"eval_{key}"), last.get(f"eval_stock/{key}")]
        for key in _SHOWN[method]
    )
    _print_table([("", "exact, before", "exact, after", "stock TRL, after"), *values])


def _explain(folder: Path) -> None:
    from metricsbus.analysis.explain import explain
    from metricsbus.analysis.explain.screen import screen

    print(f"\n$ {shlex.join(['metricsbus', 'explain', str(folder)])}\n{screen(explain(folder))}")


def _print_table(rows: list[Any]) -> None:
    # Escaped, since a model's text may hold terminal controls.
    cells = [[f"{x:.4f}" if isinstance(x, float) else repr(str(x))[1:-1][:36] for x in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
