"""How the outputs name the Trainer's keys."""

import re

#: Keys that describe the run's progress or its end, and make no useful curve.
BOOKKEEPING = re.compile(r"epoch|total_flos|train_loss|(train_)?(runtime|\w+_per_second)|model_preparation_time")


def tag(key: str) -> str:
    """The name under which the Trainer's reporters file a key: ``eval_a_reward`` is ``eval/a_reward``."""
    phase, mark, rest = key.partition("_")
    return f"{phase}/{rest}" if mark and phase in ("eval", "test") else f"train/{key}"
