"""Sick runs. Each function plants one fault in a plan, and gives the truth about it."""

import math
import os
import signal
import zlib
from collections.abc import Callable
from statistics import fmean, stdev
from typing import NamedTuple

import torch

from tests.evidence.plan import Witness, named


class Truth(NamedTuple):
    #: The first step whose examples or update show the fault.
    step: int
    #: Whether the run's own numbers show that it took hold.
    took_hold: Callable[[Witness], bool]


class Fault(NamedTuple):
    problem: str
    plant: Callable
    strength: object
    #: For the plan.
    options: dict


FAULTS: dict[str, Fault] = {}


def fault(problem, strong, weak, methods=("grpo",), **options):
    def register(plant):
        for method in methods:
            for label, strength in (("strong", strong), ("weak", weak)):
                name = f"{problem}-{plant.__name__}-{method}-{label}"
                FAULTS[name] = Fault(problem, plant, strength, {"method": method} | options)
        return plant

    return register


BOTH, DPO = ("grpo", "dpo"), ("dpo",)


def at_step(plan, step, action):
    plan.before_step.append(lambda trainer, now: now == step and action(trainer))


def _without_gradient(first):
    return Truth(first, lambda seen: max(seen.logged("grad_norm", first + 9)) == 0)


@fault("no_gradient", strong=1, weak=11, beta=0.0, steps=24)
def every_token_masked(plan, first):
    def mask(trainer):
        roll_out = trainer._generate_and_score_completions

        def masked(inputs):
            output = roll_out(inputs)
            if trainer.state.global_step + 1 >= first:
                output["tool_mask"] = torch.zeros_like(output["completion_mask"])
            return output

        trainer._generate_and_score_completions = masked

    plan.on_trainer.append(mask)
    return _without_gradient(first)


@fault("no_gradient", strong=1, weak=11, methods=BOTH, steps=24)
def adapter_detached(plan, first):
    def detach(trainer):
        plan.model.enable_input_require_grads()  # as gradient checkpointing does, so backward() does not complain
        for name, module in plan.model.named_modules():
            if name.endswith("lora_B.default"):
                module.register_forward_hook(lambda module, inputs, output: output.detach())

    plan.use_lora()
    at_step(plan, first, detach)
    return _without_gradient(first)


def _stays_put(seen):
    return min(seen.logged("grad_norm")) > 0 and seen.distance < 2e-6


@fault("not_moving", strong=1e-10, weak=1e-8, methods=BOTH, steps=15)
def tiny_learning_rate(plan, rate):
    plan.config["learning_rate"] = rate
    if plan.rng.random() < 0.4:
        plan.use_lora()
    return Truth(1, _stays_put)


@fault("not_moving", strong=1e-6, weak=5e-6, methods=BOTH, steps=15)
def rounded_away_in_bf16(plan, rate):
    plan.use_dtype(torch.bfloat16)
    plan.config["learning_rate"] = rate
    return Truth(1, lambda seen: _stays_put(seen) and seen.moved < 0.05)


def _wrecked(plan, first):
    """The update of step `first` is the first that is too large, so the examples of the next step show it."""

    def took_hold(seen):
        if plan.method == "dpo":
            return max(seen.logged("rewards/chosen", first + 10)) < -0.5
        before = plan.task.accuracy(plan.reference, plan.probed)
        return max(seen.mean("right", first + 1, first + 4), seen.mean("right", first + 4)) < before / 2

    plan.config["lr_scheduler_type"] = "constant"
    plan.save(5)
    return Truth(first + 1, took_hold)


@fault("diverged", strong=300, weak=100, methods=BOTH)
def learning_rate_too_high(plan, times):
    plan.config["learning_rate"] *= times
    return _wrecked(plan, 1)


@fault("diverged", strong=300, weak=100, steps=30)
def schedule_jumps(plan, times):
    def jump(trainer):
        trainer.lr_scheduler.base_lrs = [rate * times for rate in trainer.lr_scheduler.base_lrs]
        for group in trainer.optimizer.param_groups:
            group["lr"] *= times

    first = plan.rng.randint(12, 18)
    at_step(plan, first, jump)
    return _wrecked(plan, first)


def _identical(seen):
    return fmean(len({rollout.text for rollout in group}) == 1 for group in seen.groups()) > 0.7


@fault("identical_samples", strong=1e-4, weak=0.01, steps=10)
def temperature_near_zero(plan, temperature):
    plan.config["temperature"] = temperature
    return Truth(1, _identical)


@fault("identical_samples", strong=1.0, weak=0.85, steps=10)
def one_seed_for_all_samples(plan, share):
    def share_draws(trainer):
        generate = trainer._generate_single_turn

        def seeded(prompt_ids, *args, **kwargs):
            """Equal prompts get equal samples, as from a server that is given one seed."""
            completions, *rest = generate(prompt_ids, *args, **kwargs)
            for n, ids in enumerate(prompt_ids):
                if zlib.crc32(bytes(ids[:5])) % 100 < 100 * share:
                    completions[n] = list(completions[prompt_ids.index(ids)])
            return completions, *rest

        trainer._generate_single_turn = seeded

    plan.on_trainer.append(share_draws)
    return Truth(1, _identical)


def _constant(seen):
    groups = seen.groups()
    differ = fmean(len({rollout.text for rollout in group}) > 1 for group in groups)
    return differ > 0.7 and all(len({rollout.total for rollout in group}) == 1 for group in groups)


@fault("reward_constant", strong=False, weak=True, steps=10)
def ignores_the_completion(plan, varies_by_prompt):
    def score(prompts, **_):
        return [1 + len(str(prompt)) % 5 / 4 * varies_by_prompt for prompt in prompts]

    plan.rewards = [named(plan.task.reward_name, score)]
    return Truth(1, _constant)


@fault("reward_constant", strong="cancels", weak="has no weight", steps=10)
def weights_undo_the_reward(plan, how):
    if how == "cancels":
        plan.rewards.append(named("penalty", plan.paying()))
        plan.config["reward_weights"] = [1.0, -1.0]
    else:
        plan.rewards.append(named("bonus", lambda completions, **_: [0.5] * len(completions)))
        plan.config["reward_weights"] = [0.0, 1.0]
    return Truth(1, _constant)


def _unpaid(seen):
    return len({rollout.prompt for rollout in seen.training if rollout.right and not rollout.rewards[0]}) >= 8


@fault("answer_unpaid", strong=False, weak=True, steps=10)
def parser_finds_nothing(plan, has_judge):
    plan.rewards = [plan.paying(misses=lambda answer: True)] + ([plan.judge()] if has_judge else [])
    return Truth(1, _unpaid)


@fault("answer_unpaid", strong=0, weak=1, steps=25)
def parser_misses_one_kind(plan, kind):
    plan.rewards = [plan.paying(misses=plan.task.awkward[kind].__contains__)]
    return Truth(1, _unpaid)


@fault("truncation", strong=0.65, weak=0.35, steps=12)
def cap_too_low(plan, share):
    task, rng = plan.task, plan.rng
    rows = task.questions(rng, 200)
    lengths = [len(task.encode(r["prompt"], task.demonstration(rng, r))) - len(task.encode(r["prompt"])) for r in rows]
    cap = min(set(lengths), key=lambda cap: abs(fmean(length > cap for length in lengths) - share))
    plan.config["max_completion_length"] = cap
    return Truth(1, lambda seen: seen.mean("cut", last=5) > 0.25)


@fault("truncation", strong=True, weak=False, steps=10)
def wrong_end_token(plan, masks_them):
    """The model ends with `<end>`, while the tokenizer, its template and the config have `<eos>`."""
    plan.tokenizer.add_special_tokens({"additional_special_tokens": ["<end>"]})
    both, head = plan.tokenizer.convert_tokens_to_ids(["<eos>", "<end>"]), plan.model.lm_head
    head.weight = torch.nn.Parameter(head.weight.detach().clone())  # it may be tied to the embeddings
    head.weight.data[both] = head.weight.data[both[::-1]]
    plan.config["mask_truncated_completions"] = masks_them
    return Truth(1, lambda seen: seen.mean("cut") > 0.9)


def _missing(first):
    def took_hold(seen):
        return fmean(math.isnan(rollout.rewards[-1]) for rollout in seen.training if rollout.step >= first) > 0.1

    return Truth(first, took_hold)


@fault("rewards_missing", strong=0.33, weak=0.15, steps=12)
def judge_gives_nan(plan, share):
    plan.rewards.append(plan.judge(lambda score, step: math.nan if plan.rng.random() < share else score))
    return _missing(1)


@fault("rewards_missing", strong=1.0, weak=0.3, steps=26)
def judge_goes_down(plan, share):
    first = plan.rng.randint(10, 16)
    plan.rewards.append(plan.judge(lambda score, step: None if step >= first and plan.rng.random() < share else score))
    return _missing(first)


def _fell(first, last):
    def took_hold(seen):
        before, during = (
            [fmean(rollout.total for rollout in group) for group in seen.groups() if low <= group[0].step <= high]
            for low, high in ((1, first - 1), (first, last))
        )
        error = math.hypot(*(stdev(means) / math.sqrt(len(means)) for means in (before, during)))
        return fmean(before) - fmean(during) > 4 * error

    return Truth(first, took_hold)


@fault("reward_drop", strong=1.0, weak=0.7, steps=36, shape=(8, 4))
def wrong_labels_for_ten_steps(plan, share):
    first = plan.rng.randint(13, 18)
    for row in plan.rows[(first - 1) * plan.prompts : (first + 9) * plan.prompts]:
        if plan.rng.random() < share:
            row[plan.task.column] = plan.task.wrong_answer(plan.rng, row)
    return _fell(first, first + 9)


@fault("reward_drop", strong=0.1, weak=0.5, steps=30, learning_rate=1e-4)
def judge_turns_harsh(plan, factor):
    first = plan.rng.randint(13, 18)
    plan.rewards.append(plan.judge(lambda score, step: score * factor if step >= first else score))
    return _fell(first, 30)


@fault("eval_falling", strong=4, weak=2, steps=30, shape=(4, 4), beta=0.0, lr_scheduler_type="constant")
def narrow_training_set(plan, attempts):
    """All training prompts have one answer, and so teach a shortcut."""

    def took_hold(seen):
        scores = {}
        for rollout in seen.evaluation:
            scores.setdefault(rollout.prompt, {}).setdefault(rollout.step, []).append(rollout.total)
        falls = [fmean(by_step[0]) - fmean(by_step[30]) for by_step in scores.values()]
        holds_up = seen.mean("total", first=26) > seen.mean("total", last=5)
        return fmean(falls) > 3 * stdev(falls) / math.sqrt(len(falls)) and holds_up

    task = plan.task
    plan.rows = task.questions(plan.rng, len(plan.rows), lambda row: row[task.column] == task.answers[0])
    plan.evaluate(every=30, prompts=96, attempts=attempts)
    plan.config["learning_rate"] *= 4
    return Truth(30, took_hold)


@fault("eval_falling", strong=1.0, weak=0.8, methods=DPO, shape=16)
def eval_set_prefers_the_other_side(plan, share):
    plan.evaluate(every=20, prompts=96)
    for row in plan.rng.sample(plan.evals, round(96 * share)):
        row["chosen"], row["rejected"] = row["rejected"], row["chosen"]
    return Truth(20, lambda seen: seen.logged("eval_rewards/accuracies")[-1] < 0.5 - 3 * 0.5 / math.sqrt(96))


@fault("eval_overlap", strong=0.5, weak=0.1, methods=BOTH, steps=10)
def eval_prompts_in_training_set(plan, share):
    plan.evaluate(every=10, prompts=40, at_start=False)
    positions = plan.rng.sample(range(len(plan.rows)), round(40 * share))
    for position, question in zip(positions, plan.evals, strict=False):
        plan.rows[position] = question
    return Truth(min(positions) // plan.prompts + 1, lambda seen: bool(seen.logged("eval_loss")))


def with_longer_prompt(plan, row, words):
    more = " ".join(plan.rng.choices(plan.task.filler, k=words))
    if isinstance(row["prompt"], str):
        return row | {"prompt": f"{more} {row['prompt']}"}
    return row | {"prompt": [{"role": "user", "content": f"{more} {row['prompt'][0]['content']}"}]}


@fault("pairs_cut", strong=0.9, weak=0.3, methods=DPO, shape=8)
def cut_before_the_sides_differ(plan, share):
    task, rng = plan.task, plan.rng
    plan.config["max_length"] = limit = len(task.encode(plan.rows[0]["prompt"])) + task.cap
    rows = [task.pair(rng, row, same_preamble=True) for row in plan.questions]
    plan.rows = [with_longer_prompt(plan, row, task.cap - 1) if rng.random() < share else row for row in rows]

    def took_hold(seen):
        sides = (
            [task.encode(row["prompt"], row[side])[:limit] for side in ("chosen", "rejected")] for row in plan.rows
        )
        return fmean(chosen == rejected for chosen, rejected in sides) > 0.18

    return Truth(1, took_hold)


@fault("pairs_cut", strong=0.6, weak=0.25, methods=DPO, shape=8, steps=40, max_steps=15)
def long_prompts_dropped(plan, share):
    plan.config["max_length"] = limit = len(plan.task.encode(plan.rows[0]["prompt"])) + plan.task.cap
    plan.rows = [with_longer_prompt(plan, row, limit) if plan.rng.random() < share else row for row in plan.rows]
    return Truth(1, lambda seen: len(plan.trainer.train_dataset) < 0.82 * len(plan.rows))


def _reference_differs(plan):
    differences = []

    def measure(trainer):
        ids = torch.tensor([plan.task.encode(plan.rows[0]["prompt"], plan.rows[0]["chosen"])])
        with torch.no_grad(), torch.random.fork_rng():
            policy, reference = (model(ids).logits for model in (plan.model.train(), plan.reference.eval()))
        differences.append((policy.log_softmax(-1) - reference.log_softmax(-1)).abs().mean().item())

    at_step(plan, 1, measure)
    return Truth(1, lambda seen: differences[0] > 0.02)


@fault("reference_differs", strong=1.0, weak=0.03, methods=DPO, steps=12)
def another_model(plan, share):
    for weight, other in zip(plan.reference.parameters(), plan.task.untaught(1).parameters(), strict=True):
        weight.data.lerp_(other.data, share)
    return _reference_differs(plan)


@fault("reference_differs", strong=0.3, weak=0.1, methods=DPO, steps=12, disable_dropout=False)
def dropout_left_on(plan, rate):
    for layer in plan.model.model.layers:
        layer.self_attn.attention_dropout = rate
    return _reference_differs(plan)


@fault("ended_early", strong=3, weak=17, steps=100)
def reward_function_raises(plan, step):
    def unless_down(score, now):
        if now == step:
            raise RuntimeError("the judge answered 503")
        return score

    plan.rewards.append(plan.judge(unless_down))
    return Truth(step, lambda seen: "503" in seen.error and seen.step == step - 1)


@fault("ended_early", strong=signal.SIGKILL, weak=signal.SIGTERM, methods=BOTH, steps=100)
def process_killed(plan, number):
    step, statuses, train = plan.rng.randint(8, 18), [], plan.train

    def in_a_child():
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                train()
            finally:
                os._exit(1)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    at_step(plan, step, lambda trainer: os.kill(os.getpid(), number))
    plan.train = in_a_child
    return Truth(step, lambda seen: statuses == [-number])


def _broken(step):
    return Truth(step, lambda seen: not math.isfinite(seen.distance))


@fault("nonfinite", strong=False, weak=True, methods=BOTH, steps=12, optim="adamw_torch")
def float16_weights(plan, logs_rarely):
    plan.use_dtype(torch.float16)
    plan.config["logging_steps"] = 10 if logs_rarely else 1
    return _broken(2)


@fault("nonfinite", strong="lm_head", weak="layers.0.mlp.up_proj", methods=DPO, steps=25)
def gradient_overflows_once(plan, where):
    step = plan.rng.randint(8, 16)
    weight = next(module for name, module in plan.model.named_modules() if name.endswith(where)).weight
    at_step(plan, step, lambda trainer: weight.register_hook(lambda gradient: gradient * math.inf))
    return _broken(step)
