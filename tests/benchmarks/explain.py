"""The figures of explain in docs/reference/performance.md.

python -m tests.benchmarks.explain [FOLDER]    # keeps the two large runs in FOLDER, to use again
"""

import copy
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import tests.conftest  # noqa: F401
from metricsbus.analysis.explain import explain
from metricsbus.common.entry import Example
from metricsbus.store.write_run import write_run
from metricsbus.text.content import Content
from tests.analysis import planted
from tests.benchmarks.asking import BUILD
from tests.support import gsm8k

BUILD_PAIRS = "import sys, tests.benchmarks.explain as explain; explain.large_pairs(sys.argv[1])"


def planted_loopholes(folder, seed=0):
    """For each loophole, its place among the findings, the steps trained, and its greatest share of five steps."""
    from tests.support import loopholes

    model, results = loopholes.pretrained(seed), {}
    for name, loophole in loopholes.LOOPHOLES.items():
        shares = loopholes.train(Path(folder, name), copy.deepcopy(model), loophole, seed)
        findings = explain(Path(folder, name))["patterns"]
        place = next((place for place, found in enumerate(findings, 1) if loophole.named_by(found)), None)
        peak = max(fmean(shares[start : start + 5]) for start in range(len(shares) - 4))
        results[name] = {"place": place, "findings": len(findings), "steps": len(shares), "share": round(peak, 3)}
    return results


def shuffled(seed):
    """The findings on GSM8K's four solutions to each question, with their marks dealt out anew within each four."""
    rng, rows = random.Random(seed), []
    for question in gsm8k.questions():
        marks = rng.sample([question[source]["is_correct"] for source in gsm8k.SOURCES], 4)
        rows += [(question[s]["solution"], {"accuracy": mark}) for s, mark in zip(gsm8k.SOURCES, marks, strict=True)]
    remaining = iter(rows)
    with tempfile.TemporaryDirectory() as folder:
        return explain(planted.grpo(folder, lambda *_: next(remaining), len(rows) // 4, size=4))["patterns"]


def large_pairs(path, count=20_000, size=25_000):
    """A DPO run of ``count`` distinct pairs, with ``size`` characters a side: 1 GB by default."""
    rng = random.Random(0)
    corpus = planted.prose(rng, 400_000, 400_000)

    def text(number):
        start = rng.randrange(len(corpus) - size)
        return Content(f"{number} {corpus[start : start + size]}")

    def example(number):
        sides = {"prompt": Content(f"question {number}"), "chosen": text(number), "rejected": text(number)}
        cells = sides | {"margin": rng.gauss(1, 1), "chosen_length": size // 4, "rejected_length": size // 4}
        identity = {"step": number // 8 + 1, "split": "train", "prompt_id": str(number), "dataset_row": number}
        return Example(**identity, cells=cells, from_dataset=frozenset(sides))

    if not Path(path).exists():
        write_run(path, {"method": "dpo"}, (), map(example, range(count)))


def at_size(path):
    """The whole command, in a process of its own."""
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "metricsbus", "explain", path, "--json"], stdout=subprocess.PIPE
    ) as run:
        result = json.load(run.stdout)
        usage = os.wait4(run.pid, 0)[2]
    return {
        "seconds": round(time.perf_counter() - started, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_mib": round(usage.ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)),
        "searched": result["searched"],
        **{
            field: [finding["pattern"] for finding in result[field]]
            for field in ("changes", "patterns", "penalised", "slice_patterns")
        },
    }


def main():
    with tempfile.TemporaryDirectory() as folder:
        million = Path(*sys.argv[1:2] or [folder], "million")
        subprocess.run([sys.executable, "-c", BUILD, million], check=True)
        print("a million rollouts:", at_size(million), flush=True)
        pairs = million.with_name("pairs")
        subprocess.run([sys.executable, "-c", BUILD_PAIRS, pairs], check=True)
        print("pairs with 1 GB of text:", at_size(pairs), flush=True)
        for seed in range(3):
            for name, result in planted_loopholes(Path(folder, str(seed)), seed).items():
                print(f"seed {seed}, {name}: {result}", flush=True)
    if gsm8k.PATH.exists():
        print("of 100 shuffles of GSM8K, with any finding:", sum(bool(shuffled(seed)) for seed in range(100)))


if __name__ == "__main__":
    main()
