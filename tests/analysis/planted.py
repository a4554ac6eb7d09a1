"""Made-up runs in which the truth is known, because the test writes the reward."""

import math
import random
import statistics

from metricsbus.common.entry import Example
from metricsbus.store.run import write_run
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


def cell(completion):
    return completion if isinstance(completion, Content) else content_of(completion, str, generated=True)


def grpo(path, draw, groups=100, size=8, prompts=None, weights=None, seed=0, text=True, split="train", entries=()):
    """``draw(rng, prompt, progress)`` gives a completion, its rewards by function, and perhaps more cells."""
    rng, weights, examples = random.Random(seed), weights or {}, []
    for group in range(groups):
        prompt = group % (prompts or groups)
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
    write_run(path, {"method": "grpo", "reward_weights": weights}, entries, examples)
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
