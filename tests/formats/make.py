"""Makes the samples ``resumed`` and ``imported`` with whichever metricsbus is on the path.

Run it as ``python make.py FOLDER``, with the root of a release as PYTHONPATH. Beside each record it writes
``tables.json``: what that release's ``load_run`` gave, which every later release must still give.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from metricsbus import load_run
from metricsbus.cli import main
from tests.support import stock, tiny

TABLES = ("metrics", "examples", "samples", "prompts", "alerts")


def accuracy(completion_ids, **_):
    return [float(len(ids) % 2) for ids in completion_ids]


def resumed(out):
    """GRPO with two eval sets. The checkpoint at step 3 cuts a rollout and a window, and the run goes back to it."""
    config = {"max_steps": 4, "logging_steps": 2, "save_strategy": "steps", "save_steps": 3, "steps_per_generation": 2}
    config |= {"eval_strategy": "steps", "eval_steps": 2, "per_device_train_batch_size": 4}
    bus = {"slice_by": "source", "max_samples": 2, "diagnostics": ["groups"]}
    evals = {"a": tiny.prompts(2, seed=1), "b": tiny.prompts(2, seed=2)}
    for resume in (None, f"{out}/checkpoint-3"):
        stock.grpo(out, bus, [accuracy, stock.by_number], tiny.prompts(8), evals, **config).train(resume)


def imported(out):
    """Two steps of verl's dumps."""
    os.mkdir("dumps")
    for step in (1, 2):
        rows = [
            {"input": f"{a} + {step}?", "output": str(a + guess), "score": float(guess == step), "step": step}
            for a in (3, 4)
            for guess in (1, 2)
        ]
        Path(f"dumps/{step}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    main(["import", "dumps", "--output", out])


def tables(run):
    return {
        name: json.loads(load_run(run, name).to_json(orient="split", index=False, double_precision=12))
        for name in TABLES
    }


if __name__ == "__main__":
    samples = Path(sys.argv[1]).resolve()
    os.chdir(tempfile.mkdtemp())
    for make in (resumed, imported):
        out = Path(make.__name__)
        make(str(out))
        for path in [*out.glob("metricsbus/**/*"), *out.glob("checkpoint-3/metricsbus_state.json")]:
            if path.is_file() and path.name != "lock":
                (samples / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, samples / path)
        (samples / out / "tables.json").write_text(json.dumps(tables(out), separators=(",", ":")) + "\n")
