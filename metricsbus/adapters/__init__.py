"""Adapters turn a trainer's calls into observations. They alone know TRL's private names."""

from metricsbus.adapters.protocol import Adapter
from metricsbus.observations.offline import Pairs, Supervised
from metricsbus.observations.online import PolicyUpdate, Rollouts
from metricsbus.observations.tokens import Scored

__all__ = ["Adapter", "Pairs", "PolicyUpdate", "Rollouts", "Scored", "Supervised"]
