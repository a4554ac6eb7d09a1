"""Runs of the bundled trainers that must come out the same under DDP and FSDP2."""

import torch
from transformers import TrainerCallback

from metricsbus import MetricsBus
from metricsbus.core import sharding
from tests.core.support import assert_close
from tests.support import fsdp, tiny
from tests.trainers.support import build, data, logged, share_of_a

#: Each case's trainer, its model, its options, and whether it trains an adapter.
CASES = {
    "dpo": ("DPO", "untied", {"gradient_accumulation_steps": 2}, False),
    "dpo, another reference": ("DPO", "tied", {"eval_on_start": True, "eval_strategy": "epoch"}, False),
    "dpo, lora": ("DPO", "tied", {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}, True),
    "grpo": ("GRPO", "tied", {"beta": 0.1, "num_iterations": 2}, False),
    "grpo, lora": ("GRPO", "untied", {"beta": 0.1, "gradient_accumulation_steps": 2}, True),
    "online dpo": ("OnlineDPO", "untied", {}, False),
}


def save_models(folder):
    for name, vocabulary in (("untied", 13), ("tied", 14), ("tied, odd", 13)):
        model = tiny.model(0, vocabulary, num_hidden_layers=2, tie_word_embeddings=name != "untied")
        model.save_pretrained(folder / name)


class WholeGradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append(torch.cat([fsdp.whole(p.grad).flatten() for p in model.parameters() if p.requires_grad]))


def lora(**options):
    from peft import LoraConfig

    return LoraConfig(**{"r": 4, "init_lora_weights": False, "target_modules": ["q_proj", "down_proj"]} | options)


def trainer_for(case, model, folder, options, **arguments):
    kind, _, case_options, adapted = CASES[case]
    common = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "max_steps": 2, "logging_steps": 1}
    common |= {"optim": "sgd", "learning_rate": 0.2, "padding_free": True, "use_cpu": not torch.cuda.is_available()}
    common["ddp_backend"] = torch.distributed.get_backend()
    given = {"model": model, "train_dataset": data(kind, 13), "eval_dataset": data(kind, 3)}
    given |= {"peft_config": lora()} if adapted else {}
    given |= {"ref_model": tiny.model(1, 14)} if "another" in case else {}
    return build(kind, folder, common | case_options | options, **given | arguments)


def run(case, way, folder):
    rollouts, gradients = [], WholeGradients()

    def reward(completion_ids, **_):
        rollouts.append(completion_ids)
        return share_of_a(completion_ids)

    kind, model_name, *_ = CASES[case]
    with fsdp.spread(way, folder / model_name) as (model, options):
        given = {"callbacks": [gradients, MetricsBus()]} | ({} if kind == "DPO" else {"reward_funcs": reward})
        trainer = trainer_for(case, model, folder / f"{case} {way}", options, **given)
        trainer.train()
        evaluated = trainer.evaluate()
    keys = ("loss", "grad_norm", "entropy", "rewards/margins", "kl", "reward")
    return {
        "sharded": [sharding.is_sharded(one) for one in (trainer.model, trainer.ref_model) if one is not None],
        "rollouts": rollouts,
        "gradients": gradients.steps,
        "logs": {key: logged(trainer, key) for key in keys} | {"eval_loss": [evaluated["eval_loss"]]},
    }


def assert_same_run(found, expected, tolerance=1e-5):
    assert all(found["sharded"]) and not any(expected["sharded"])
    assert len(expected["gradients"]) == 2 and all(step.norm() > 1e-3 for step in expected["gradients"])
    assert found["rollouts"] == expected["rollouts"]
    assert_close(found["gradients"], expected["gradients"], tolerance)
    assert_close(found["logs"], expected["logs"], tolerance)


def resumed(case, folder, **fsdp_config):
    """The trainable weights at the start, after three steps, and after a resume from the first of them."""
    ends, out = [], folder / f"resumed {case}"
    saving = {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 3, "save_strategy": "steps", "save_steps": 1}
    for checkpoint in (None, str(out / "checkpoint-1")):
        with fsdp.spread(fsdp.OPTIONS, folder / CASES[case][1], **fsdp_config) as (model, options):
            trainer = trainer_for(case, model, out, options | saving, callbacks=[MetricsBus()])
            if checkpoint is None:
                ends.append(trainable_weights(trainer.model))
            trainer.train(checkpoint)
            ends.append(trainable_weights(trainer.model))
    return ends


def trainable_weights(model):
    return torch.cat([fsdp.whole(p).flatten() for p in model.parameters() if p.requires_grad])
