"""Whether the `time/*` keys put real seconds in the right place."""

import contextlib
import io
import statistics
import time

from transformers import TrainerCallback

from metricsbus import MetricsBus
from tests.benchmarks import trainers

#: Seconds a step. A step of the small model takes a fraction of this.
DELAY = 1.0


def step_times(trainer):
    """The median over the logs of each `time/` key. The first log has the warm-up, and is left out."""
    trainer.add_callback(MetricsBus())
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        trainer.train()
    logs = [log for log in trainer.state.log_history if "time/step" in log][1:]
    return {key[5:]: statistics.median(log[key] for log in logs) for key in logs[0] if key.startswith("time/")}


def smollm():
    trainer = trainers.build("smollm-grpo", 6)
    trainer.args.logging_steps = 2
    return step_times(trainer)


def delayed(function, seconds):
    def slow(*args, **kwargs):
        time.sleep(seconds)
        return function(*args, **kwargs)

    return slow


class SlowOptimizer(TrainerCallback):
    def on_train_begin(self, *args, optimizer, **kwargs):
        optimizer.optimizer.register_step_pre_hook(lambda *_: time.sleep(DELAY))


def planted(where):
    """The small GRPO run with a delay in one place, or in none."""
    trainer = trainers.build("grpo", 8)
    trainer.args.logging_steps = 2
    if where == "data":
        trainer.data_collator = delayed(trainer.data_collator, DELAY / trainer.args.gradient_accumulation_steps)
    elif where == "optimizer":
        trainer.add_callback(SlowOptimizer())
    elif where == "rewards/vowels" or (where == "wait" and trainer.args.process_index == 1):
        trainer.reward_funcs[0] = delayed(trainer.reward_funcs[0], DELAY)
    return step_times(trainer)
