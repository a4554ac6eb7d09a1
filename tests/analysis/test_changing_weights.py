import pytest
import torch
from transformers import TrainerCallback

from metricsbus import explain, load_run
from tests.support import stock


def test_explain_follows_reward_weights_that_a_callback_changes(tmp_path):
    def first(prompts, **_):
        return [float(place % 2) for place in range(len(prompts))]

    def second(prompts, **_):
        return [float(place < 2) for place in range(len(prompts))]

    class Schedule(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            trainer.reward_weights = torch.tensor([0.0, 1.0])

    options = {"num_generations": 4, "per_device_train_batch_size": 4, "max_steps": 4, "logging_steps": 4}
    trainer = stock.grpo(tmp_path, rewards=[first, second], reward_weights=[1.0, 0.0], **options)
    trainer.add_callback(Schedule())
    trainer.train()
    logged = load_run(tmp_path).set_index("key").value
    shares = {reward["name"]: reward["share"] for reward in explain(tmp_path)["rewards"]}
    assert shares == pytest.approx({"first": 0.25, "second": 0.75})
    assert shares == pytest.approx({name: logged[f"rewards/{name}/share"] for name in shares})
