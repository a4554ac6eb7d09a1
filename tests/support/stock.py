"""Stock trainers around the tiny model. With the default learning rate of 0, training has known values too."""

import os
import random
import tempfile

import torch
from safetensors.torch import save_file
from transformers import Trainer, TrainingArguments

from metricsbus import MetricsBus, MetricsMixin
from tests.support import tiny


def _with(trainer, bus):
    if bus is not None:
        trainer.add_callback(MetricsBus(**bus) if isinstance(bus, dict) else bus)
    return trainer


def dpo(out, bus={}, data=None, evals=None, kind=None, model=None, extra={}, **config):  # noqa: B006
    import trl

    data = tiny.pairs() if data is None else data
    args = tiny.arguments(trl.DPOConfig, out, **{"learning_rate": 0.0, "num_train_epochs": 1} | config)
    parts = {"ref_model": tiny.model(1), "processing_class": tiny.tokenizer()} | extra
    evals = data if evals is None else evals
    trainer = (kind or trl.DPOTrainer)(
        model or tiny.model(), args=args, train_dataset=data, eval_dataset=evals, **parts
    )
    return _with(trainer, bus)


def scripted(prompt_ids, place):
    """The completion that a prompt gets at each place of its group, on any rank. Some are cut off at 8 tokens."""
    rng = random.Random(f"{prompt_ids} {place}")
    length = rng.randint(1, 9)
    return ([rng.randint(2, 9) for _ in range(length - 1)] + [tiny.EOS])[:8]


def encoded(tokenizer, prompt):
    if not isinstance(prompt, str):
        prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    return tokenizer(prompt)["input_ids"]


def script(trainer, prompt_ids):
    first = trainer.accelerator.process_index * len(prompt_ids)
    return [scripted(ids, (first + row) % trainer.num_generations) for row, ids in enumerate(prompt_ids)]


def scripted_rollout(prompts, trainer):
    prompt_ids = [encoded(trainer.processing_class, prompt) for prompt in prompts]
    return {"prompt_ids": prompt_ids, "completion_ids": script(trainer, prompt_ids), "logprobs": None}


def by_number(number, **_):
    return [float(value) for value in number]


def saved_model(out):
    """TRL loads GRPO's reference from the policy's folder. Each rank writes one, which `save_pretrained` would not."""
    os.makedirs(out, exist_ok=True)
    folder, model = tempfile.mkdtemp(dir=out), tiny.model()
    model.config.architectures = [type(model).__name__]
    model.config.to_json_file(f"{folder}/config.json")
    save_file(model.state_dict(), f"{folder}/model.safetensors", {"format": "pt"})
    model.config._name_or_path = folder
    return model


def grpo(out, bus={}, rewards=by_number, data=None, evals=None, kind=None, extra=None, **config):  # noqa: B006
    import trl

    data = tiny.prompts() if data is None else data
    defaults = {"learning_rate": 0.0, "num_train_epochs": 1, "num_generations": 2, "max_completion_length": 8}
    defaults |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 4}
    trainer = (kind or trl.GRPOTrainer)(
        saved_model(out) if config.get("beta") else tiny.model(),
        reward_funcs=rewards,
        args=tiny.arguments(trl.GRPOConfig, out, **defaults | config),
        train_dataset=data,
        eval_dataset=data if evals is None else evals,
        processing_class=tiny.tokenizer(),
        **{"rollout_func": scripted_rollout} if extra is None else extra,
    )
    if trainer.ref_model is not None:
        trainer.ref_model.load_state_dict(tiny.model(1).state_dict())
    return _with(trainer, bus)


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.ones(()))

    def forward(self, x, labels=None):
        errors = (self.slope * x - labels).square()
        return {"loss": errors.mean(), "logits": self.slope * x}


class Recording(MetricsMixin, Trainer):
    """Records its batch's `x`, then whatever `also` does."""

    def also(self, inputs):
        pass

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.metrics.mean("x", inputs["x"])
        self.metrics.sum("rows", torch.ones_like(inputs["x"]))
        self.also(inputs)
        return super().compute_loss(model, inputs, return_outputs)


def numbers(values):
    return [{"x": float(x), "labels": 0.0, "source": "odd" if x % 2 else "even"} for x in values]


def plain(out, bus=None, data=None, evals=None, kind=Recording, also=None, callbacks=(), **config):
    """A `transformers.Trainer` that fits a line to the numbers 1 to 13."""
    data = numbers(range(1, 14)) if data is None else data
    defaults = {"learning_rate": 0.0, "num_train_epochs": 1, "per_device_train_batch_size": 2, "logging_steps": 100}
    args = tiny.arguments(TrainingArguments, out, **defaults | config)
    callbacks = [*callbacks, *([] if bus is None else [MetricsBus(**bus)])]
    trainer = kind(Line(), args, train_dataset=data, eval_dataset=data if evals is None else evals, callbacks=callbacks)
    if also is not None:
        trainer.also = lambda inputs: also(trainer, inputs)
    return trainer
