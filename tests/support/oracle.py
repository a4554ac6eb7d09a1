"""The metrics by their definitions: one sequence at a time, in float64, with no batch and no code of ours."""

import copy
import math
import statistics
from statistics import fmean

import torch


def token_values(model, prompt, completion):
    """For each completion token: its log-prob, the entropy, the mean logit, and whether it was the first choice."""
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, *completion]])).logits[0, len(prompt) - 1 : -1]
    logp = logits.log_softmax(-1)
    return [
        {"logp": p[t].item(), "entropy": -(p.exp() @ p).item(), "logit": z.mean().item(), "top": z.argmax().item() == t}
        for t, p, z in zip(completion, logp, logits, strict=True)
    ]


def double(model):
    return copy.deepcopy(model).double().eval()


def softplus(x):
    return math.log1p(math.exp(x))


def dpo(policy, reference, rows, beta=0.1, loss="sigmoid"):
    policy, reference = double(policy), double(reference)
    sides = {}
    for side in ("chosen", "rejected"):
        ours, theirs = ([token_values(m, r["prompt_ids"], r[f"{side}_ids"]) for r in rows] for m in (policy, reference))
        logps, refs = ([sum(token["logp"] for token in tokens) for tokens in part] for part in (ours, theirs))
        sides[side] = (ours, logps, [a - b for a, b in zip(logps, refs, strict=True)])
    (good, good_logps, up), (bad, bad_logps, down) = sides.values()
    margins = [beta * (a - b) for a, b in zip(up, down, strict=True)]
    per_token = [a / len(x) - b / len(y) for a, b, x, y in zip(up, down, good, bad, strict=True)]
    losses = {
        "sigmoid": [softplus(-margin) for margin in margins],
        "hinge": [max(0, 1 - margin) for margin in margins],
        "ipo": [(gap - 1 / (2 * beta)) ** 2 for gap in per_token],
    }
    gaps = [len(x) - len(y) for x, y in zip(good, bad, strict=True)]
    varied = len(set(gaps)) > 1 and len(set(margins)) > 1
    return {
        "loss": fmean(losses[loss]),
        "rewards/chosen": beta * fmean(up),
        "rewards/rejected": beta * fmean(down),
        "rewards/margins": fmean(margins),
        "rewards/accuracies": fmean(margin > 0 for margin in margins),
        "logps/chosen": fmean(good_logps),
        "logps/rejected": fmean(bad_logps),
        "logits/chosen": fmean(token["logit"] for tokens in good for token in tokens),
        "logits/rejected": fmean(token["logit"] for tokens in bad for token in tokens),
        "entropy": fmean(token["entropy"] for tokens in good + bad for token in tokens),
        "mean_token_accuracy": fmean(token["top"] for tokens in good for token in tokens),
        "pairs/chosen_below_reference": fmean(ratio < 0 for ratio in up),
        "pairs/margin_length_correlation": statistics.correlation(margins, gaps) if varied else None,
        "rewards/margins/stderr": statistics.stdev(margins) / math.sqrt(len(rows)) if len(rows) > 1 else None,
    }


def without(values, *keys):
    return {key: value for key, value in values.items() if key not in keys}


def grpo(policy, reference, groups, weights, old, beta, loss="dapo", cap=8, epsilon=0.2):
    """`groups` hold completions: dicts of `prompt`, `ids`, and `rewards` by name. Every old log-prob is `old`."""
    policy, reference = double(policy), double(reference)
    rows, flat = [], []
    for group in groups:
        totals = []
        for row in group:
            given = [weights[name] * value for name, value in row["rewards"].items() if value is not None]
            totals.append(sum(given) if given else None)
        known = [total for total in totals if total is not None]
        deviation = statistics.stdev(known) if len(known) > 1 else None
        for row, total in zip(group, totals, strict=True):
            gain = 0 if total is None or deviation is None else (total - fmean(known)) / (deviation + 1e-4)
            ours, theirs = (token_values(model, row["prompt"], row["ids"]) for model in (policy, reference))
            for token, other in zip(ours, theirs, strict=True):
                ratio, gap = math.exp(token["logp"] - old), other["logp"] - token["logp"]
                token["kl"] = (math.exp(gap) - gap - 1) * ratio
                token["low"], token["high"] = gain < 0 and ratio < 1 - epsilon, gain > 0 and ratio > 1 + epsilon
                clipped = min(max(ratio, 1 - epsilon), 1 + epsilon)
                token["loss"] = beta * token["kl"] - min(ratio * gain, clipped * gain)
            rows.append(row | {"total": total, "tokens": ours})
            flat.append(deviation == 0)
    tokens = [token for row in rows for token in row["tokens"]]
    losses = {
        "dapo": fmean(token["loss"] for token in tokens),
        "grpo": fmean(fmean(token["loss"] for token in row["tokens"]) for row in rows),
        "dr_grpo": sum(token["loss"] for token in tokens) / (len(rows) * cap),
    }
    totals = [row["total"] for row in rows if row["total"] is not None]
    values = {
        "loss": losses[loss],
        "reward": fmean(totals),
        "reward_std": statistics.stdev(totals),
        "frac_reward_zero_std": fmean(flat),
        "completions/clipped_ratio": fmean(row["ids"][-1] != 1 for row in rows),
        "entropy": fmean(token["entropy"] for token in tokens),
        "kl": fmean(token["kl"] for token in tokens),
        "clip_ratio/low_mean": fmean(token["low"] for token in tokens),
        "clip_ratio/high_mean": fmean(token["high"] for token in tokens),
        "clip_ratio/region_mean": fmean(token["low"] or token["high"] for token in tokens),
        "clip_ratio/low_min": min(fmean(token["low"] for token in row["tokens"]) for row in rows),
        "clip_ratio/high_max": max(fmean(token["high"] for token in row["tokens"]) for row in rows),
    }
    for name, reduce in (("mean", fmean), ("min", min), ("max", max)):
        values[f"completions/{name}_length"] = reduce([len(row["ids"]) for row in rows])
        values[f"completions/{name}_terminated_length"] = reduce([len(r["ids"]) for r in rows if r["ids"][-1] == 1])
    for name in weights:
        given = [row["rewards"][name] for row in rows if row["rewards"][name] is not None]
        values |= {f"rewards/{name}/mean": fmean(given), f"rewards/{name}/std": statistics.stdev(given)}
    return values
