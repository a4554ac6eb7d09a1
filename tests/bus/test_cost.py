"""What the callback adds to a stock run, counted rather than timed."""

import pytest
from transformers import TrainerCallback

from tests.support import stock, tiny
from tests.support.counting import counting
from tests.support.ranks import run_ranks


def counted(out, method, bus):
    """Collectives and device reads in the second window's steps, and the collectives in its log."""
    marks = []

    class Marks(TrainerCallback):
        def on_log(self, *args, **kwargs):
            marks.append(counts.copy())

        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 4:
                marks.append(counts.copy())

    options = {"max_steps": 4, "logging_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    data = (tiny.pairs if method == "dpo" else tiny.prompts)(48)
    trainer = getattr(stock, method)(out, bus, data=data, **options)
    trainer.add_callback(Marks())
    with counting() as counts:
        trainer.train()
    return marks[1] - marks[0], (marks[2] - marks[1])["collectives"]


def with_and_without(out, method):
    return [counted(out, method, bus) for bus in (None, {"audit": True})]


@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_a_step_gets_no_further_collective_or_read_and_a_log_gets_two_collectives(method, tmp_path):
    for (bare_steps, bare_log), (steps, log) in run_ranks(2, with_and_without, tmp_path, method):
        assert steps == bare_steps and steps["collectives"] > 0 and steps["reads"] > 0
        assert log == bare_log + 2
