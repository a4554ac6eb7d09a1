"""How long the report of a 10,000-step run takes to write and to open: `python -m tests.benchmarks.report`."""

import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from metricsbus.viewer.report import write_report
from tests.support.readback import chromium
from tests.viewer import pages
from tests.viewer.runs import exact, record

STEPS, KEYS, ROWS, TOKENS = 10_000, 40, 32, 256


def entries():
    """Random values and words, which compress worse than a real run's."""
    rng = np.random.default_rng(0)
    words = np.array([" " + "".join(rng.choice(list("etaoinshrdlu"), rng.integers(2, 7))) for _ in range(5000)])
    keys = ["reward", "loss", "kl", "entropy", *(f"group{i % 6}/metric{i}" for i in range(KEYS - 4))]

    def row():
        text = rng.choice(words, TOKENS).tolist()
        scores = {name: rng.normal(size=TOKENS).round(4).tolist() for name in ("logprob", "entropy", "logratio")}
        cells = {"prompt": "".join(rng.choice(words, 60)), "completion": "".join(text), "reward": rng.random()}
        return cells | {"length": TOKENS, "tokens": {"completion": {"text": text, **scores}}}

    for step in range(1, STEPS + 1):
        for split, start, every, table_every in (("train", "", 1, 10), ("eval", "eval_", 500, 500)):
            if step % every == 0:
                values = step / STEPS + rng.normal(0, 0.1, KEYS)
                fields = exact(256, **{start + key: value for key, value in zip(keys, values.tolist(), strict=True)})
                yield step, split, fields | {"samples": [row() for _ in range(ROWS * (step % table_every == 0))]}


def measure() -> dict:
    """Opening ends when the overview's four charts are drawn. Each is a cold start."""
    with tempfile.TemporaryDirectory() as folder:
        run = record(Path(folder, "run"), entries())
        start = time.perf_counter()
        report = write_report([run], Path(folder, "report.html"))
        written, opened, searched = time.perf_counter() - start, [], []
        for _ in range(3):
            with chromium() as browser:
                page = browser.new_page(viewport={"width": 1440, "height": 900})
                start = time.perf_counter()
                page.goto(report.as_uri())
                page.locator(".chart[data-drawn]").nth(3).wait_for()
                opened.append(time.perf_counter() - start)
                notes = page.locator(".note").first.text_content()
                pages.follow(page, page.get_by_role("link", name="Examples", exact=True))
                start = time.perf_counter()
                pages.search(page, "tea")
                searched.append(time.perf_counter() - start)
                assert page.locator(".sheet mark").count() >= 50
        return {
            "steps": STEPS,
            "record_mb": round(sum(file.stat().st_size for file in run.rglob("*.jsonl")) / 1e6, 1),
            "report_mb": round(report.stat().st_size / 1e6, 1),
            "write_seconds": round(written, 2),
            "open_seconds": round(statistics.median(opened), 2),
            "first_search_seconds": round(statistics.median(searched), 2),
            "thinning": notes,
        }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
