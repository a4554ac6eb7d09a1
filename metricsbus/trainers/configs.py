"""TRL's configs, narrowed to the options that the bundled trainers implement."""

import warnings
from collections.abc import Collection
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

import trl
from transformers import TrainingArguments

from metricsbus.core import advantages, online
from metricsbus.core.losses import dpo_weights, one_of
from metricsbus.core.rollouts import Sampling, reshapes
from metricsbus.measures import grpo_loss

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", message=".*trl.experimental")  # only its option names are used
    from trl.experimental import online_dpo

_MODEL = "model_init_kwargs trust_remote_code disable_dropout padding_free"
_SAMPLING = """temperature top_p top_k min_p repetition_penalty reward_weights use_vllm vllm_mode vllm_server_base_url
    vllm_server_host vllm_server_port vllm_server_timeout vllm_group_port vllm_sync_dir"""
#: The options beyond ``TrainingArguments``'s that each trainer reads. One that TRL adds later is refused.
DPO_OPTIONS = f"""{_MODEL} router_aux_loss_coef dataset_num_proc max_length truncation_mode pad_to_multiple_of loss_type
    loss_weights label_smoothing beta reference_free""".split()
GRPO_OPTIONS = f"""{_MODEL} {_SAMPLING} router_aux_loss_coef num_generations num_generations_eval max_completion_length
    shuffle_dataset pad_to_multiple_of generation_batch_size steps_per_generation chat_template_kwargs beta
    num_iterations epsilon epsilon_high delta importance_sampling_level multi_objective_aggregation scale_rewards
    loss_type mask_truncated_completions use_bias_correction_kl vllm_importance_sampling_correction
    vllm_importance_sampling_mode vllm_importance_sampling_clip_min vllm_importance_sampling_clip_max""".split()
ONLINE_DPO_OPTIONS = f"{_MODEL} {_SAMPLING} max_new_tokens max_length missing_eos_penalty beta loss_type".split()

#: Options of ``TrainingArguments`` that would have no effect, or a wrong one.
_REFUSED = ("label_smoothing_factor", "deepspeed", "parallelism_config", "dataloader_in_order")
_HINTS = {"log_completions": " Add the MetricsBus callback for tables of completions."}


def _check_options(config: Any, implemented: Collection[str], also_refused: Collection[str] = ()) -> None:
    inherited = {option.name for option in fields(TrainingArguments)} - {*_REFUSED, *also_refused}
    for option in fields(config):
        if option.name in inherited or option.name in implemented:
            continue
        default = option.default if option.default_factory is MISSING else option.default_factory()
        if (value := getattr(config, option.name)) != default and (value or default not in (None, False)):
            raise ValueError(
                f"{option.name}={value!r} is not implemented by the bundled trainer; leave it at {default!r}, "
                f"or use TRL's trainer.{_HINTS.get(option.name, '')}"
            )
    if getattr(config, "router_aux_loss_coef", None):
        raise ValueError("a router's auxiliary loss is not implemented; router_aux_loss_coef can only be 0.")
    one_of("train_sampling_strategy", config.train_sampling_strategy, ("random", "sequential", "group_by_length"))
    if config.padding_free and hasattr(config, "pad_to_multiple_of"):
        if config.pad_to_multiple_of not in ("auto", None):
            raise ValueError("pad_to_multiple_of does not go with padding_free=True, which has no padding.")
        config.pad_to_multiple_of = None


@dataclass
class _SamplingOptions:
    padding_free: bool = field(default=False, metadata={"help": "Pack each microbatch into one row, with no padding."})
    vllm_mode: str = field(default="server", metadata={"help": "Only 'server' is implemented."})
    vllm_server_host: str = field(default="127.0.0.1", metadata={"help": "The vLLM server's host."})
    vllm_sync_dir: str | None = field(
        default=None, metadata={"help": "Send weights through this folder, which the server must see at the same path."}
    )


def sampling_of(args: Any, end_token_ids: Collection[int] = ()) -> Sampling:
    return Sampling(
        max_new_tokens=args.max_completion_length if isinstance(args, GRPOConfig) else args.max_new_tokens,
        end_token_ids=tuple(end_token_ids),
        temperature=args.temperature,
        top_p=args.top_p,
        top_k=args.top_k or 0,
        min_p=args.min_p or 0.0,
        repetition_penalty=args.repetition_penalty,
    )


@dataclass
class DPOConfig(trl.DPOConfig):
    """TRL's ``DPOConfig``, with a ``padding_free`` that works. An option that is not implemented is an error."""

    padding_free: bool = field(default=False, metadata={"help": "Pack each microbatch into one row, with no padding."})
    reference_free: bool = field(
        default=False, metadata={"help": "Load no reference model. The trainer then needs an objective."}
    )

    def __post_init__(self) -> None:
        _check_options(self, DPO_OPTIONS)
        super().__post_init__()
        dpo_weights(self.loss_type, self.loss_weights, self.beta, self.label_smoothing)


@dataclass
class GRPOConfig(_SamplingOptions, trl.GRPOConfig):
    """TRL's ``GRPOConfig``, plus ``padding_free`` and ``vllm_sync_dir``. An unimplemented option is an error."""

    def __post_init__(self) -> None:
        _check_options(self, GRPO_OPTIONS, ["train_sampling_strategy"])
        if reshapes(sampling_of(self)) and self.use_vllm and self.vllm_importance_sampling_correction:
            raise ValueError(
                "the sampler correction is not implemented for top_p, top_k, min_p or repetition_penalty; "
                "leave them alone, or set vllm_importance_sampling_correction=False."
            )
        super().__post_init__()
        one_of("vllm_mode", self.vllm_mode, ["server"])
        one_of("loss_type", self.loss_type, grpo_loss.LOSSES)
        one_of("importance_sampling_level", self.importance_sampling_level, ("token", "sequence"))
        one_of("scale_rewards", self.scale_rewards, advantages.SCALES)
        one_of("multi_objective_aggregation", self.multi_objective_aggregation, advantages.AGGREGATIONS)
        one_of("vllm_importance_sampling_mode", self.vllm_importance_sampling_mode, grpo_loss.SAMPLER_MODES)
        if self.steps_per_generation % self.gradient_accumulation_steps:
            raise ValueError(
                f"steps_per_generation ({self.steps_per_generation}) must be a multiple of gradient_accumulation_steps "
                f"({self.gradient_accumulation_steps}), so that all of a step's tokens are known before its first loss."
            )
        if self.num_iterations < 1:
            raise ValueError(f"num_iterations must be at least 1, got {self.num_iterations}.")


@dataclass
class OnlineDPOConfig(_SamplingOptions, online_dpo.OnlineDPOConfig):
    """TRL's ``OnlineDPOConfig``, plus ``padding_free`` and ``vllm_sync_dir``. An unimplemented option is an error."""

    def __post_init__(self) -> None:
        _check_options(self, ONLINE_DPO_OPTIONS)
        if sampling_of(self).max_new_tokens >= self.max_length:
            raise ValueError(f"max_length ({self.max_length}) must be above max_new_tokens ({self.max_new_tokens}).")
        super().__post_init__()
        one_of("vllm_mode", self.vllm_mode, ["server"])
        one_of("loss_type", self.loss_type, online.LOSSES)
        if not min(betas(self), default=0) > 0:
            raise ValueError(f"beta must be above 0, got {self.beta}.")


def betas(args: OnlineDPOConfig) -> list[float]:
    """Online DPO's beta for each epoch; the last one holds from then on."""
    return list(args.beta) if isinstance(args.beta, list | tuple) else [args.beta]
