"""What the trainers do not implement is an error that names it."""

import dataclasses
import importlib.metadata
import importlib.resources
import runpy

import pytest
import transformers

from tests.support import tiny
from tests.trainers.support import KINDS, build, trainers

VLLM = {"use_vllm": True, "vllm_sync_dir": "weights"}


@pytest.mark.parametrize("kind", KINDS)
def test_each_option_of_trls_is_read_or_refused(kind, tmp_path):
    config, package = getattr(trainers, f"{kind}Config"), importlib.resources.files(trainers)
    sources = "".join(file.read_text() for file in package.iterdir() if file.name.endswith(".py"))
    inherited = {option.name for option in dataclasses.fields(transformers.TrainingArguments)}
    for name in {option.name for option in dataclasses.fields(config)} - inherited:
        if name in getattr(trainers.configs, {"OnlineDPO": "ONLINE_DPO"}.get(kind, kind) + "_OPTIONS"):
            assert any(
                use in sources for use in (f"args.{name}", f"self.{name}", f"config.{name}", f'args, "{name}"')
            ), name
        else:
            with pytest.raises(ValueError, match=f"{name}=.* is not implemented"):
                tiny.arguments(config, tmp_path, **{name: 12345})


@pytest.mark.parametrize(
    ("kind", "options", "arguments", "message"),
    [
        ("DPO", {"loss_type": "aot"}, {}, "loss_type='aot' is not implemented"),
        ("DPO", {"padding_free": True, "pad_to_multiple_of": 8}, {}, "does not go with padding_free"),
        ("DPO", {"label_smoothing_factor": 0.1}, {}, "label_smoothing_factor=0.1 is not implemented"),
        ("DPO", {"max_length": 2}, {}, "every prompt fills max_length=2"),
        ("DPO", {}, {"compute_metrics": len}, "compute_metrics is not implemented"),
        ("DPO", {}, {"train_dataset": tiny.prompts()}, "no 'chosen' or 'rejected' column"),
        ("DPO", {}, {"train_dataset": tiny.pairs(2).add_column("image", [0, 1])}, "text only"),
        ("GRPO", {"loss_type": "sapo"}, {}, "loss_type='sapo' is not implemented"),
        ("GRPO", {"log_completions": True}, {}, "Add the MetricsBus callback"),
        ("GRPO", {"ds3_gather_for_generation": False}, {}, "ds3_gather_for_generation=False is not implemented"),
        ("GRPO", {"gradient_accumulation_steps": 2, "steps_per_generation": 3}, {}, "must be a multiple"),
        ("GRPO", VLLM | {"vllm_mode": "colocate"}, {}, "vllm_mode='colocate' is not implemented"),
        ("GRPO", VLLM | {"top_k": 5}, {}, "vllm_importance_sampling_correction=False"),
        ("GRPO", {"use_vllm": True}, {}, "set vllm_sync_dir"),
        ("GRPO", {"reward_weights": [1, 2]}, {}, "2 reward weights for 1 reward functions"),
        ("GRPO", {"per_device_train_batch_size": 64}, {}, "one rollout takes 16 prompts, and the training set has 8"),
        ("GRPO", {}, {"tools": [len]}, "tools is not implemented"),
        (
            "GRPO",
            {"max_steps": 1},
            {"train_dataset": tiny.prompts().to_iterable_dataset()},
            "needs a dataset with a length",
        ),
        ("OnlineDPO", {"loss_type": "hinge"}, {}, "loss_type='hinge' is not implemented"),
        ("OnlineDPO", {"max_length": 6}, {}, "must be above max_new_tokens"),
        ("OnlineDPO", {}, {"train_dataset": tiny.pairs().remove_columns("prompt")}, "no 'prompt' column"),
    ],
)
def test_a_mistake_is_named(kind, options, arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        build(kind, tmp_path, options, **arguments).train()


def test_trls_own_config_is_refused(tmp_path):
    args = tiny.arguments(importlib.import_module("trl").DPOConfig, tmp_path)
    with pytest.raises(TypeError, match=r"must be a metricsbus\.trainers\.DPOConfig"):
        trainers.DPOTrainer(tiny.model(), args=args)


def test_a_model_that_cannot_be_packed_or_has_a_router_loss_is_refused_at_once(tmp_path):
    sizes = {"vocab_size": 13, "hidden_size": 16, "num_hidden_layers": 1}
    with pytest.raises(ValueError, match="cannot keep packed sequences apart"):
        build(
            "DPO",
            tmp_path,
            {"padding_free": True},
            model=transformers.MambaForCausalLM(transformers.MambaConfig(**sizes)),
        )
    experts = transformers.MixtralConfig(**sizes, intermediate_size=8, num_attention_heads=2, num_key_value_heads=2)
    with pytest.raises(ValueError, match="set router_aux_loss_coef=0"):
        build("DPO", tmp_path, model=transformers.MixtralForCausalLM(experts))


def test_an_older_trl_is_named_on_import(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda package: "1.9.2")
    with pytest.raises(ImportError, match=r"needs trl 1\.20 or newer, and found 1\.9\.2"):
        runpy.run_path(trainers.__file__)
