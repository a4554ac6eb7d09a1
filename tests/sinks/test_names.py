from metricsbus.sinks.names import tag


def test_tags_are_the_trainers_own():
    from transformers.integrations import rewrite_logs

    keys = ["loss", "eval_a_rewards/chosen", "test_reward", "final_reward", "evaluation_x", "eval", "eval/x"]
    assert [tag(key) for key in keys] == list(rewrite_logs(dict.fromkeys(keys)))
