"""Each loss and its gradient, padded and packed, against TRL's trainer on the same batch."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from metricsbus.core import (
    PreferenceCollator,
    Rewards,
    collate_rollouts,
    dpo_loss,
    group_advantages,
    grpo_loss,
    token_logprobs,
)
from tests.core.support import alone, assert_close, gradient, pair_rows, rollouts
from tests.support import tiny

trl = pytest.importorskip("trl", minversion="1.20")


@pytest.mark.parametrize(
    "options",
    [
        *({"loss_type": [name]} for name in ("sigmoid", "ipo", "hinge", "sigmoid_norm", "sft")),
        {"loss_type": ["robust"], "label_smoothing": 0.2},
        {"loss_type": ["sigmoid", "sft", "hinge", "sigmoid"], "loss_weights": [0.5, 0.3, 2.0, 0.1]},
    ],
    ids=lambda options: "+".join(options["loss_type"]),
)
def test_dpo(options, tmp_path):
    args = tiny.arguments(trl.DPOConfig, tmp_path, beta=0.4, **options)
    stock = trl.DPOTrainer(
        tiny.model(), tiny.model(1), args, train_dataset=tiny.pairs(2), processing_class=tiny.tokenizer()
    )
    expected = stock.compute_loss(stock.model, stock.data_collator(pair_rows()))
    expected_gradient = gradient(expected, stock.model)
    assert expected_gradient.norm() > 0.1
    for packed in (False, True):
        model, batch = tiny.model(), PreferenceCollator(tiny.PAD, padding_free=packed)(pair_rows())
        loss = dpo_loss(token_logprobs(model, batch), token_logprobs(tiny.model(1), batch), beta=0.4, **options)
        assert_close(loss, expected)
        assert_close(gradient(loss, model), expected_gradient)


def grpo_trainer(folder, rewards=len, **options):
    args = tiny.arguments(trl.GRPOConfig, folder, max_completion_length=9, **options)
    if args.beta:  # TRL loads its reference by name
        tiny.model().save_pretrained(folder)
    model = str(folder) if args.beta else tiny.model()
    return trl.GRPOTrainer(model, rewards, args, tiny.prompts(), processing_class=tiny.tokenizer())


VARIANTS = {
    "on policy": {},
    "asymmetric": {"epsilon": 0.1, "epsilon_high": 0.3},
    "two-sided": {"delta": 1.3},
    "sequence ratio with KL": {"importance_sampling_level": "sequence", "epsilon": 0.05, "beta": 0.2},
    "plain KL": {"beta": 0.2, "use_bias_correction_kl": False},
    **{mode: {"beta": 0.1} for mode in ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")},
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("loss_type", ["grpo", "bnpo", "dr_grpo", "dapo", "cispo"])
def test_grpo(loss_type, variant, tmp_path):
    options = VARIANTS[variant] | {"loss_type": loss_type}
    mode = variant if variant.endswith(("_truncate", "_mask")) else None
    bounds = {"vllm_importance_sampling_clip_min": 0.7, "vllm_importance_sampling_clip_max": 1.3}
    stock = grpo_trainer(
        tmp_path, temperature=0.8, vllm_importance_sampling_mode=mode or "token_mask", **bounds, **options
    )
    stock.use_vllm, stock.current_gradient_accumulation_steps = mode is not None, 1

    made, advantages = rollouts(), torch.tensor([1.0, -1.0, 0.5, -2.0, 0.0, 1.5])
    torch.manual_seed(0)
    own = [alone(tiny.model(), r.prompt_ids, r.completion_ids, 0.8)[0].detach() for r in made]
    old, reference, sampler = ([values + 0.3 * torch.randn_like(values) for values in own] for _ in range(3))
    prompts = pad_sequence([torch.tensor(r.prompt_ids) for r in made], True, padding_side="left")
    completions = pad_sequence([torch.tensor(r.completion_ids) for r in made], True)
    inputs = {
        "prompt_ids": prompts,
        "prompt_mask": (prompts > 0).long(),
        "completion_ids": completions,
        "completion_mask": (completions > 0).long(),
        "advantages": advantages,
        "num_items_in_batch": (completions > 0).sum(),
        "old_per_token_logps": None if variant == "on policy" else pad_sequence(old, True),
        "ref_per_token_logps": pad_sequence(reference, True),
        "sampling_per_token_logps": pad_sequence(sampler, True),
    }
    expected = stock.compute_loss(stock.model.train(), inputs)
    expected_gradient = gradient(expected, stock.model)
    assert expected_gradient.norm() > 0.01

    for packed in (False, True):
        model = tiny.model()
        policy = token_logprobs(model, collate_rollouts(made, tiny.PAD, padding_free=packed), temperature=0.8)
        in_place = [
            torch.zeros(policy.mask.shape).masked_scatter(policy.mask, torch.cat(x)) for x in (old, reference, sampler)
        ]
        loss = grpo_loss(
            policy,
            advantages,
            old_logprobs=None if variant == "on policy" else in_place[0],
            reference=in_place[1],
            sampler_logprobs=in_place[2],
            sampler_correction=mode,
            sampler_clip_min=0.7,
            sampler_clip_max=1.3,
            max_completion_length=9,
            **options,
        )
        assert_close(loss, expected)
        assert_close(gradient(loss, model), expected_gradient)


FIRST = [1.0, 0.0, None, 1.0, 2.0, 2.0, 2.0, 2.0, None, None, 3.0, None]
SECOND = [0.5, None, None, 4.0, 1.0, 0.0, 0.0, 7.0, None, None, None, None]


@pytest.mark.parametrize(
    "options",
    [*({"scale_rewards": scale} for scale in ("group", "batch", "none", True, False)),
     {"multi_objective_aggregation": "normalize_then_sum"}],
    ids=str,
)  # fmt: skip
def test_advantages(options, tmp_path):
    functions, rows = [lambda **_: FIRST, lambda **_: SECOND], [{"prompt": "a"}] * 12
    sizes = {"num_generations": 4, "per_device_train_batch_size": 12}
    stock = grpo_trainer(tmp_path, functions, reward_weights=[0.5, 2.0], **sizes, **options)
    expected = stock._generate_and_score_completions(rows)["advantages"]
    rewarded = Rewards(functions, tiny.tokenizer(), weights=[0.5, 2.0])(rollouts(12), rows)
    assert_close(group_advantages(rewarded, 4, **options), expected)
