"""Each TRL trainer that runs on a CPU, around the tiny model.

AsyncGRPO, AsyncDistillation and ServerDistillation are left out: they cannot be built without a vLLM server.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field

from datasets import Dataset
from transformers import LlamaForSequenceClassification, PrinterCallback

from tests.support import stock, tiny


def _pairs(count, seed):
    return tiny.pairs(count, seed).remove_columns("source").to_list()


def _completions(count, seed):
    return [{"prompt": row["prompt"], "completion": row["chosen"]} for row in _pairs(count, seed)]


def _labelled(count, seed):
    return [row | {"label": n % 3 > 0} for n, row in enumerate(_completions(count, seed))]


def _prompts(count, seed):
    return [{"prompt": row["prompt"]} for row in _pairs(count, seed)]


def _questions(count, seed):
    return [{"prompt": row["prompt"]} for row in tiny.pairs(count, seed, chat=True)]


def _hinted(count, seed):
    return [row | {"privileged_context": "bad"} for row in _questions(count, seed)]


def _chats(count, seed):
    return [{"messages": row["prompt"] + row["chosen"]} for row in tiny.pairs(count, seed, chat=True)]


@dataclass(frozen=True)
class Recipe:
    module: str
    #: The class names, without ``Trainer`` and ``Config``.
    stem: str
    rows: Callable[[int, int], list[dict]]
    #: Which table of docs/reference/metrics.md defines its keys. None if they are only re-weighted.
    method: str | None = None
    config: dict = field(default_factory=dict)
    #: The argument that takes a second model.
    second_model: str | None = None
    rewarded: bool = False
    evaluates: bool = True

    def trainer_class(self):
        return getattr(importlib.import_module(self.module), f"{self.stem}Trainer")

    def config_class(self):
        name = f"{self.stem}Config"
        return getattr(importlib.import_module(self.module), name, None) or getattr(
            importlib.import_module("trl"), name
        )


_SHORT = {"max_completion_length": 6}
_SHORT_TOO = {"max_new_tokens": 6}
_GROUPS = _SHORT | {"num_generations": 2}
_ONLINE = _GROUPS | {"beta": 0.05}
_WHOLE_ROWS = {"max_length": 64, "remove_unused_columns": False}
_EXPERIMENTAL = "trl.experimental."

RECIPES = {
    "sft": Recipe("trl", "SFT", _completions, "sft", {"loss_type": "nll"}),
    "dpo": Recipe("trl", "DPO", _pairs, "dpo", second_model="ref_model"),
    "kto": Recipe("trl", "KTO", _labelled, "kto", second_model="ref_model"),
    "reward": Recipe("trl", "Reward", _pairs, "reward"),
    "grpo": Recipe("trl", "GRPO", _prompts, "grpo", _ONLINE, rewarded=True),
    "rloo": Recipe("trl", "RLOO", _prompts, "rloo", _ONLINE, rewarded=True),
    "distillation": Recipe("trl", "Distillation", _prompts, None, _SHORT, "teacher_model"),
    "bema": Recipe(_EXPERIMENTAL + "bema_for_ref_model", "DPO", _pairs, "dpo", second_model="ref_model"),
    "cpo": Recipe(_EXPERIMENTAL + "cpo", "CPO", _pairs, None, _WHOLE_ROWS),
    "orpo": Recipe(_EXPERIMENTAL + "orpo", "ORPO", _pairs, None, _WHOLE_ROWS),
    # TRL cannot evaluate this one on prompts alone.
    "online_dpo": Recipe(
        _EXPERIMENTAL + "online_dpo", "OnlineDPO", _prompts, "online_dpo", _SHORT_TOO, "ref_model", True, False
    ),
    "gkd": Recipe(_EXPERIMENTAL + "gkd", "GKD", _chats, None, _SHORT_TOO, "teacher_model"),
    "gold": Recipe(_EXPERIMENTAL + "gold", "GOLD", _chats, None, _SHORT, "teacher_model"),
    "iw_opd": Recipe(_EXPERIMENTAL + "iw_opd", "IWOPD", _chats, None, _SHORT, "teacher_model"),
    "gmpo": Recipe(_EXPERIMENTAL + "gmpo", "GMPO", _prompts, "gmpo", _ONLINE, rewarded=True),
    "sdft": Recipe(_EXPERIMENTAL + "sdft", "SDFT", _hinted, None, _GROUPS | {"distillation_topk": 4}),
    "sdpo": Recipe(_EXPERIMENTAL + "sdpo", "SDPO", _questions, None, _GROUPS, rewarded=True),
}


def build(recipe, kind, out, train_rows, eval_rows, rewards, **config):
    if recipe.stem == "Reward":
        model = tiny.model(kind=LlamaForSequenceClassification, num_labels=1)
    else:
        model = stock.saved_model(out)
    parts = {}
    if recipe.second_model:
        parts[recipe.second_model] = second = tiny.model(1)
        second.config._name_or_path = model.config._name_or_path
        tiny.tokenizer().save_pretrained(second.config._name_or_path)
    if recipe.rewarded:
        parts["reward_funcs"] = rewards
    trainer = kind(
        model=model,
        args=tiny.arguments(recipe.config_class(), out, **recipe.config | config),
        train_dataset=Dataset.from_list(train_rows),
        eval_dataset=Dataset.from_list(eval_rows),
        processing_class=tiny.tokenizer(),
        **parts,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer
