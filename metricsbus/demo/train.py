"""What each of the demo's ranks runs."""

import json
import os
import random
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import PartialState
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from metricsbus.bus.callback import MetricsBus
from metricsbus.demo import task

#: Primes, so that no batch size divides the eval set: that is where TRL's own values go wrong.
_EVAL_ROWS = {True: 29, False: 13}
_PROGRESS = {
    "dpo": ("loss", "rewards/margins", "rewards/accuracies"),
    "grpo": ("reward", "rewards/correct/mean", "entropy"),
}


class Progress(TrainerCallback):
    def __init__(self, method: str) -> None:
        self.method = method

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        for split, prefix in (("train", ""), ("eval", "eval_")):
            if state.is_world_process_zero and f"{prefix}loss" in logs:
                values = "  ".join(f"{k} {logs[prefix + k]:.3f}" for k in _PROGRESS[self.method] if prefix + k in logs)
                print(f"{self.method.upper()} {state.global_step:>4}/{state.max_steps} {split:<5}  {values}")


def train(plan: dict[str, Any]) -> None:
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    on_cpu = plan["model"] is None or torch.accelerator.device_count() < ranks
    state = PartialState(cpu=on_cpu)
    output_dir, model = Path(plan["output_dir"]), plan["model"]
    if model is None:
        model = str(output_dir / "model")
        task.save_model(Path(model), plan["seed"])
        state.wait_for_everyone()
    device = {"use_cpu": True, "ddp_backend": "gloo" if ranks > 1 else None, "bf16": False} if on_cpu else {}
    for method in plan["methods"]:
        trainer = _trainer(method, model, plan, ranks, device)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(Progress(method))
        trainer.train()
        if method != plan["methods"][-1]:
            model = str(output_dir / method / "model")
            trainer.save_model(model)
            state.wait_for_everyone()


def _trainer(method: str, model: str, plan: dict[str, Any], ranks: int, device: dict[str, Any]) -> Any:
    tiny = plan["model"] is None and plan["rows"] is None
    rows = list(plan["rows"] or task.rows(method, plan["seed"]))
    random.Random(plan["seed"]).shuffle(rows)
    held_out = max(1, min(_EVAL_ROWS[tiny], len(rows) // 4))
    # GRPO drops a step that it cannot fill with distinct rows.
    training = rows[held_out:] * -(-8 * ranks // (len(rows) - held_out))
    data = {"train_dataset": Dataset.from_list(training), "eval_dataset": Dataset.from_list(rows[:held_out])}
    steps = plan["steps"] or ({"dpo": 80, "grpo": 160}[method] if tiny else 8)
    common = device | {
        "output_dir": str(Path(plan["output_dir"], method)),
        "max_steps": steps,
        "logging_steps": max(1, steps // 10),
        "eval_strategy": "steps",
        "eval_steps": max(1, steps // 4) if tiny else steps,
        "eval_on_start": True,
        "save_strategy": "no",
        "seed": plan["seed"],
        "report_to": ["tensorboard"],
        "disable_tqdm": True,
        "ddp_find_unused_parameters": False,
        "dataloader_pin_memory": False,
    }
    settings: dict[str, Any] = {"audit": True, "slice_by": "source" if "source" in rows[0] else None}
    if method == "dpo":
        # An untrained model also needs the sft term, to learn what an answer looks like.
        learning = (
            {"learning_rate": 5e-3, "loss_type": ["sigmoid", "sft"]}
            if plan["model"] is None
            else {"learning_rate": 5e-6}
        )
        sizes = {"per_device_train_batch_size": 12 if tiny else 2, "per_device_eval_batch_size": 8 if tiny else 2}
        trainer = DPOTrainer(model, args=DPOConfig(**common, **learning, **sizes), **data)
        trainer.add_callback(MetricsBus(**settings))
        return trainer
    args = GRPOConfig(
        **common,
        learning_rate=4e-4 if plan["model"] is None else 2e-6,
        per_device_train_batch_size=32 if tiny else 4,
        per_device_eval_batch_size=32 if tiny else 4,
        num_generations=8 if tiny else 4,
        max_completion_length=10 if tiny else 64,
        reward_weights=[1.0, 0.5],
    )
    trainer = GRPOTrainer(model, reward_funcs=[task.correct, task.closeness], args=args, **data)
    trainer.add_callback(MetricsBus(**settings, correct="correct", columns=["answer"]))
    return trainer


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore", FutureWarning)
    train(json.loads(Path(sys.argv[1]).read_text()))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
