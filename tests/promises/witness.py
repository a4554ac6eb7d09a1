"""The oracle of the differential test. It watches a run without the bus, on one rank, and uses no code of ours.

Each of TRL's values is right for its own microbatch. So a window's value is those values pooled with the weights that
docs/reference/metrics.md gives, or for rewards and lengths the statistic of everything that the reward functions saw.
"""

import math
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from tests.promises.oddities import NAMES, lists_of
from tests.support import tiny

ONLINE = ("grpo", "rloo", "gmpo")


@dataclass
class Window:
    #: For each key, its ``(value, weight)`` pairs.
    values: dict = field(default_factory=lambda: defaultdict(list))
    #: For each completion, its token ids and its reward by function.
    completions: list = field(default_factory=list)
    #: For each of Online DPO's pairs, its values by key.
    pairs: list = field(default_factory=list)


class Witness:
    def __init__(self, trainer, method, exact_loss):
        self.trainer, self.method, self.exact_loss = trainer, method, exact_loss
        self.open, self.inputs = {"": Window(), "eval_": Window()}, None
        self.rollout_tokens, self.passes = 0, []
        #: The right value of each key, by step.
        self.expected = defaultdict(dict)
        heard = {"training_step": self._train, "prediction_step": self._predict, "log": self._log}
        heard |= {"compute_loss": self._loss} | ({"_calculate_rewards": self._rewards} if method in ONLINE else {})
        if method == "online_dpo":
            heard |= {"_forward": self._forward, "_calculate_rewards_from_functions": self._scores}
        for name, listener in heard.items():
            setattr(trainer, name, _passing(getattr(trainer, name), listener))

    def _loss(self, compute, model, inputs, *args, **kwargs):
        self.inputs = dict(inputs)
        return compute(model, inputs, *args, **kwargs)

    def _rewards(self, score, inputs, prompts, completions, completion_ids):
        rewards = score(inputs, prompts, completions, completion_ids)
        window = self.open["" if self.trainer.model.training else "eval_"]
        for ids, row in zip(completion_ids, rewards.tolist(), strict=True):
            given = zip(self.trainer.reward_func_names, row, strict=True)
            window.completions.append((ids, {name: value for name, value in given if not math.isnan(value)}))
        self.rollout_tokens = sum(map(len, completion_ids))
        return rewards

    def _forward(self, forward, model, prompt_ids, prompt_mask, ids, mask, *more):
        logprobs = forward(model, prompt_ids, prompt_mask, ids, mask, *more)
        self.passes.append([row[kept.bool()].sum().item() for row, kept in zip(logprobs.detach(), mask, strict=True)])
        return logprobs

    def _scores(self, score, **kwargs):
        """Online DPO's own values will not do: they sum over padding, and drop rows at the end of an epoch."""
        scores = score(**kwargs)
        completions, self.passes = list(zip(scores.tolist(), *self.passes, strict=True)), []
        half = len(completions) // 2
        for first, second in zip(completions[:half], completions[half:], strict=True):
            ordered = (first, second) if first[0] >= second[0] else (second, first)
            self.open[""].pairs.append(_of_pair(*ordered, self.trainer.beta))
        return scores

    def _train(self, step, model, inputs, *args, **kwargs):
        model.train()
        return self._microbatch("", step, model, inputs, *args, **kwargs)

    def _predict(self, step, model, inputs, *args, **kwargs):
        examples = self._examples(inputs)
        result = self._microbatch("eval_", step, model, inputs, *args, **kwargs)
        weight = self._weight("loss", examples) if self.exact_loss else examples
        self.open["eval_"].values["loss"].append((result[0].item(), weight))
        return result

    def _microbatch(self, prefix, step, model, inputs, *args, **kwargs):
        examples, (lists, own_prefix) = self._examples(inputs), lists_of(self.trainer)
        before = {key: len(values) for key, values in lists.items()}
        result = step(model, inputs, *args, **kwargs)
        for key, values in lists.items():
            name = key.removeprefix(own_prefix)
            fresh = values[before.get(key, 0) :]
            self.open[prefix].values[name] += [(float(value), self._weight(name, examples)) for value in fresh]
        return result

    def _examples(self, inputs):
        rows = len(inputs) if isinstance(inputs, list) else len(next(iter(inputs.values())))
        return rows // 2 if self.method in ("dpo", "reward") else rows

    def _weight(self, key, examples):
        if self.method == "sft" and key in ("entropy", "mean_token_accuracy", "loss"):
            return (self.inputs["labels"][:, 1:] != -100).sum().item()
        if self.method in (None, "sft", "reward", "online_dpo"):
            return examples
        if (self.method, key) == ("rloo", "kl"):
            return self.rollout_tokens
        tokens = self.inputs["completion_mask"].sum(1)
        if self.method in ONLINE:
            by_token = ["entropy", "kl"] + ["loss"] * (self.method == "grpo")
            by_token += [f"clip_ratio/{side}_mean" for side in ("low", "high", "region") if self.method != "rloo"]
            return tokens.sum().item() if key in by_token else examples
        good = self.inputs["label"] if self.method == "kto" else [True] * examples + [False] * examples
        sides = {"chosen": [bool(flag) for flag in good], "rejected": [not flag for flag in good]}
        weights = {"entropy": tokens.sum().item(), "mean_token_accuracy": tokens[sides["chosen"]].sum().item()}
        for side, rows in sides.items():
            weights |= {f"logits/{side}": tokens[rows].sum().item()}
            weights |= {f"logps/{side}": sum(rows), f"rewards/{side}": sum(rows)}
        return weights.get(key, examples)

    def _log(self, log, logs, *args, **kwargs):
        prefix = "eval_" if "eval_runtime" in logs else ""
        window, self.open[prefix] = self.open[prefix], Window()
        log(logs, *args, **kwargs)
        logged = self.trainer.state.log_history[-1]
        values = {
            key: _pooled(key, pairs)
            for key, pairs in window.values.items()
            if key == "loss" or _is_plain_mean(logged.get(prefix + key), pairs)
        }
        if self.method == "kto" and {"rewards/chosen", "rewards/rejected"} <= values.keys():
            values["rewards/margins"] = values["rewards/chosen"] - values["rewards/rejected"]
        values |= _of_completions(window.completions) if window.completions else {}
        for key in window.pairs[0] if window.pairs else ():
            values[key] = statistics.fmean(pair[key] for pair in window.pairs)
        self.expected[self.trainer.state.global_step] |= {prefix + key: value for key, value in values.items()}


def _passing(method, listener):
    return lambda *args, **kwargs: listener(method, *args, **kwargs)


def _is_plain_mean(logged, pairs):
    """Any other value is the trainer's own reduction, and nothing may replace it."""
    known = [value for value, _ in pairs if not math.isnan(value)]
    return bool(known) and logged is not None and math.isclose(logged, statistics.fmean(known), abs_tol=1e-5)


def _pooled(key, pairs):
    pairs = [(value, weight) for value, weight in pairs if not math.isnan(value)]
    # What a user's key is called says nothing of its reduction.
    words = [] if key in NAMES else re.split("[/_]", key)
    if "max" in words or "min" in words:
        return (max if "max" in words else min)(value for value, _ in pairs)
    return statistics.fmean(*zip(*pairs, strict=True))


def _of_pair(chosen, rejected, beta):
    """Each side is its score, its log-prob and the reference's."""
    (high, good, good_reference), (low, bad, bad_reference) = chosen, rejected
    up, down = good - good_reference, bad - bad_reference
    return {
        "logps/chosen": good,
        "logps/rejected": bad,
        "rewards/chosen": beta * up,
        "rewards/rejected": beta * down,
        "rewards/margins": beta * (up - down),
        "rewards/accuracies": up > down,
        "objective/kl": (up + down) / 2,
        "objective/entropy": -(good + bad) / 2,
        "objective/non_score_reward": -beta * (up + down) / 2,
        "objective/rlhf_reward": (high + low - beta * (up + down)) / 2,
    }


def _of_completions(completions):
    values = {}
    totals = [sum(rewards.values()) for _, rewards in completions if rewards]
    series = {("reward", "reward_std"): totals}
    for name in {name for _, rewards in completions for name in rewards}:
        series[f"rewards/{name}/mean", f"rewards/{name}/std"] = [own[name] for _, own in completions if name in own]
    for (mean, deviation), numbers in series.items():
        values |= {mean: statistics.fmean(numbers)} if numbers else {}
        values |= {deviation: statistics.stdev(numbers)} if len(numbers) > 1 else {}
    finished = [len(ids) for ids, _ in completions if ids[-1] in (tiny.EOS, tiny.PAD)]
    for name, lengths in (("length", [len(ids) for ids, _ in completions]), ("terminated_length", finished)):
        for word, reduce in (("mean", statistics.fmean), ("min", min), ("max", max)) if lengths else ():
            values[f"completions/{word}_{name}"] = reduce(lengths)
    return values
