import pytest

from metricsbus.sinks.names import tag, unprefixed


def test_tags_are_the_trainers_own():
    from transformers.integrations import rewrite_logs

    keys = ["loss", "eval_a_rewards/chosen", "test_reward", "final_reward", "evaluation_x", "eval", "eval/x"]
    assert [tag(key) for key in keys] == list(rewrite_logs(dict.fromkeys(keys)))


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("train", {"reward": "train reward", "train_loss": "train train_loss", "eval_mine": "eval mine"}),
        ("eval", {"eval_pass_at_1": "eval pass_at_1", "epoch": "eval epoch"}),
        ("eval_b", {"eval_b_reward": "eval_b reward", "eval_reward": "eval reward"}),
        ("my_eval_x_y", {"my_eval_x_y_reward": "my_eval_x_y reward", "my_eval_reward": "my_eval reward"}),
        ("eval_aux", {"eval_aux_loss": "eval_aux loss", "eval_aux_aux_loss": "eval_aux aux_loss"}),
        (
            "eval_pass",
            {"eval_pass_pass_at_1": "eval_pass pass_at_1", "eval_pass_at_1": "eval pass_at_1", "eval_kl": "eval kl"},
        ),
    ],
)
def test_keys_are_filed_under_their_split(split, expected):
    assert {key: f"{where} {name}" for key, where, name in unprefixed(split, expected)} == expected
