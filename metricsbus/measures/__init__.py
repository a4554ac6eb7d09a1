"""Pure functions from observations to statistics and table rows. Each metric is declared beside its formula."""

# Importing these declares their metrics.
from metricsbus.measures import dpo, grpo, health, rollouts, sequences, timing, work  # noqa: F401
