"""Picks the sinks that go with a Trainer's reporters."""

from importlib.metadata import version
from typing import Any

from packaging.version import Version

from metricsbus.sinks.base import Sink
from metricsbus.sinks.mlflow import MLflowSink, RenamingLog
from metricsbus.sinks.optional import require
from metricsbus.sinks.tensorboard import TensorBoardSink
from metricsbus.sinks.trackers import TablesElsewhere
from metricsbus.sinks.trackio import OLDEST_TRACKIO, TrackioSink
from metricsbus.sinks.wandb import WandbSink

_TITLES = {"tensorboard": "TensorBoard", "wandb": "W&B", "trackio": "Trackio", "mlflow": "MLflow"}


def from_trainer(trainer: Any) -> list[Sink]:
    """A sink for each reporter that the Trainer holds, from ``report_to`` or added by hand. Nothing is opened yet.

    From now on, an ``MLflowCallback`` among them gets its keys under names that MLflow can keep.
    """
    reporters = _reporters(trainer)
    for name in trainer.args.report_to or []:
        # A TensorBoardCallback that exists has found a writer, which may be tensorboardX's.
        if name in _TITLES and name not in reporters:
            require(name, f"Reporting to {_TITLES[name]}")
    sinks: list[Sink] = [TensorBoardSink(callback, trainer.args) for callback in reporters.get("tensorboard", ())]
    others = [name for name in reporters if name not in _TITLES]
    if "wandb" in reporters:
        sinks.append(WandbSink())
    if "trackio" in reporters and Version(version("trackio")) < Version(OLDEST_TRACKIO):
        others.append(f"trackio before {OLDEST_TRACKIO}")
    elif "trackio" in reporters and _goes_public_by_default(trainer.args):
        others.append("trackio's default Space, which is public (set trackio_space_id to None or a name)")
    elif "trackio" in reporters:
        sinks.append(TrackioSink())
    if "mlflow" in reporters:
        sinks.append(MLflowSink())
    for callback in reporters.get("mlflow", ()):
        if "on_log" not in vars(callback):
            callback.on_log = RenamingLog(callback)
    return [*sinks, TablesElsewhere(others, trainer.args)] if others else sinks


def _goes_public_by_default(args: Any) -> bool:
    """In transformers 4.57, Trackio logs to a public Space unless the user says otherwise."""
    default = getattr(type(args), "trackio_space_id", None)
    return default is not None and args.trackio_space_id == default and not args.hub_private_repo


def _reporters(trainer: Any) -> dict[str, list[Any]]:
    """The Trainer's callbacks that report to a tracker, by that tracker's name in ``report_to``."""
    from transformers.integrations import INTEGRATION_TO_CALLBACK

    found: dict[str, list[Any]] = {}
    for callback in trainer.callback_handler.callbacks:
        names = [name for name, kind in INTEGRATION_TO_CALLBACK.items() if isinstance(callback, kind)]
        if names:  # DagsHub's callback is an MLflowCallback too
            found.setdefault(min(names, key=lambda name: name not in _TITLES), []).append(callback)
    return found
