"""Thin DPO, GRPO and Online DPO trainers on the core, called as TRL's are."""

from importlib.metadata import PackageNotFoundError, version

from packaging.version import Version

__all__ = ["DPOConfig", "DPOTrainer", "GRPOConfig", "GRPOTrainer", "OnlineDPOConfig", "OnlineDPOTrainer"]


def _require(package: str, oldest: str) -> None:
    try:
        found = version(package)
    except PackageNotFoundError:
        found = None
    if found is None or Version(found).release < Version(oldest).release:
        raise ImportError(
            f"metricsbus.trainers needs {package} {oldest} or newer, and found {found or 'none'}. "
            "MetricsBus and metricsbus.core do not."
        )


_require("trl", "1.20")
_require("transformers", "5.27")

from metricsbus.trainers.configs import DPOConfig, GRPOConfig, OnlineDPOConfig  # noqa: E402
from metricsbus.trainers.dpo import DPOTrainer  # noqa: E402
from metricsbus.trainers.grpo import GRPOTrainer  # noqa: E402
from metricsbus.trainers.online_dpo import OnlineDPOTrainer  # noqa: E402
