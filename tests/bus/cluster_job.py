"""A job of six steps that resumes from its newest checkpoint, and is preempted once. Arguments: a folder, and how."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from tests.support import stock, tiny


class WorkerDies(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 3:
            if args.process_index == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(600)  # as it would wait in a collective under NCCL, until its agent restarts it


class Terminated(TrainerCallback):
    def __init__(self, trainer):
        [self.manager] = [x.jit_manager for x in trainer.callback_handler.callbacks if hasattr(x, "jit_manager")]
        self.manager.kill_wait = 0

    def on_substep_end(self, args, state, control, **_):
        if state.global_step == 3:
            os.kill(os.getpid(), signal.SIGTERM)
            while not self.manager.is_checkpoint_requested:
                time.sleep(0.01)


def job(out, how):
    """Four examples a step."""
    os.makedirs(out, exist_ok=True)
    checkpoint, ranks = get_last_checkpoint(out), int(os.environ.get("WORLD_SIZE", 1))
    options = {"per_device_train_batch_size": 2 // ranks, "gradient_accumulation_steps": 2, "max_steps": 6}
    if how == "dies":
        options |= {"logging_steps": 3, "save_strategy": "steps", "save_steps": 2, "save_only_model": True}
        trainer = stock.plain(out, data=stock.numbers(range(24)), also=with_rows, **options)
    else:
        trainer = stock.dpo(out, data=tiny.pairs(24), logging_steps=2, enable_jit_checkpoint=True, **options)
    if checkpoint is None:
        trainer.add_callback(WorkerDies() if how == "dies" else Terminated(trainer))
    trainer.train(checkpoint)
    return checkpoint, trainer.state.global_step


def with_rows(trainer, inputs):
    trainer.metrics.samples(x=inputs["x"])


if __name__ == "__main__":
    job(*sys.argv[1:])
    Path(sys.argv[1], f"restarts-{os.environ['TORCHELASTIC_RESTART_COUNT']}").touch()
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads can abort an orderly exit
