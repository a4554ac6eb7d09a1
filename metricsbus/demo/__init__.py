"""``metricsbus demo``: stock TRL trainers on several ranks, with the one line added."""
