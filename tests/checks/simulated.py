"""Made-up records, whose faults are known because they are put there."""

import math
import random
from dataclasses import dataclass, field
from statistics import fmean, stdev

from metricsbus.checks import check
from metricsbus.common.entry import Entry, Example
from metricsbus.store.facts import CorrectRule, DatasetFacts, Ending, Evaluation, Facts, RewardFunction
from metricsbus.store.folder import FORMAT
from metricsbus.store.write_run import write_run
from metricsbus.text.content import Content

WORDS = ["so", "we", "get", "then", "it", "is", "now", "well"]


@dataclass
class Rollout:
    """What a fault may change. ``rewards`` is filled in from ``is_right`` unless it does."""

    step: int
    prompt: int
    answer: str
    is_right: bool
    text: str
    entropy: float
    length: int
    is_cut: bool = False
    rewards: dict = field(default_factory=dict)
    cells: dict = field(default_factory=dict)


def grpo(path, fault=None, *, steps=30, prompts=4, size=4, every=1, seed=0, skill=lambda step: 0.0, pool=10**6, **more):
    """The verdict on a run in which a prompt is solved with a chance of sigmoid(skill + its own ease).

    ``more`` may hold ``args``, ``facts``, ``scale`` (applied to each reward), ``column`` (the answer's name, or None),
    ``keeps_examples``, ``logged`` (more values, from the step) and ``evals``
    (each evaluation's skill by step, on ``eval_prompts``).
    """
    rng, scale, column = random.Random(seed), more.get("scale", float), more.get("column", "answer")
    examples, entries, evaluations = [], [], {}

    def group(step, prompt, level, split="train", label=None):
        about = random.Random(f"{seed} {prompt}")
        ease, value = about.gauss(0, 1.5), about.choice([about.randint(-30, 99), about.randint(1, 3000)])
        rollouts = []
        for _ in range(size):
            is_right = rng.random() < 1 / (1 + math.exp(-level - ease))
            words = rng.choices(WORDS, k=rng.randint(3, 9))
            text = f"{' '.join(words)} answer {value + (0 if is_right else rng.randint(1, 9)):,}"
            rollouts.append(Rollout(step, prompt, str(value), is_right, text, rng.uniform(0.8, 1.2), len(words) + 3))
            rollouts[-1].rewards["accuracy"] = float(is_right)
            if fault and split == "train":
                fault(rollouts[-1], rng)
        given = [{name: x if x is None else scale(x) for name, x in one.rewards.items()} for one in rollouts]
        totals = [sum(filter(None, one.values())) if set(one.values()) != {None} else None for one in given]
        mean, number = fmean([total for total in totals if total is not None] or [0]), len(examples) // size
        for one, rewards, total in zip(rollouts, given, totals, strict=True):
            cells = {
                "prompt": Content(f"Question {prompt}"),
                "completion": one.text if isinstance(one.text, Content) else Content(one.text),
                "group": number,
                "reward": total,
                "advantage": 0.0 if total is None else total - mean,
                "correct": None if rewards["accuracy"] is None else rewards["accuracy"] > 0,
                "length": one.length,
                "entropy": one.entropy,
                "finish_reason": "length" if one.is_cut else "stop",
                **{f"rewards/{name}": value for name, value in rewards.items()},
                **({column: Content(one.answer)} if column else {}),
                **one.cells,
            }
            roles = dict.fromkeys({column, *one.cells} - {None, "slice", "kl"}, "dataset")
            identity = {"step": step, "split": split, "evaluation": label, "prompt_id": f"{prompt:016x}"}
            examples.append(Example(**identity, cells=cells, from_dataset=frozenset({"prompt"}), roles=roles))

    for step in range(steps + 1):
        for index in range(prompts if step else 0):
            group(step, ((step - 1) * prompts + index) % pool, skill(step))
        if step and (step % every == 0 or step == steps):
            last = entries[-1][0].step if entries else 0
            entries.append(
                (_log(step, [one for one in examples if one.step > last and one.split == "train"], size), None)
            )
            entries[-1][0].metrics.update(more.get("logged", lambda step: {})(step))
        if step in more.get("evals", {}):
            label = f"eval-{step}"
            for prompt in more.get("eval_prompts", range(10**7, 10**7 + 150)):
                group(step, prompt, more["evals"][step], "eval", label)
            evaluations[label] = Evaluation("eval", step, step, of_training_set=more.get("of_training_set", False))
            entries.append((Entry(step=step, split="eval", time=step, metrics={"eval_loss": 0.0}), label))
    functions = {name.removeprefix("rewards/"): RewardFunction() for name in examples[0].cells if "rewards/" in name}
    facts = {"kind": "rollouts", "method": "grpo", "rewards": functions, "evaluations": evaluations}
    facts |= {"correct": CorrectRule("accuracy" if len(functions) > 1 else None), "ending": Ending("finished", steps)}
    args = {"num_generations": size, "shuffle_dataset": True, "temperature": 1.0} | more.get("args", {})
    kept = examples if more.get("keeps_examples", True) else []
    write_run(path, {"args": args}, entries, kept, Facts(format=FORMAT, **facts | more.get("facts", {})))
    return check(path)


def _log(step, examples, size):
    rewards = [one.cells["reward"] for one in examples if one.cells["reward"] is not None]
    groups = [{one.cells["reward"] for one in examples[n : n + size]} for n in range(0, len(examples), size)]
    metrics = {
        "frac_reward_zero_std": fmean(len(group) == 1 for group in groups),
        "completions/clipped_ratio": fmean(one.cells["finish_reason"] == "length" for one in examples),
        "entropy": fmean(one.cells["entropy"] for one in examples),
        "grad_norm": 1.0,
    }
    if len(rewards) > 1:
        metrics |= {"reward": fmean(rewards), "reward_std": stdev(rewards)}
    return Entry(step=step, split="train", time=step, metrics=metrics, counts=dict.fromkeys(metrics, len(examples)))


def dpo(path, fault=None, *, steps=30, pairs=8, seed=0, dropped=0, **args):
    """The verdict on a run whose margins grow slowly from 0. ``fault`` may change a pair's cells."""
    rng, examples = random.Random(seed), []
    for step in range(1, steps + 1):
        for _ in range(pairs):
            drift = 0.01 * (step - 1)
            cells = {"chosen_reward": drift * rng.gauss(0.5, 1), "rejected_reward": drift * rng.gauss(-0.5, 1)}
            cells |= {"chosen_length": rng.randint(5, 40), "rejected_length": rng.randint(5, 40)}
            cells |= {"truncated": False, "same_tokens": False}
            if fault:
                fault(step, cells, rng)
            cells["margin"] = cells["chosen_reward"] - cells["rejected_reward"]
            examples.append(Example(step=step, split="train", prompt_id=f"{len(examples):016x}", cells=cells))
    entries = [Entry(step=steps, split="train", time=0, metrics={"loss": 0.6, "grad_norm": 1.0})]
    facts = Facts(
        format=FORMAT,
        kind="pairs",
        method="dpo",
        dtype="float32",
        training_set=DatasetFacts(rows=len(examples), dropped=dropped),
        ending=Ending("finished", steps),
    )
    write_run(path, {"args": {"beta": 0.1, "max_length": 64} | args}, entries, examples, facts)
    return check(path)


def found(result):
    return [(problem["name"], problem["step"]) for problem in result["problems"]]


def skipped(result):
    return {one["name"]: one["reason"] for one in result["skipped"]}
