"""Healthy runs that are awkward to judge. Each function changes a sound plan in one way that is no fault."""

import math
from collections.abc import Callable
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

import torch
from transformers import EarlyStoppingCallback

from tests.evidence.faults import BOTH, DPO, at_step, with_longer_prompt
from tests.evidence.plan import named


class Variant(NamedTuple):
    change: Callable
    #: For the plan.
    options: dict


HEALTHY: dict[str, Variant] = {}


def healthy(methods=("grpo",), **options):
    def register(change):
        for method in methods:
            HEALTHY[f"healthy-{change.__name__}-{method}"] = Variant(change, {"method": method} | options)
        return change

    return register


def only_options(name, methods=("grpo",), **options):
    healthy(methods, **options)(named(name, lambda plan: None))


def verified(plan):
    """Measures the policy four times in the run. Gives a test of whether the run really was healthy."""
    start, marks = plan.accuracy(), {plan.steps * n // 3 + 1 for n in (1, 2)}

    def measure(trainer, step):
        if step in marks and plan.method == "grpo" and plan.steps > 10:
            plan.witness.accuracies.append(plan.accuracy())

    def is_healthy(seen):
        norms = seen.logged("grad_norm")
        if seen.error or not all(map(math.isfinite, norms)) or not max(norms) > 0 or not seen.distance > 2e-5:
            return False
        if plan.method == "dpo":
            late = seen.step // 2 + 1
            learns = plan.steps <= 10 or fmean(seen.logged("rewards/margins", late)) > 0
            return learns and fmean(seen.logged("rewards/chosen", late)) > -0.1
        seen.accuracies = [start, *seen.accuracies, plan.accuracy()]
        falls = (best - now for best, now in zip(accumulate(seen.accuracies, max), seen.accuracies, strict=True))
        return max(falls) < 0.1 and seen.mean("cut") < 0.1

    plan.before_step.append(measure)
    return is_healthy


only_options("plain", BOTH, steps=30)
only_options("five_step_trial", BOTH, steps=5)
only_options("five_step_trial_in_warm_up", BOTH, steps=5, warmup_steps=20, logging_steps=1)
only_options("one_prompt_a_step", steps=50, shape=(1, 8), logging_steps=1, learning_rate=2e-4)
only_options("one_prompt_and_two_completions", steps=50, shape=(1, 2), logging_steps=1, learning_rate=1e-4)
only_options("groups_of_two", steps=30, shape=(4, 2), logging_steps=1, learning_rate=3e-4)
only_options("one_pair_a_step", DPO, steps=60, shape=1, logging_steps=1, learning_rate=2e-4)
only_options("two_pairs_a_step", DPO, steps=40, shape=2, logging_steps=1, learning_rate=2e-4)
only_options("logs_every_seventh_step", BOTH, steps=24, logging_steps=7, logging_first_step=True)
only_options("one_log_in_all", logging_steps=500)
only_options("long_warm_up", BOTH, steps=24, warmup_steps=20, lr_scheduler_type="cosine", logging_steps=1)
only_options("slow_progress", BOTH, steps=30, learning_rate=2e-5)
only_options("strong_kl_penalty", beta=0.3)
only_options("two_updates_a_rollout", steps=30, num_iterations=2, logging_steps=1)
only_options("unscaled_advantages", loss_type="dr_grpo", scale_rewards="none", beta=0.0)
only_options("cool_sampling", temperature=0.6, top_p=0.9)
only_options("both_rewards_rise", DPO, steps=30, loss_type=["sigmoid", "sft"])
only_options("ipo", DPO, loss_type=["ipo"], learning_rate=2e-4)
only_options("small_beta", DPO, beta=0.01)
only_options("reference_computed_beforehand", DPO, precompute_ref_log_probs=True)
only_options("thousand_logs", steps=1000, shape=(2, 4), logging_steps=1, learning_rate=3e-5, beta=0.0)
only_options("thousand_logs", DPO, steps=1000, shape=2, logging_steps=1, learning_rate=1e-5)


@healthy(BOTH, steps=15)
def accumulation(plan):
    plan.config["gradient_accumulation_steps"] = 2
    plan.config["per_device_train_batch_size"] //= 2


@healthy()
def tiny_rewards(plan):
    plan.rewards = [plan.paying(right=0.01)]


@healthy()
def huge_rewards(plan):
    plan.rewards = [plan.paying(right=100.0)]


@healthy()
def rewards_around_zero(plan):
    plan.rewards = [plan.paying(wrong=-1.0)]


@healthy()
def only_costs(plan):
    plan.rewards, plan.bus = [plan.paying(right=-1.0, wrong=-3.0)], {}


@healthy()
def partial_credit(plan):
    plan.rewards = [plan.paying(wrong=0.1)]


@healthy()
def judge_alone(plan):
    """It sees the answer, and gives from 0.1 to 1."""

    def score(completion, answer):
        return min(max(0.35 + 0.4 * (plan.task.read(completion) == answer) + plan.rng.gauss(0, 0.15), 0.1), 1.0)

    plan.rewards, plan.bus = [named("judge", plan.task.reward(score))], {}


@healthy()
def judge_beside_the_parser(plan):
    plan.rewards.append(plan.judge())


@healthy()
def judge_fails_now_and_then(plan):
    plan.rewards.append(plan.judge(lambda score, step: None if plan.rng.random() < 0.01 else score))


@healthy()
def saturated_format_reward(plan):
    plan.rewards.insert(0, plan.well_formed())


@healthy()
def length_penalty(plan):
    plan.rewards.append(named("length", lambda completion_ids, **_: [-0.03 * len(ids) for ids in completion_ids]))


@healthy()
def function_for_one_source(plan):
    judge, one = plan.judge(), plan.rows[0]["source"]

    def style(source, **columns):
        return [score if name == one else None for score, name in zip(judge(**columns), source, strict=True)]

    plan.rewards.append(style)


@healthy()
def a_function_for_each_source(plan):
    def only_for(one, pay):
        def function(source, **columns):
            return [score if name == one else None for score, name in zip(pay(**columns), source, strict=True)]

        return named(f"{one}_reward", function)

    plan.rewards = [only_for(one, plan.paying()) for one in sorted({row["source"] for row in plan.rows})]
    plan.bus = {"columns": [plan.task.column]}


@healthy(steps=60, shape=(6, 4), beta=0.0, lr_scheduler_type="linear")
def learns_fast(plan):
    plan.config["learning_rate"] *= 4


@healthy(steps=40, shape=(4, 4), beta=0.0, lr_scheduler_type="constant")
def masters_its_task(plan):
    """All prompts have one answer, so the reward reaches its top and most groups end up all right."""
    task = plan.task
    plan.rows = task.questions(plan.rng, len(plan.rows), lambda row: row[task.column] == task.answers[0])
    plan.probed = plan.rows[:128]
    plan.config["learning_rate"] *= 4


@healthy(steps=24)
def some_prompts_too_hard(plan):
    """Their answers are not among those that the model can write."""
    for row in plan.rng.sample(plan.rows, len(plan.rows) // 3):
        row |= {plan.task.column: str(plan.rng.randint(7000, 9000)), "source": "hard"}


@healthy(steps=30)
def many_epochs(plan):
    plan.rows = plan.rows[: 6 * plan.prompts]
    plan.config |= {"shuffle_dataset": True, "learning_rate": plan.task.learning_rate / 2}


@healthy()
def a_few_long_completions(plan):
    def cut_a_few(trainer):
        generate = trainer._generate_single_turn

        def rambling(*args, **kwargs):
            completions, *rest = generate(*args, **kwargs)
            long = (plan.tokenizer(" ".join(plan.rng.choices(plan.task.filler, k=plan.task.cap))) for _ in completions)
            return [next(long)["input_ids"] if plan.rng.random() < 0.025 else ids for ids in completions], *rest

        trainer._generate_single_turn = rambling

    plan.on_trainer.append(cut_a_few)


@healthy(DPO, shape=8)
def a_few_long_pairs(plan):
    plan.config["max_length"] = len(plan.task.encode(plan.rows[0]["prompt"])) + plan.task.cap
    for n, words in zip(plan.rng.sample(range(len(plan.rows)), 4), (-1, -1, -3, 5), strict=True):
        plan.rows[n] = with_longer_prompt(plan, plan.rows[n], plan.task.cap + words)


@healthy(DPO, steps=40, shape=16)
def noisy_preferences(plan):
    for row in plan.rng.sample(plan.rows, len(plan.rows) // 5):
        row["chosen"], row["rejected"] = row["rejected"], row["chosen"]


@healthy(BOTH)
def lora(plan):
    plan.use_lora()


@healthy(BOTH, steps=12)
def bf16_weights(plan):
    """At a learning rate that is large enough for them."""
    plan.use_dtype(torch.bfloat16)
    plan.config |= {"learning_rate": 1e-3, "lr_scheduler_type": "constant"}


@healthy(DPO, steps=12)
def bf16_autocast(plan):
    plan.config["bf16"] = True


@healthy(BOTH, steps=24)
def resumed_after_a_crash(plan):
    def crash(trainer):
        plan.before_step.pop()
        raise ConnectionError

    def train():
        at_step(plan, 14, crash)
        try:
            plan.build().train()
        except ConnectionError:
            plan.build().train(resume_from_checkpoint=True)

    plan.save(10)
    plan.train = train


@healthy(DPO, steps=24)
def resumed_into_a_new_folder(plan):
    def train():
        folder, plan.folder = plan.folder, plan.folder / "first"
        at_step(plan, 12, lambda trainer: setattr(trainer.control, "should_training_stop", True))
        plan.build().train()
        plan.folder = folder
        plan.build().train(resume_from_checkpoint=str(folder / "first/checkpoint-12"))

    plan.save(12)
    plan.train = train


@healthy(BOTH, steps=60)
def early_stopping(plan):
    plan.evaluate(every=5, prompts=16, at_start=False)
    plan.save(5)
    best = {"metric_for_best_model": "eval_reward", "greater_is_better": True} if plan.method == "grpo" else {}
    plan.config |= {"load_best_model_at_end": True, "metric_for_best_model": "eval_loss"} | best
    plan.on_trainer.append(lambda trainer: trainer.add_callback(EarlyStoppingCallback(3, 1.0)))

    def train():
        trainer = plan.build()
        trainer.train()
        trainer.evaluate()

    plan.train = train


@healthy(BOTH, steps=24)
def many_small_evaluations(plan):
    plan.evaluate(every=2, prompts=12, attempts=1)
    plan.config["learning_rate"] /= 5


@healthy()
def two_eval_sets(plan):
    plan.evaluate(every=10, prompts=24)
    plan.evals = {"first": plan.evals[:12], "second": plan.evals[12:]}
    plan.config["per_device_eval_batch_size"] = 24


@healthy(BOTH, steps=12)
def evaluation_of_the_training_set(plan):
    def train():
        trainer = plan.build()
        trainer.train()
        trainer.evaluate(trainer.train_dataset.select(range(16)), metric_key_prefix="train")

    plan.evaluate(every=12, prompts=16, at_start=False)
    plan.train = train


@healthy(steps=12)
def training_set_among_the_eval_sets(plan):
    plan.evaluate(every=6, prompts=16, at_start=False)
    plan.evals = {"train": plan.rows[:16], "test": plan.evals}


@healthy()
def no_text_kept(plan):
    plan.bus |= {"keep": "numbers"}
