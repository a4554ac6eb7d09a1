"""A training script that adds no bus of its own, unless its first argument says so."""

import sys

import torch
from transformers import Trainer, TrainingArguments


class Line(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x[:, None])[:, 0] - labels).square().mean()}


class Subclass(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        from metricsbus import current

        current().mean("x", inputs["x"])
        return super().compute_loss(model, inputs, *args, **kwargs)


def evaluate(name, kind=Subclass, given=(), added=()):
    data = [{"x": float(x), "labels": 0.0, "source": "odd" if x % 2 else "even", "size": x > 6} for x in range(1, 14)]
    args = TrainingArguments(name, use_cpu=True, report_to=[], per_device_eval_batch_size=2, disable_tqdm=True)
    trainer = kind(Line(1, 1), args, eval_dataset=data, callbacks=list(given))
    for callback in added:
        trainer.add_callback(callback)
    trainer.evaluate()


evaluate("first")
evaluate("second")
if sys.argv[1:] == ["own"]:
    from metricsbus import MetricsBus, MetricsMixin

    class Mixed(MetricsMixin, Subclass):
        pass

    evaluate("given", given=[MetricsBus(slice_by="size")])
    evaluate("added", added=[MetricsBus(slice_by="size")])
    evaluate("mixin", Mixed)
    evaluate("mixin added", Mixed, added=[MetricsBus(slice_by="size")])
if torch.distributed.is_initialized():
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
