"""The three trainers on a tiny model, built alike."""

import pytest
import torch
from transformers import TrainerCallback

from tests.support import tiny

trainers = pytest.importorskip("metricsbus.trainers", exc_type=ImportError)

KINDS = ("DPO", "GRPO", "OnlineDPO")
DEFAULTS = {
    "DPO": {},
    "GRPO": {"max_completion_length": 6, "num_generations": 4},
    "OnlineDPO": {"max_new_tokens": 6},
}


def share_of_a(completion_ids, **_):
    """The task: write the letter a, which is token 2."""
    return [ids.count(2) / 6 + 0.001 * sum(ids) / len(ids) for ids in completion_ids]


def data(kind, count, chat=False):
    return tiny.pairs(count, chat=chat) if kind == "DPO" else tiny.prompts(count, chat=chat)


def build(kind, folder, options=None, **arguments):
    options = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4} | DEFAULTS[kind] | (options or {})
    defaults = {"model": tiny.model(), "train_dataset": data(kind, 8), "processing_class": tiny.tokenizer()}
    defaults |= {} if kind == "DPO" else {"reward_funcs": share_of_a}
    args = tiny.arguments(getattr(trainers, f"{kind}Config"), folder, **options)
    return getattr(trainers, f"{kind}Trainer")(args=args, **defaults | arguments)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def logged(trainer, key):
    return [log[key] for log in trainer.state.log_history if key in log]


class Gradients(TrainerCallback):
    """Each optimizer step's gradient."""

    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
