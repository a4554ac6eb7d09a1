"""What a bus adds to the steps between two logs."""

import traceback
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import torch
from transformers import TrainerCallback, set_seed

from tests.gpu.support import TRAINERS, build, dataset

#: Each trainer with a plain bus, and those whose rows can be sliced with slices too.
CASES = [(name, None) for name in TRAINERS] + [(name, "source") for name in TRAINERS if "sft" not in name]


def caller(*skipped):
    """The file and line that the running call came from, outside torch and the files `skipped`."""
    passed = (str(Path(torch.__file__).parent), __file__, *skipped)
    frames = traceback.walk_stack(None)
    frame, line = next((frame, line) for frame, line in frames if not frame.f_code.co_filename.startswith(passed))
    return f"{frame.f_code.co_filename}:{line}"


class SecondWindow(TrainerCallback):
    """Keeps a context open from the first log until the second is due, and so over each step's fetch too."""

    def __init__(self, context):
        self.context, self.open = context, ExitStack()

    def on_log(self, args, state, control, **kwargs):
        if state.global_step == args.logging_steps:
            self.open.enter_context(self.context)

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 2 * args.logging_steps:
            self.open.close()


def counted(name, out, bus, counting, steps, callbacks=(), **options):
    """What `counting(counts)` counts over a window of `steps`, each of two microbatches."""
    set_seed(0)
    options |= {"max_steps": 2 * steps, "logging_steps": steps, "gradient_accumulation_steps": 2}
    options |= {"beta": 0.1} if "grpo" in name else {}
    trainer, counts = build(name, out, bus, dataset(name, 48 * steps), **options), Counter()
    window = SecondWindow(counting(counts))
    for callback in (*callbacks, window):
        trainer.add_callback(callback)
    with window.open:
        trainer.train()
    return counts
