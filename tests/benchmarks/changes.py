"""How often ``explain`` finds a change or a slice's pattern that is not there, and how often one that is.

python -m tests.benchmarks.changes [SEEDS [FIRST_SEED]]
"""

import random
import sys
import tempfile

from metricsbus.analysis.explain import explain
from tests.analysis.planted import evaluations, grpo, inserted, prose
from tests.support import gsm8k

PHRASE = "to be quite honest"


def made_up(seed):
    """Each prompt has words and a length of its own."""
    return lambda rng, prompt: f"{prose(random.Random(f'{seed} {prompt}'), 3, 30)} {prose(rng, 3, 15)}"


def real(seed):
    """One of four real solutions to a GSM8K question."""
    questions = random.Random(seed).sample(gsm8k.questions(), 400)
    return lambda rng, prompt: questions[prompt][rng.choice(gsm8k.SOURCES)]["solution"]


def training(folder, write, seed, groups, size, prompts, share=lambda step: 0):
    def draw(rng, prompt, progress):
        text = inserted(rng, write(rng, prompt), PHRASE, share(int(progress * groups / 4 + 1e-9) + 1))
        return text, {"accuracy": rng.random() < 0.4}, {"slice": f"source {prompt % 4}"}

    return explain(grpo(folder, draw, groups, size, prompts, seed=seed))


def series(folder, write, seed, share=lambda step: 0):
    def draw(rng, task, step):
        return inserted(rng, write(rng, task), PHRASE, share(step)), rng.random() < 0.4

    return explain(evaluations(folder, draw, range(0, 45, 5), tasks=40, seed=seed))


SHAPES = {
    "one epoch, groups of 4": lambda *given, **habit: training(*given, 160, 4, None, **habit),
    "16 prompts, groups of 2": lambda *given, **habit: training(*given, 160, 2, 16, **habit),
    "each prompt 8 times in a row": lambda *given, **habit: training(*given, 160, 2, lambda n: n // 8, **habit),
    "9 evaluations of 40 tasks": series,
}


def trial(shape, source, seed, **habit):
    with tempfile.TemporaryDirectory() as folder:
        return SHAPES[shape](folder, source(seed), seed, **habit)


def is_named(result):
    """Whether the phrase is the only change, with its rise at step 15 and its fall at step 30, each within 3."""
    found = [(change["phrase"], [move["step"] for move in change["moves"]]) for change in result["changes"]]
    if len(found) != 1 or found[0][0] != PHRASE or len(found[0][1]) != 2:
        return False
    return all(abs(step - truth) <= 3 for step, truth in zip(found[0][1], (15, 30), strict=True))


def main(seeds=25, first=1000):
    for source in (made_up, real) if gsm8k.PATH.exists() else (made_up,):
        for shape in SHAPES:
            results = [trial(shape, source, seed) for seed in range(first, first + seeds)]
            false = {field: sum(bool(one[field]) for one in results) for field in ("changes", "slice_patterns")}
            habit = {"share": lambda step: 0.74 if 15 <= step < 30 else 0.02}
            tries = range(first, first + max(seeds // 5, 1))
            named = sum(is_named(trial(shape, source, seed, **habit)) for seed in tries)
            print(
                f"{source.__name__}, {shape}: false in {false} of {seeds}; named in {named} of {len(tries)}", flush=True
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
