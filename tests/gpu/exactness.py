"""A run in bf16, beside the float64 definitions of its metrics."""

import statistics

import torch
import torch.distributed as dist

from tests.gpu.support import build, dataset
from tests.support import oracle, stock, tiny
from tests.support.runs import assert_has, lines, notices, windows


def unrounded(seed):
    """A bf16 model whose logits are the same in float64, so that any rounding in a metric is not the model's.

    Its embeddings are one-hot and its layers add nothing, so a logit is 4 times one weight of the head.
    """
    model = tiny.model(seed, rms_norm_eps=1e-20).bfloat16()
    with torch.no_grad():
        model.get_input_embeddings().weight.copy_(4 * torch.eye(13, 16))
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
    return model


def measured(name, out, **options):
    """What the run logged and marked, and what it should have logged, in training and in an evaluation."""
    out, generated = out / name, []

    def reward(prompts, completion_ids, **_):
        generated.extend(zip(prompts, completion_ids, strict=True))
        return [len(ids) / 7 for ids in completion_ids]

    # 13 pairs need filler on several ranks. Filler prompts would get completions of their own, so those divide evenly.
    data = dataset(name, 16 if "grpo" in name or "online" in name else 13)
    with notices() as heard:
        trainer = build(name, out, {}, data, unrounded, reward=reward, learning_rate=0.0, logging_steps=99, **options)
        trainer.train()
        trained = windows(trainer)[0], _expected(name, data, generated)
        generated.clear()
        evaluated = trainer.evaluate(), _expected(name, data, generated)
    return {
        "train": trained,
        "eval": evaluated,
        "marks": lines(out, split="eval")[0]["exactness"] if trainer.is_world_process_zero() else None,
        "warnings": heard,
        "device": trainer.model.device.type,
        "engine": type(trainer.model_wrapped).__name__,
        "backend": dist.get_backend() if dist.is_initialized() else None,
    }


def _expected(name, data, generated):
    def ids(text):
        return stock.encoded(tiny.tokenizer(), text)

    def mean(field, sequences):
        policy = oracle.double(unrounded(0))
        return statistics.fmean(token[field] for pair in sequences for token in oracle.token_values(policy, *pair))

    if "sft" in name:
        sequences = [(ids(row["prompt"]), ids(row["completion"] + "<eos>")) for row in data]
        values = {"entropy": mean("entropy", sequences), "mean_token_accuracy": mean("top", sequences)}
        return values | {"loss": -mean("logp", sequences)}
    if "chosen" in data.column_names:
        ends = {"prompt": "", "chosen": "<eos>", "rejected": "<eos>"}
        rows = [{f"{part}_ids": ids(row[part] + end) for part, end in ends.items()} for row in data]
        return oracle.without(oracle.dpo(unrounded(0), unrounded(1), rows), "rewards/margins/stderr")
    if dist.is_initialized():
        by_rank = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, generated)
        generated = [pair for part in by_rank for pair in part]
    lengths = [len(completion) for _, completion in generated]
    values = {"reward": statistics.fmean(lengths) / 7, "reward_std": statistics.stdev(lengths) / 7}
    values |= {"completions/mean_length": statistics.fmean(lengths), "completions/max_length": max(lengths)}
    if "grpo" in name:
        values["entropy"] = mean("entropy", [(ids(prompt), completion) for prompt, completion in generated])
    return values


def assert_exact(result):
    assert result["warnings"] == []
    logged, expected = result["train"]
    assert_has(logged, oracle.without(expected, "loss"))
    logged, expected = result["eval"]
    assert_has(logged, expected, "eval_")
    if result["marks"] is not None:
        assert {result["marks"][f"eval_{key}"] for key in expected} == {"exact"}
