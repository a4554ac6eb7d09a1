"""`python -m tests.benchmarks.gpu [dpo] [grpo] [sft] [control] [clock]`: a step's time on a GPU, with a bus and not.

The two trainers are alive at once, in processes of their own, and take turns of ten steps. A turn has a log in
its middle, so that the writing which follows a log is not done in the other trainer's turn. Both log to TensorBoard.

Then the `time/*` keys, which come from device events, are set beside the host's clock and a known delay on the device.
"""

import contextlib
import io
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from transformers import TrainerCallback

import tests.conftest  # noqa: F401
from metricsbus.observations.timing import PARTS
from tests.benchmarks.trainers import LOG_EVERY, Turns
from tests.gpu import smollm

TURNS = 9
#: The trainer, and the bus of its first side.
PAIRS = {"dpo": ("dpo", {}), "grpo": ("grpo", {}), "sft": ("packed sft", {}), "control": ("dpo", None)}
#: About 50 ms of a GPU's cycles.
DELAY = 10**8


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
        trainer = smollm.trainer(
            name, out, bus, LOG_EVERY * (TURNS + 1) + LOG_EVERY // 2 + 1, report_to=["tensorboard"]
        )
        trainer.add_callback(turns)
        trainer.train()
    return [seconds / LOG_EVERY for seconds in turns.seconds[2:]]


class Delayed(TrainerCallback):
    """Notes when each log comes. From the fourth on, it keeps the device busy after the optimizer, but not the host."""

    def __init__(self):
        self.logs, self.delays = [], []

    def on_train_begin(self, *args, optimizer, **kwargs):
        optimizer.optimizer.register_step_post_hook(self._delay)

    def on_log(self, *args, logs, **kwargs):
        self.logs.append(logs | {"at": time.perf_counter()})

    def _delay(self, *_):
        if len(self.logs) >= 4:
            self.delays.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
            self.delays[-1][0].record()
            torch.cuda._sleep(DELAY)
            self.delays[-1][1].record()


def clock(name):
    """Two windows without the delay, after two that warm up, and then one with it."""
    delayed = Delayed()
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        trainer = smollm.trainer(name, out, {}, 5 * LOG_EVERY)
        trainer.add_callback(delayed)
        trainer.train()
    logs = delayed.logs
    parts = {part: statistics.fmean(log.get(f"time/{part}", 0) for log in logs[2:4]) for part in (*PARTS, "other")}
    wall = (logs[3]["at"] - logs[1]["at"]) / (2 * LOG_EVERY)
    delay = statistics.fmean(start.elapsed_time(end) for start, end in delayed.delays)
    return (
        f"stock {name}: the parts add up to {1e3 * sum(parts.values()):.1f} ms of {1e3 * wall:.1f} ms by the host ("
        + ", ".join(f"{part} {1e3 * seconds:.1f}" for part, seconds in parts.items() if seconds)
        + f"); a delay of {delay:.1f} ms adds {1e3 * (logs[4]['time/optimizer'] - parts['optimizer']):.1f} to optimizer"
    )


def compare(wanted):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(2, context) as pool:
        for name, first in [pair for part, pair in PAIRS.items() if part in wanted]:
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
        for name in ("grpo", "dpo") if "clock" in wanted else ():
            print(pool.submit(clock, name).result(), flush=True)


def main():
    if not torch.cuda.is_available():
        print(f"Skipped: torch {torch.__version__} finds no CUDA GPU.")
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {os.cpu_count()} cores", flush=True)
    compare(sys.argv[1:] or [*PAIRS, "clock"])


if __name__ == "__main__":
    main()
