import functools
import random

import numpy as np
import pytest
import torch
import trl.trainer.utils
from peft import LoraConfig

from tests.support import oracle, stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import assert_has, lines, no_notices, weights, windows

EVAL_ONLY = ("loss", "rewards/margins/stderr")
SPLITS = [(1, 1, "sigmoid"), (4, 1, "ipo"), (2, 3, "hinge"), (5, 2, "sigmoid")]


def every_split(out):
    results = []
    for size, accumulation, loss in SPLITS:
        with no_notices():
            sizes = {"per_device_train_batch_size": size, "per_device_eval_batch_size": size}
            trainer = stock.dpo(
                out, gradient_accumulation_steps=accumulation, loss_type=loss, logging_steps=99, **sizes
            )
            trainer.train()
            results.append((windows(trainer), trainer.evaluate(), list(trainer.train_dataset)))
    return results


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_key_matches_float64_whatever_the_split(ranks, tmp_path):
    by_rank = run_ranks(ranks, every_split, tmp_path)
    for number, (_, _, loss) in enumerate(SPLITS):
        for [train], evaluated, rows in (results[number] for results in by_rank):
            expected = oracle.dpo(tiny.model(), tiny.model(1), rows, loss=loss)
            assert_has(evaluated, expected, "eval_")
            assert_has(train, oracle.without(expected, *EVAL_ONLY))
    last = lines(tmp_path, split="eval")[-1]
    assert last["counts"]["eval_rewards/margins"] == last["counts"]["eval_loss"] == 13
    assert last["counts"]["eval_entropy"] == sum(len(row["chosen_ids"] + row["rejected_ids"]) for row in rows)
    assert {last["exactness"][f"eval_{key}"] for key in expected} == {"exact"}
    assert lines(tmp_path, split="train")[0]["exactness"]["loss"] == "trainer"


def variants(out):
    results = {}
    lora = {"ref_model": None, "peft_config": LoraConfig(r=2, init_lora_weights=False, target_modules=["v_proj"])}
    for name, options in {
        "peft": {"extra": lora},
        "precomputed": {"precompute_ref_log_probs": True},
        "chat": {"data": tiny.pairs(chat=True)},
        "checkpointed": {"gradient_checkpointing": True},
    }.items():
        with no_notices():
            if name == "precomputed":  # TRL caches these beside the dataset, where all ranks must find them
                options["data"] = tiny.pairs().load_from_disk(out / "pairs")
            trainer = stock.dpo(out, per_device_train_batch_size=3, per_device_eval_batch_size=3, **options)
            trainer.train()
            evaluated = trainer.evaluate()
        policy, reference = tiny.model(), tiny.model(0 if name == "peft" else 1)
        if name == "peft":
            policy.load_state_dict(trainer.model.merge_and_unload().state_dict())
        results[name] = (windows(trainer), evaluated, oracle.dpo(policy, reference, list(trainer.train_dataset)))
    return results


@pytest.mark.parametrize("ranks", [1, 2])
def test_peft_precomputed_references_chats_and_checkpointing(ranks, tmp_path):
    tiny.pairs().save_to_disk(tmp_path / "pairs")
    for [train], evaluated, expected in run_ranks(ranks, variants, tmp_path)[0].values():
        assert expected["rewards/margins"] != 0
        assert_has(evaluated, expected, "eval_")
        assert_has(train, oracle.without(expected, *EVAL_ONLY))


def trained(out, bus):
    trainer = stock.dpo(
        out,
        bus,
        model=tiny.model(attention_dropout=0.2),
        disable_dropout=False,
        learning_rate=1e-2,
        num_train_epochs=3,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=4,
        logging_steps=2,
        eval_strategy="epoch",
    )
    passes, gathers, gather = [], [], torch.distributed.all_gather
    for model in (trainer.model, trainer.ref_model):
        model.model.register_forward_hook(lambda *_: passes.append(1))
    torch.distributed.all_gather = functools.wraps(gather)(lambda *a, **k: (gathers.append(1), gather(*a, **k))[1])
    trainer.train()
    torch.distributed.all_gather = gather
    streams = (random.random(), np.random.rand(), torch.rand(1).item())
    return {
        "weights": weights(trainer.model),
        "streams": streams,
        "passes": len(passes),
        "gathers": len(gathers),
        "history": trainer.state.log_history,
    }


def with_and_without(out):
    return [trained(out, bus) for bus in (None, {}, {"audit": True})]


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    return run_ranks(2, with_and_without, tmp_path_factory.mktemp("compared"))


def test_watching_changes_no_weight_and_no_random_stream_and_adds_no_forward_pass(compared):
    for bare, *watched in compared:
        assert bare["weights"] != weights(tiny.model())
        for run in watched:
            assert all(run[what] == bare[what] for what in ("weights", "streams", "passes"))


def test_metric_gathers_are_skipped_unless_audited(compared):
    bare, default, audited = compared[0]
    assert default["gathers"] < 0.7 * bare["gathers"] < 0.7 * audited["gathers"]
    for fast, slow in zip(default["history"], audited["history"], strict=True):
        timed = [key for key in fast if "runtime" in key or "second" in key or "time" in key]
        assert oracle.without(fast, *timed).items() <= slow.items()


def test_audit_gives_what_trl_logs_alone(compared):
    bare, _, audited = compared[0]
    for theirs, ours in zip(bare["history"][:-1], audited["history"], strict=False):
        prefix = "eval_" if "eval_loss" in theirs else ""
        shown = {key.replace("stock/", ""): value for key, value in ours.items() if "stock/" in key}
        assert len(shown) >= 11
        assert shown == pytest.approx({key: theirs[key] for key in shown})
        assert ours["loss" if not prefix else "eval_stock/loss"] == theirs[f"{prefix}loss"]


@pytest.mark.parametrize(
    ("options", "exactness"),
    [
        ({"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.3]}, "exact"),
        ({"loss_type": "robust", "label_smoothing": 0.1, "ld_alpha": 0.5}, "exact"),
        ({"loss_type": "aot"}, "re-weighted"),
        ({"f_divergence_type": "js_divergence"}, "re-weighted"),
    ],
)
def test_other_losses_are_exact_or_marked(options, exactness, tmp_path):
    whole = stock.dpo(tmp_path, None, per_device_eval_batch_size=13, **options).evaluate()
    with no_notices():
        split = stock.dpo(tmp_path, per_device_eval_batch_size=4, **options).evaluate()
    [line] = lines(tmp_path)
    assert line["exactness"]["eval_loss"] == exactness
    same = ["eval_rewards/margins", "eval_logps/chosen", *(["eval_loss"] if exactness == "exact" else [])]
    assert_has(split, {key: whole[key] for key in same})


def test_bf16_stays_exact(tmp_path):
    def evaluated(bus, size):
        model = tiny.model().bfloat16()
        extra = {"ref_model": tiny.model(1).bfloat16()}
        return stock.dpo(tmp_path, bus, model=model, extra=extra, bf16=True, per_device_eval_batch_size=size).evaluate()

    with no_notices():
        ours, theirs = evaluated({}, 13), evaluated(None, 13)
    assert_has(ours, {key: theirs[key] for key in ("eval_loss", "eval_rewards/margins")}, rel=1e-4)
    fused = hasattr(trl.trainer.utils, "add_fused_lm_head")  # without it, TRL rounds its own mean to bf16
    assert ours["eval_entropy"] == pytest.approx(theirs["eval_entropy"], rel=1e-4 if fused else 2**-7)
    assert lines(tmp_path)[0]["exactness"]["eval_rewards/margins"] == "exact"


def test_margin_quantiles_and_work_counters(tmp_path):
    trainer = stock.dpo(tmp_path, per_device_train_batch_size=1, per_device_eval_batch_size=13, logging_steps=99)
    trainer.train()
    evaluated, rows = trainer.evaluate(), list(trainer.train_dataset)
    margins = [oracle.dpo(tiny.model(), tiny.model(1), [row])["rewards/margins"] for row in rows]
    for name, share in (("p10", 0.1), ("p50", 0.5), ("p90", 0.9)):
        expected = np.quantile(margins, share, method="inverted_cdf")
        assert evaluated[f"eval_pairs/margin/{name}"] == pytest.approx(expected, rel=0.0101)
    lengths = [len(row["prompt_ids"] + row[side]) for row in rows for side in ("chosen_ids", "rejected_ids")]
    assert windows(trainer)[0]["num_tokens"] == evaluated["eval_num_tokens"] == sum(lengths)
    assert evaluated["eval_throughput/padding_share"] == pytest.approx(1 - sum(lengths) / (26 * max(lengths)))
    assert evaluated["eval_throughput/token_imbalance"] == 1
    assert evaluated["eval_throughput/tokens_per_second"] >= sum(lengths) / (evaluated["eval_runtime"] + 1e-3)
    assert sum(lines(tmp_path, split="eval")[0]["histograms"]["eval_pairs/margin"]["counts"]) == 13
