"""`python -m tests.benchmarks.gpu`: a step's time on a GPU with the default bus, and without it.

The two trainers are alive at once, in processes of their own, and take turns of ten steps. A turn has a log in
its middle, so that the writing which follows a log is not done in the other trainer's turn.
"""

import contextlib
import io
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch

import tests.conftest  # noqa: F401
from tests.benchmarks.trainers import LOG_EVERY, Turns
from tests.gpu import smollm
from tests.gpu.support import STOCK

TURNS = 7


class DeviceTurns(Turns):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step % LOG_EVERY == LOG_EVERY // 2:
            if torch.cuda.is_available():
                torch.cuda.synchronize()  # the work that a turn has queued is part of its time
            super().on_step_begin(args, state, control, **kwargs)


def side(name, bus, barrier, second):
    """A step's mean seconds in each turn but the first two, which compile kernels."""
    turns, quiet = DeviceTurns(barrier, second), io.StringIO()
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(quiet):
        trainer = smollm.trainer(name, out, bus, LOG_EVERY * (TURNS + 1) + LOG_EVERY // 2 + 1)
        trainer.add_callback(turns)
        trainer.train()
    return [seconds / LOG_EVERY for seconds in turns.seconds[2:]]


def compare():
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(2, context) as pool:
        for name, first in [(name, {}) for name in STOCK] + [("dpo", None)]:
            barrier = manager.Barrier(2)
            sides = [pool.submit(side, name, bus, barrier, second) for second, bus in enumerate((first, None))]
            for future in sides:
                future.add_done_callback(lambda done, barrier=barrier: done.exception() and barrier.abort())
            ours, peer = (future.result() for future in sides)
            ratios = [a / b for a, b in zip(ours, peer, strict=True)]
            print(
                f"stock {name}{' against itself' * (first is None)}: "
                f"{1e3 * statistics.median(ours):.1f} ms a step against {1e3 * statistics.median(peer):.1f} ms, "
                f"ratio {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})",
                flush=True,
            )


def main():
    if not torch.cuda.is_available():
        print(f"Skipped: torch {torch.__version__} finds no CUDA GPU.")
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {os.cpu_count()} cores", flush=True)
    compare()


if __name__ == "__main__":
    main()
