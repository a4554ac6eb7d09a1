import functools
import itertools
import math
import statistics
from types import SimpleNamespace

import pytest
import torch
import trl
from peft import LoraConfig

from metricsbus import current
from tests.support import oracle, stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import assert_has, lines, no_notices, weights, windows

OLD = -2.6
WEIGHTS = {"even": 0.5, "sometimes": 0.25}


def even(completion_ids, number, **_):
    return [
        None if n == 3 and len(ids) > 4 else float(len(ids) % 2 == 0)
        for ids, n in zip(completion_ids, number, strict=True)
    ]


def sometimes(completion_ids, number, **_):
    return [None if n % 2 else float(ids[0]) for ids, n in zip(completion_ids, number, strict=True)]


class OffPolicy(trl.GRPOTrainer):
    """Gives every token one old log-prob, so that ratios clip while the policy stands still."""

    def _generate_and_score_completions(self, inputs):
        output = super()._generate_and_score_completions(inputs)
        return output | {"old_per_token_logps": torch.full(output["completion_ids"].shape, OLD)}


def groups_of(data, size):
    groups = []
    for row in data:
        prompt = stock.encoded(tiny.tokenizer(), row["prompt"])
        group = [{"prompt": prompt, "ids": stock.scripted(prompt, place)} for place in range(size)]
        for one in group:
            one["rewards"] = {f.__name__: f([one["ids"]], [row["number"]])[0] for f in (even, sometimes)}
        groups.append(group)
    return groups


# With 3 generations, batches of 1 and 2 make groups span ranks.
SPLITS = {
    1: [(3, 1, 3, "dapo", False), (1, 6, 9, "grpo", True), (2, 3, 6, "dr_grpo", False)],
    2: [(3, 1, 3, "dapo", False), (1, 3, 6, "grpo", True), (3, 2, 9, "dr_grpo", False)],
    3: [(1, 1, 1, "dapo", False), (2, 2, 2, "grpo", True), (1, 3, 4, "dr_grpo", False)],
}


def every_split(out, ranks):
    results = []
    for size, accumulation, eval_size, loss, chat in SPLITS[ranks]:
        with no_notices():
            trainer = stock.grpo(
                out,
                rewards=[even, sometimes],
                data=tiny.prompts(12, chat=chat),
                evals=tiny.prompts(7, seed=1, chat=chat),
                kind=OffPolicy,
                num_generations=3,
                per_device_train_batch_size=size,
                gradient_accumulation_steps=accumulation,
                per_device_eval_batch_size=eval_size,
                reward_weights=list(WEIGHTS.values()),
                use_bias_correction_kl=True,
                loss_type=loss,
                beta=0.1,
                logging_steps=99,
            )
            trainer.train()
            results.append((windows(trainer), trainer.evaluate()))
    return results


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_key_matches_float64_whatever_the_split(ranks, tmp_path):
    by_rank = run_ranks(ranks, every_split, tmp_path, ranks)
    for number, (*_, loss, chat) in enumerate(SPLITS[ranks]):
        on_train, on_eval = (
            oracle.grpo(tiny.model(), tiny.model(1), groups_of(data, 3), WEIGHTS, OLD, 0.1, loss)
            for data in (tiny.prompts(12, chat=chat), tiny.prompts(7, seed=1, chat=chat))
        )
        assert on_eval["clip_ratio/low_mean"] > 0 and on_eval["clip_ratio/high_mean"] > 0
        for [train], evaluated in (results[number] for results in by_rank):
            assert_has(evaluated, on_eval, "eval_")
            assert_has(train, oracle.without(on_train, "loss"))
    assert {lines(tmp_path, split="eval")[-1]["exactness"][f"eval_{key}"] for key in on_eval} == {"exact"}


def rewards_0_to_4(out):
    return stock.grpo(out, {"audit": True}).evaluate()


@pytest.mark.parametrize("ranks", [1, 2])
def test_filler_does_not_move_the_mean_of_0_to_4(ranks, tmp_path):
    evaluated = run_ranks(ranks, rewards_0_to_4, tmp_path)[0]
    assert evaluated["eval_reward"] == 2.0 != evaluated["eval_stock/reward"]
    assert evaluated["eval_reward/stderr"] == pytest.approx(statistics.stdev(range(5)) / math.sqrt(5))
    assert lines(tmp_path)[0]["counts"]["eval_reward"] == 10


def trained(out, bus, **options):
    lora = LoraConfig(r=2, target_modules=["v_proj"]) if options.pop("peft", False) else None
    torch.manual_seed(0)
    seen = []

    def length(completion_ids, **_):
        seen.extend(map(len, completion_ids))
        current().mean("seen", [len(ids) for ids in completion_ids])
        return [float(len(ids)) for ids in completion_ids]

    config = {"learning_rate": 1e-2, "beta": 0.1, "logging_steps": 99, "max_steps": 4, "num_iterations": 2}
    trainer = stock.grpo(out, bus, length, tiny.prompts(8), extra={"peft_config": lora}, **config | options)
    passes = []
    trainer.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    with no_notices():
        trainer.train()
    return weights(trainer.model), len(passes), seen, windows(trainer)


def with_and_without(out):
    return [[trained(out, bus, peft=peft) for bus in (None, {})] for peft in (False, True)]


def test_real_generation_is_unchanged_and_a_reused_rollout_counts_once(tmp_path):
    by_rank = run_ranks(2, with_and_without, tmp_path)
    for runs in zip(*by_rank, strict=True):
        assert all(bare[:3] == watched[:3] for bare, watched in runs)
        seen = [length for _, watched in runs for length in watched[2]]
        [log] = runs[0][1][3]
        expected = {
            "reward": statistics.fmean(seen),
            "seen": statistics.fmean(seen),
            "reward_std": statistics.stdev(seen),
        }
        assert_has(log, expected | {"completions/min_length": min(seen), "completions/max_length": max(seen)})
    assert lines(tmp_path)[0]["counts"]["reward"] == len(lines(tmp_path, "samples")) == len(seen) == 8


def test_weighted_rewards_keep_their_parts(tmp_path):
    def two(prompts, **_):
        return [2.0] * len(prompts)

    def four(prompts, **_):
        return [4.0] * len(prompts)

    evaluated = stock.grpo(tmp_path, rewards=[two, four], reward_weights=[0.5, 0.25]).evaluate()
    assert_has(evaluated, {"reward": 2, "rewards/two/mean": 2, "rewards/four/mean": 4}, "eval_")


def test_a_reward_of_none_has_no_weight(tmp_path):
    steps = iter([[1.0, 1.0], [None, None], [0.0, None]])
    trainer = stock.grpo(tmp_path, rewards=lambda **_: next(steps), max_steps=3, logging_steps=3)
    with no_notices():
        trainer.train()
    [log] = windows(trainer)
    assert log["reward"] == pytest.approx(2 / 3)
    assert not any(key.startswith("nonfinite") for key in log)


def test_a_window_of_only_none_keeps_the_trainers_none_with_a_count_of_0(tmp_path):
    evaluated = stock.grpo(tmp_path, rewards=lambda prompts, **_: [None] * len(prompts)).evaluate()
    [line] = lines(tmp_path)
    assert evaluated["eval_reward"] is None
    assert (line["counts"]["eval_reward"], line["exactness"]["eval_reward"]) == (0, "trainer")


def test_nameless_reward_functions_get_a_series_each(tmp_path):
    def constant(value, prompts, **_):
        return [value] * len(prompts)

    class Judge:
        def __call__(self, prompts, **_):
            return constant(3.0, prompts)

    rewards = [
        lambda **k: constant(0.0, **k),
        lambda **k: constant(1.0, **k),
        functools.partial(constant, 2.0),
        Judge(),
    ]
    with no_notices():
        evaluated = stock.grpo(tmp_path, rewards=rewards).evaluate()
    means = {key.split("/")[1]: x for key, x in evaluated.items() if key.startswith("eval_rewards/") and "/mean" in key}
    assert means == {"<lambda>": 0.5, "lambda_1": 0, "lambda_2": 1, "constant": 2, "Judge": 3}


def test_a_rollout_that_calls_train_is_still_filed_under_eval(tmp_path):
    def rollout(prompts, trainer):
        trainer.model.train()
        return stock.scripted_rollout(prompts, trainer)

    evals = tiny.prompts().map(lambda _: {"number": 7})
    options = {"eval_strategy": "steps", "eval_steps": 1, "logging_steps": 2, "max_steps": 2}
    data = tiny.prompts().map(lambda _: {"number": 1})
    trainer = stock.grpo(tmp_path, data=data, evals=evals, extra={"rollout_func": rollout}, **options)
    trainer.evaluate = functools.partial(_on_one_batch, trainer)
    trainer.train()
    assert [log["eval_reward"] for log in trainer.state.log_history if "eval_loss" in log] == [7, 7]
    assert [log["reward"] for log in trainer.state.log_history if "reward" in log] == [1]


def _on_one_batch(trainer, **kwargs):
    # Once in train mode, TRL itself would take the next eval batch from its training buffer.
    return type(trainer).evaluate(trainer, trainer.eval_dataset.select(range(2)), **kwargs)


@pytest.mark.trl_latest
def test_every_end_token_ends_a_completion(tmp_path):
    def rollout(prompts, trainer):
        return stock.scripted_rollout(prompts, trainer) | {"completion_ids": [[5, 5, 2], [5, 5, 5, 5, 2]]}

    trainer = stock.grpo(tmp_path, extra={"rollout_func": rollout}, per_device_eval_batch_size=2)
    trainer.eos_token_ids = [1, 2]
    assert_has(trainer.evaluate(), {"completions/clipped_ratio": 0, "completions/mean_length": 4}, "eval_")


@pytest.mark.parametrize(
    ("options", "exactness"),
    [
        ({"loss_type": "cispo", "epsilon_high": 1.1}, "exact"),
        ({"loss_type": "grpo", "importance_sampling_level": "sequence", "delta": 1.5}, "exact"),
        ({"mask_truncated_completions": True, "scale_rewards": "none"}, "exact"),
        ({"loss_type": "bnpo"}, "re-weighted"),
        ({"loss_type": "sapo"}, "re-weighted"),
        ({"scale_rewards": "batch"}, "re-weighted"),
    ],
)
def test_other_losses_are_exact_or_marked(options, exactness, tmp_path):
    options |= {"rewards": [even, sometimes], "kind": OffPolicy}
    whole = stock.grpo(tmp_path, None, per_device_eval_batch_size=10, **options).evaluate()
    with no_notices():
        split = stock.grpo(tmp_path, per_device_eval_batch_size=4, **options).evaluate()
    assert lines(tmp_path)[0]["exactness"]["eval_loss"] == exactness
    same = [key for key in whole if "clip_ratio" in key or key in ("eval_entropy", "eval_reward_std")]
    assert_has(split, {key: whole[key] for key in same + ["eval_loss"] * (exactness == "exact")})


@pytest.mark.trl_latest
@pytest.mark.parametrize("mode", ["token_truncate", "sequence_mask"])
def test_sampler_keys_and_mismatch(mode, tmp_path):
    def rollout(prompts, trainer):
        output = stock.scripted_rollout(prompts, trainer)
        return output | {"logprobs": [[-2.5] * len(ids) for ids in output["completion_ids"]]}

    def evaluated(bus, size):
        options = {"vllm_importance_sampling_mode": mode, "vllm_importance_sampling_clip_max": 1.5}
        trainer = stock.grpo(
            tmp_path, bus, even, extra={"rollout_func": rollout}, per_device_eval_batch_size=size, **options
        )
        # The rollout stands in for the server; everything after it is TRL's own vLLM path.
        trainer.use_vllm, trainer._last_loaded_step, trainer.vllm_generation = True, 0, SimpleNamespace()
        return trainer.evaluate()

    with no_notices():
        whole, split = evaluated(None, 10), evaluated({}, 4)
    expected = {key: value for key, value in whole.items() if "sampling/" in key or key == "eval_loss"}
    assert len(expected) == 10 and expected["eval_sampling/frac_modified_importance_sampling_ratio"] > 0
    assert_has(split, expected)
    policy, rows = oracle.double(tiny.model()), itertools.chain(*groups_of(tiny.prompts(), 2))
    ratios = [math.exp(t["logp"] + 2.5) for row in rows for t in oracle.token_values(policy, row["prompt"], row["ids"])]
    ess = sum(ratios) ** 2 / (len(ratios) * sum(ratio**2 for ratio in ratios))
    assert_has(split, {"kl": statistics.fmean(r - 1 - math.log(r) for r in ratios), "ess": ess}, "eval_sampler/")


@pytest.mark.parametrize("correct", [None, "even", lambda rewards: rewards["reward"] >= 1.5])
def test_groups_and_pass_at_k_by_counting(correct, tmp_path):
    data = tiny.prompts(9)
    evaluated = stock.grpo(
        tmp_path, {"correct": correct}, [even, sometimes], data, num_generations=4, per_device_train_batch_size=4
    ).evaluate()

    def right(rewards):
        given = [value for value in rewards.values() if value is not None]
        score = rewards["even"] if correct == "even" else sum(given) if given else None
        return None if score is None else score >= 1.5 if callable(correct) else score > 0

    rows = [[(right(row["rewards"]), len(row["ids"])) for row in group] for group in groups_of(data, 4)]
    groups = [[flag for flag, _ in group if flag is not None] for group in rows]
    expected = {
        "groups/all_right": statistics.fmean(map(all, filter(None, groups))),
        "groups/all_wrong": statistics.fmean(not any(group) for group in groups if group),
        "groups/mixed": statistics.fmean(any(group) and not all(group) for group in groups if group),
        "completions/mean_length_right": statistics.fmean(n for group in rows for flag, n in group if flag),
        "completions/mean_length_wrong": statistics.fmean(n for group in rows for flag, n in group if flag is False),
    }
    for k in (1, 2, 4):
        chances = [statistics.fmean(map(any, itertools.combinations(g, k))) for g in groups if len(g) >= k]
        expected[f"pass_at_{k}"] = statistics.fmean(chances)
        expected.setdefault("pass_at_1/stderr", statistics.stdev(chances) / math.sqrt(len(chances)))
    assert_has(evaluated, expected, "eval_")
    assert set(lines(tmp_path)[0]["histograms"]) == {f"eval_hist/{x}" for x in ("reward", "advantage", "length")}


def test_an_unknown_judge_is_an_error_that_lists_the_rewards(tmp_path):
    with pytest.raises(ValueError, match=r"'accuracy' is not a reward.*reward, by_number"):
        stock.grpo(tmp_path, {"correct": "accuracy"}).evaluate()


def test_diagnostics_switch_off_by_group(tmp_path):
    def keys(diagnostics):
        return set(stock.grpo(tmp_path, {"diagnostics": diagnostics}).evaluate())

    theirs, every = set(stock.grpo(tmp_path, None).evaluate()), keys(True)
    assert keys(False) == theirs < every
    assert every - keys({"throughput": False}) == {key for key in every if "throughput/" in key} != set()
    assert keys(["lengths"]) - theirs == {"eval_completions/mean_length_right", "eval_completions/mean_length_wrong"}
