"""Picks the sinks that go with a Trainer's reporters."""

from typing import Any

from metricsbus.sinks.base import Sink
from metricsbus.sinks.optional import require
from metricsbus.sinks.tensorboard import TensorBoardSink
from metricsbus.sinks.wandb import WandbSink


def from_trainer(trainer: Any) -> list[Sink]:
    """A sink for each reporter that the Trainer holds, from ``report_to`` or added by hand. Nothing is opened yet."""
    from transformers.integrations import TensorBoardCallback, WandbCallback

    callbacks = trainer.callback_handler.callbacks
    sinks: list[Sink] = [
        TensorBoardSink(callback, trainer.args.output_dir)
        for callback in callbacks
        if isinstance(callback, TensorBoardCallback)
    ]
    asked = trainer.args.report_to or []
    # A TensorBoardCallback that exists has found a writer, which may be tensorboardX's.
    if "tensorboard" in asked and not sinks:
        require("tensorboard", "Reporting to TensorBoard")
    if any(isinstance(callback, WandbCallback) for callback in callbacks):
        sinks.append(WandbSink())
    elif "wandb" in asked:
        require("wandb", "Reporting to W&B")
    return sinks
