"""An optimizer step over the same rows has the same gradient, however they are dealt out."""

import os

import pytest
import torch

from metricsbus import MetricsBus
from tests.core.support import alone, assert_close, gradient
from tests.support import tiny
from tests.support.ranks import run_ranks
from tests.trainers.support import Gradients, build, data, logged, share_of_a

#: Each is run for one epoch in steps of 8 rows. Of 13 pairs, the second step has 5, and filler on two ranks.
CASES = {
    "dpo": ("DPO", 13, {"loss_type": ["sigmoid", "sft", "ipo"], "loss_weights": [1, 0.5, 0.02]}),
    "online dpo": ("OnlineDPO", 13, {}),
    "grpo": ("GRPO", 2, {"loss_type": "grpo", "num_generations": 8, "beta": 0.1}),
    "dr_grpo": ("GRPO", 4, {"loss_type": "dr_grpo", "scale_rewards": "batch"}),
    "cispo": ("GRPO", 2, {"loss_type": "cispo", "num_iterations": 2, "mask_truncated_completions": True}),
    "dapo": ("GRPO", 4, {"generation_batch_size": 16, "num_generations": 4, "temperature": 0.8}),
}
KEYS = {"DPO": "rewards/margins", "OnlineDPO": "objective/scores", "GRPO": "reward"}


def run(folder, splits):
    results, ranks = {}, int(os.environ.get("WORLD_SIZE", 1))
    for name, (kind, rows, options) in CASES.items():
        for size, packed in splits:
            split = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size // ranks}
            steady = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "num_train_epochs": 1}
            seen, given = Gradients(), {} if kind == "GRPO" else {"ref_model": tiny.model(1)}
            options = options | split | steady | {"padding_free": packed, "logging_steps": 2}
            trainer = build(
                kind, folder, options, train_dataset=data(kind, rows), callbacks=[seen, MetricsBus()], **given
            )
            trainer.train()
            results[name, ranks, size] = (seen.steps, logged(trainer, KEYS[kind]) + logged(trainer, "entropy"))
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    [one] = run_ranks(1, run, tmp_path_factory.mktemp("one"), [(8, False), (2, True)])
    return one | run_ranks(2, run, tmp_path_factory.mktemp("two"), [(4, True), (1, False)])[0]


@pytest.mark.parametrize(("ranks", "size"), [(1, 2), (2, 4), (2, 1)])
@pytest.mark.parametrize("name", CASES)
def test_the_split_and_the_ranks_change_no_gradient_and_no_metric(results, name, ranks, size):
    steps, metrics = results[name, 1, 8]
    assert len(steps) == len(metrics) == 2 and all(step.norm() > 0.01 for step in steps)
    assert_close(results[name, ranks, size], (steps, metrics))


def test_a_dpo_step_is_trls_on_one_whole_batch(tmp_path):
    import trl

    options = {"loss_type": ["sigmoid", "sft"], "max_steps": 1, "max_grad_norm": 0, "max_length": 9}
    for chat, implicit in ((False, False), (True, False), (True, True)):
        pairs, ours, theirs = tiny.pairs(13, chat=chat), Gradients(), Gradients()
        if implicit:
            pairs = pairs.map(lambda row: {side: row["prompt"] + row[side] for side in ("chosen", "rejected")})
            pairs = pairs.remove_columns("prompt")
        options["max_length"] += 4 * chat
        args = tiny.arguments(trl.DPOConfig, tmp_path, per_device_train_batch_size=13, **options)
        given = {"ref_model": tiny.model(1), "train_dataset": pairs, "processing_class": tiny.tokenizer()}
        trl.DPOTrainer(tiny.model(), args=args, callbacks=[theirs], **given).train()
        split = {"gradient_accumulation_steps": 4, "padding_free": True}
        build("DPO", tmp_path, options | split, callbacks=[ours], **given | {"ref_model": tiny.model(1)}).train()
        assert_close(ours.steps, theirs.steps)


def noting(seen):
    def reward(prompts, completion_ids, **_):
        seen.extend(zip(map(tiny.tokenizer().encode, prompts), completion_ids, strict=True))
        return share_of_a(completion_ids)

    return reward


def test_a_grpo_step_is_the_policy_gradient_over_all_its_tokens(tmp_path):
    seen, ours, model = [], Gradients(), tiny.model()
    options = {"max_steps": 1, "max_grad_norm": 0, "gradient_accumulation_steps": 2, "temperature": 0.7}
    build("GRPO", tmp_path, options, reward_funcs=noting(seen), callbacks=[ours]).train()
    rewards = torch.tensor(share_of_a([ids for _, ids in seen])).view(2, 4)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    logps = torch.stack([alone(model, *sequence, 0.7)[0].sum() for sequence in seen])
    assert_close(ours.steps, [gradient(-advantages.flatten() @ logps / sum(len(ids) for _, ids in seen), model)])


@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo"])
def test_an_online_dpo_step_is_trls_on_the_same_completions(loss_type, tmp_path):
    from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

    seen, ours, theirs = [], Gradients(), Gradients()
    options = {"loss_type": loss_type, "beta": 0.5, "max_steps": 1, "max_grad_norm": 0, "missing_eos_penalty": 0.3}
    options |= {"per_device_train_batch_size": 8, "logging_steps": 1}
    bundled = build(
        "OnlineDPO",
        tmp_path,
        options,
        ref_model=tiny.model(1),
        reward_funcs=noting(seen),
        callbacks=[ours, MetricsBus()],
    )
    bundled.train()

    def unpadded_reward(completion_ids, **_):
        sizes = [len(ids) for _, ids in seen[::2] + seen[1::2]]
        return share_of_a([ids[:size] for ids, size in zip(completion_ids, sizes, strict=True)])

    def same_completions(*_):
        batch = []
        for side, part in zip(("left", "right"), zip(*seen[::2], *seen[1::2], strict=True), strict=True):
            ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, part)), True, -1, side)
            batch += [ids.clamp(min=0), (ids >= 0).long()]
        return *batch, None

    args = tiny.arguments(OnlineDPOConfig, tmp_path, **options)
    given = {"train_dataset": tiny.prompts(8), "processing_class": tiny.tokenizer(), "callbacks": [theirs]}
    stock = OnlineDPOTrainer(tiny.model(), tiny.model(1), unpadded_reward, args, **given)
    stock._generate = same_completions
    stock.train()
    assert_close(ours.steps, theirs.steps)
    our_log, their_log = bundled.state.log_history[0], stock.state.log_history[0]
    assert set(their_log) <= set(our_log)
    # TRL's sums for these take in the log-probs of padding.
    padded = {f"objective/{name}" for name in ("kl", "entropy", "non_score_reward", "rlhf_reward")}
    assert round(our_log["loss"], 4) == pytest.approx(their_log["loss"], rel=1e-5)  # TRL rounds it
    same = set(their_log) - padded - {"loss"}
    assert {key: our_log[key] for key in same} == pytest.approx(
        {key: their_log[key] for key in same}, rel=1e-5, abs=1e-5
    )
    kl = [alone(tiny.model(), *one)[0].sum() - alone(tiny.model(1), *one)[0].sum() for one in seen]
    assert our_log["objective/kl"] == pytest.approx(sum(kl).item() / 16, abs=1e-5)
