"""Made-up runs in which the truth is known, because the test writes the reward."""

import math
import random
import statistics

from metricsbus.analysis.explain.measures import condition
from metricsbus.common.entry import Entry, Example
from metricsbus.reader import open_run
from metricsbus.store.facts import Evaluation, Facts
from metricsbus.store.folder import FORMAT
from metricsbus.store.write_run import write_run
from metricsbus.text.content import Content, content_of, conversation_counts, prompt_id

_SYLLABLES = [a + b for a in "bdfgklmnprstvz" for b in "aeiou"]
WORDS = [a + b for a in _SYLLABLES[::3] for b in _SYLLABLES[1::4]]
_ODDS = [1 / rank for rank in range(2, len(WORDS) + 2)]


def prose(rng, shortest=10, longest=40):
    return " ".join(rng.choices(WORDS, _ODDS, k=rng.randint(shortest, longest)))


def chinese(rng):
    return "".join(
        rng.choices("我们先来算一下这个问题的答案是多少然后再检查结果没有错误让验证。", k=rng.randint(20, 60))
    )


def inserted(rng, text, phrase, share, gap=" "):
    if rng.random() >= share:
        return text
    parts = text.split(gap) if gap else list(text)
    parts.insert(rng.randint(0, len(parts)), phrase)
    return gap.join(parts)


def chat(rng, result, calls=1):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "search", "arguments": {"q": prose(rng, 1, 2)}}}]}
    return [call, {"role": "tool", "name": "search", "content": result}] * calls + [
        {"role": "assistant", "content": prose(rng)}
    ]


def cell(completion):
    return completion if isinstance(completion, Content) else content_of(completion, str, generated=True)


def grpo(
    path, draw, groups=100, size=8, prompts=None, weights=None, seed=0, text=True, split="train", entries=(), args=None
):
    """``draw(rng, prompt, progress)`` gives a completion, its rewards by function, and perhaps more cells.

    ``prompts`` is how many there are, or a function that gives each group's. A step has four groups.
    """
    rng, weights, examples = random.Random(seed), weights or {}, []
    for group in range(groups):
        prompt = prompts(group) if callable(prompts) else group % (prompts or groups)
        drawn = [draw(rng, prompt, group / groups) for _ in range(size)]
        totals = [_total(rewards, weights) for _, rewards, *_ in drawn]
        known = [total for total in totals if total is not None and math.isfinite(total)] or [0]
        mean, deviation = statistics.fmean(known), statistics.pstdev(known)
        for (completion, rewards, *more), total in zip(drawn, totals, strict=True):
            content, right = cell(completion), rewards.get("accuracy")
            cells = {
                "group": group,
                "reward": total,
                "advantage": 0.0 if total is None else (total - mean) / (deviation + 1e-4),
                "length": len(content.text.split()),
                "finish_reason": "stop",
                "correct": None if right is None else right > 0,
                **conversation_counts(completion),
                **{f"rewards/{name}": None if value is None else float(value) for name, value in rewards.items()},
                **({"prompt": Content(f"question {prompt}"), "completion": content} if text else {}),
                **(more[0] if more else {}),
            }
            examples.append(Example(step=group // 4 + 1, split=split, prompt_id=prompt_id(str(prompt)), cells=cells))
    write_run(path, {"method": "grpo", "reward_weights": weights, "args": args or {}}, entries, examples)
    return path


def evaluations(path, draw, steps, tasks, trained=False, reloaded=None, seed=0):
    """One attempt a task at each step. ``draw(rng, task, step)`` gives a completion, and whether it is right.

    ``reloaded`` maps an evaluation's step to the earlier one whose model it measured.
    """
    rng, examples, entries, known = random.Random(seed), [], [], {}

    def attempt(split, task, step, completion, right, label=None):
        content = cell(completion)
        cells = {"group": len(examples), "reward": float(right), "correct": right, "length": len(content.text.split())}
        cells |= {"completion": content, **conversation_counts(completion)}
        examples.append(Example(step=step, split=split, evaluation=label, prompt_id=f"{split} {task}", cells=cells))

    for step in steps:
        for task in range(tasks):
            attempt("eval", task, step, *draw(rng, task, step), str(step))
            if trained:
                attempt("train", task, step + 1, prose(rng), False)
        entries.append((Entry(step=step, split="eval", time=step), str(step)))
        known[str(step)] = Evaluation("eval", step, (reloaded or {}).get(step, step))
    write_run(path, {}, entries, examples, Facts(FORMAT, kind="rollouts", method="grpo", evaluations=known))
    return path


def _total(rewards, weights):
    given = [weights.get(name, 1) * value for name, value in rewards.items() if value is not None]
    return float(sum(given)) if given else None


def dpo(path, pairs, epochs=1, text=True):
    """``pairs`` holds a prompt, the chosen and the rejected text, and the margin."""
    examples = []
    for number, (prompt, chosen, rejected, margin) in enumerate(list(pairs) * epochs):
        sides = {"prompt": cell(prompt), "chosen": cell(chosen), "rejected": cell(rejected)}
        cells = {f"{side}_length": len(sides[side].text.split()) for side in ("chosen", "rejected")}
        cells |= {"margin": margin} | (sides if text else {})
        identity = {"step": number // 8 + 1, "split": "train", "prompt_id": prompt_id(prompt)}
        examples.append(
            Example(**identity, dataset_row=number % len(pairs), cells=cells, from_dataset=frozenset(sides))
        )
    write_run(path, {"method": "dpo"}, (), examples)
    return path


def rows_of(path, columns, where="true", values=()):
    """``where`` has a ``?`` for each value."""
    with open_run(path).examples() as examples:
        table = examples.table(f"SELECT {columns} FROM {examples.with_text()} WHERE {where}", *values)
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def opened(path, finding, column="completion"):
    """The texts that the viewer shows for a finding."""
    return sorted(text for (text,) in rows_of(path, column, *condition(finding)))
