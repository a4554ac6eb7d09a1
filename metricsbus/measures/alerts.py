"""These have moved to ``checks/live.py``."""

from metricsbus.checks.live import Alerts, thresholds_from

__all__ = ["Alerts", "thresholds_from"]
