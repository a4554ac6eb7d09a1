"""What each of 2 ranks holds of the policy, the reference and the optimizer's state, under FSDP2 and under DDP.

python -m tests.benchmarks.fsdp
"""

import json
import tempfile
from pathlib import Path

from transformers import TrainerCallback

import tests.conftest  # noqa: F401
from tests.support import fsdp, tiny
from tests.support.ranks import run_ranks
from tests.trainers.support import build

#: 5.2 million weights, a fifth of them in the embeddings and the head.
SIZES = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
METHODS = {"DPO": {}, "GRPO": {"beta": 0.1}}


class Held(TrainerCallback):
    """The most bytes held between two steps."""

    def __init__(self, trainer):
        self.trainer, self.most = trainer, 0

    def on_step_end(self, *args, **kwargs):
        self.most = max(self.most, fsdp.held_bytes(self.trainer))


def held_by_this_rank(folder):
    found = {}
    for method, method_options in METHODS.items():
        for way in (fsdp.DDP, fsdp.OPTIONS, fsdp.LOADED):
            with fsdp.spread(way, folder) as (model, options):
                options |= method_options | {"max_steps": 2, "padding_free": True}
                trainer = build(method, folder / "out", options, model=model)
                trainer.add_callback(held := Held(trainer))
                trainer.train()
            found[method, way] = held.most
    return found


def measure() -> dict:
    """For each method and way in: the fuller rank's bytes as `ours`, DDP's as `peer`, and their `ratio`."""
    with tempfile.TemporaryDirectory() as folder:
        tiny.model(**SIZES).save_pretrained(folder)
        by_rank = run_ranks(2, held_by_this_rank, Path(folder), timeout=900)
    most = {run: max(found[run] for found in by_rank) for run in by_rank[0]}
    return {
        f"{method}, {way}": {"ours": ours, "peer": most[method, fsdp.DDP], "ratio": ours / most[method, fsdp.DDP]}
        for (method, way), ours in most.items()
        if way != fsdp.DDP
    }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
