"""Runs whose values are known, on releases of TRL that have no `rollout_func`."""

import math
import multiprocessing
import os
from statistics import fmean, stdev
from types import SimpleNamespace
from unittest import mock

import torch

from tests.support import oracle, ranks, stock, tiny
from tests.support.runs import notices, weights

PROMPTS, EVAL_PROMPTS = tiny.prompts(12), tiny.prompts(5, seed=1)
WEIGHTS = {"paid": 1.0, "even": 0.5}


def on_ranks(counts, function, out):
    """For each count: its folder, and the first rank's result. The ranks fork from here, to spare the imports."""
    with mock.patch.object(ranks, "context", multiprocessing.get_context("fork")):
        return {n: (out / str(n), ranks.run_ranks(n, function, out / str(n), timeout=500)[0]) for n in counts}


def rank_count():
    return int(os.environ.get("WORLD_SIZE", 1))


def finished(trainer):
    with notices() as warned:
        trainer.train()
        trainer.evaluate()
    return SimpleNamespace(logs=trainer.state.log_history, warned=warned, weights=weights(trainer.model))


def with_and_without(make, out, **options):
    """The run with the bus. Its `stock` is the same run without."""
    run = finished(make(out, {}, **options))
    run.stock = finished(make(out / "stock", None, **options))
    return run


def paid(completion_ids, number, **_):
    """No function scores the longest completions of prompt 1, 5 and 9."""
    pairs = zip(completion_ids, number, strict=True)
    return [None if n % 4 == 1 and len(ids) > 4 else len(ids) // 3 + n for ids, n in pairs]


def even(completion_ids, number, **_):
    return [None if n % 2 else float(ids[0] % 2) for ids, n in zip(completion_ids, number, strict=True)]


def grpo(out, bus, scripted=True, kind=None, **options):
    """On two ranks, some groups span both, and the last evaluation batch is partly filler."""
    sizes = {"per_device_train_batch_size": 6 // rank_count(), "per_device_eval_batch_size": 5 - rank_count()}
    config = sizes | {"reward_weights": list(WEIGHTS.values()), "logging_steps": 99, "loss_type": "dapo"} | options
    trainer = stock.grpo(out, bus, [paid, even], PROMPTS, EVAL_PROMPTS, kind, extra={}, **config)

    def generate(input_ids, attention_mask, **_):
        prompts = [ids[mask != 0].tolist() for ids, mask in zip(input_ids, attention_mask, strict=True)]
        made = [torch.tensor(ids) for ids in stock.script(trainer, prompts)]
        return torch.cat([input_ids, torch.nn.utils.rnn.pad_sequence(made, True, tiny.PAD)], 1)

    if scripted:
        trainer.model.generate = generate
    return trainer


def groups_of(prompts):
    """The scripted completions, with what they are paid."""
    groups = []
    for row in prompts:
        prompt = stock.encoded(tiny.tokenizer(), row["prompt"])
        group = [{"row": row, "prompt": prompt, "ids": stock.scripted(prompt, place)} for place in range(2)]
        for one in group:
            one["rewards"] = {f.__name__: f([one["ids"]], [row["number"]])[0] for f in (paid, even)}
            given = [WEIGHTS[name] * x for name, x in one["rewards"].items() if x is not None]
            one["total"] = sum(given) if given else None
        groups.append(group)
    return groups


def rollout_values(groups):
    """As TRL 0.22 to 0.24 define them: no reward counts as 0, and `reward_std` is the mean over groups."""
    rows, totals = [one for group in groups for one in group], [[one["total"] or 0 for one in x] for x in groups]
    ended = [len(one["ids"]) for one in rows if one["ids"][-1] == tiny.EOS]
    values = {
        "reward": fmean(map(fmean, totals)),
        "reward_std": fmean(map(stdev, totals)),
        "frac_reward_zero_std": fmean(stdev(group) == 0 for group in totals),
        "completions/clipped_ratio": 1 - len(ended) / len(rows),
    }
    for name, reduce in (("mean", fmean), ("min", min), ("max", max)):
        values[f"completions/{name}_length"] = reduce([len(one["ids"]) for one in rows])
        values[f"completions/{name}_terminated_length"] = reduce(ended)
    for name in WEIGHTS:
        given = [one["rewards"][name] for one in rows if one["rewards"][name] is not None]
        values |= {f"rewards/{name}/mean": fmean(given), f"rewards/{name}/std": stdev(given)}
    return values


def loss_values(groups, beta):
    """On policy, with the DAPO loss and a KL that has no bias correction."""
    policy, reference, tokens = oracle.double(tiny.model()), oracle.double(tiny.model(1)), []
    for group in groups:
        totals = [one["total"] or 0 for one in group]
        for one, total in zip(group, totals, strict=True):
            advantage = (total - fmean(totals)) / (stdev(totals) + 1e-4)
            passes = (oracle.token_values(model, one["prompt"], one["ids"]) for model in (policy, reference))
            for ours, theirs in zip(*passes, strict=True):
                gap = theirs["logp"] - ours["logp"]
                kl = math.exp(gap) - gap - 1
                tokens.append({"entropy": ours["entropy"], "kl": kl, "loss": beta * kl - advantage})
    return {key: fmean(token[key] for token in tokens) for key in tokens[0]}


def rollout_rows(groups):
    decode = tiny.tokenizer().decode
    rows = []
    for one in [one for group in groups for one in group]:
        text, total = decode(one["ids"], skip_special_tokens=True), -1 if one["total"] is None else one["total"]
        rows.append((one["row"]["prompt"], text, len(one["ids"]), one["row"]["number"], total))
    return sorted(rows)


def stored_rollouts(rows):
    return sorted(zip(rows.prompt, rows.completion, rows.length, rows.number, rows.reward.fillna(-1), strict=True))


def dpo(out, bus, **options):
    sizes = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 4}
    return stock.dpo(out, bus, **sizes | {"logging_steps": 99} | options)


def pair_values(max_length=99):
    """Those that every release logs. The pairs are cut at their ends."""
    encode, rows = tiny.tokenizer().encode, []
    for pair in tiny.pairs():
        prompt = encode(pair["prompt"])
        sides = {f"{x}_ids": [*encode(pair[x]), tiny.EOS][: max_length - len(prompt)] for x in ("chosen", "rejected")}
        rows.append({"prompt_ids": prompt, **sides})
    values = oracle.dpo(tiny.model(), tiny.model(1), rows)
    return oracle.without(values, "entropy", "mean_token_accuracy", "rewards/margins/stderr")


TEXTS = tiny.pairs().rename_column("chosen", "completion").remove_columns("rejected")


def sft(out, bus, **options):
    import trl

    sizes = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 4, "num_train_epochs": 1}
    args = tiny.arguments(trl.SFTConfig, out, **sizes | {"logging_steps": 99, "learning_rate": 0.0} | options)
    data = {"train_dataset": TEXTS, "eval_dataset": TEXTS}
    trainer = trl.SFTTrainer(model=tiny.model(), args=args, processing_class=tiny.tokenizer(), **data)
    return stock._with(trainer, None if bus is None else {"keep": "text"})


def text_losses():
    """For each text, those of its completion's tokens."""
    model, encode = oracle.double(tiny.model()), tiny.tokenizer().encode
    rows = [oracle.token_values(model, encode(x["prompt"]), [*encode(x["completion"]), tiny.EOS]) for x in TEXTS]
    return [[-token["logp"] for token in row] for row in rows]
