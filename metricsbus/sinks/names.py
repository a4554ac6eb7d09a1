"""How the outputs read the Trainer's keys."""

import re
from collections.abc import Collection, Iterator

#: Keys that describe the run's progress or its end, and make no useful curve.
BOOKKEEPING = re.compile(r"epoch|total_flos|train_loss|(train_)?(runtime|\w+_per_second)|model_preparation_time")
SLICE = re.compile(r"(?P<key>.+)/by_(?P<column>[^/]+)/(?P<value>.+)")


def tag(key: str) -> str:
    """The name under which the Trainer's reporters file a key: ``eval_a_reward`` is ``eval/a_reward``."""
    phase, mark, rest = key.partition("_")
    return f"{phase}/{rest}" if mark and phase in ("eval", "test") else f"train/{key}"


def prefix(split: str) -> str:
    return "" if split == "train" else f"{split}_"


def unprefixed(split: str, keys: Collection[str]) -> Iterator[tuple[str, str, str]]:
    """Each key of one log, with its split and its bare name. A log of ``eval_b`` can hold pooled ``eval`` values."""
    own = prefix(split)
    wider = ["eval_", "test_"] if split == "train" else [own[: mark.end()] for mark in re.finditer("_", split)][::-1]
    pooled = next((start for start in wider for key in keys if key.startswith(start) and not key.startswith(own)), None)
    for key in keys:
        start = next((start for start in (own, *wider) if start and key.startswith(start)), "")
        # With a set named "pass", the pooled eval_pass_at_1 is told by its twin eval_pass_pass_at_1.
        if pooled and start == own and own + key.removeprefix(pooled) in keys:
            start = pooled
        yield key, start[:-1] or split, key[len(start) :]
