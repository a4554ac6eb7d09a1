"""Log-probs, losses, rewards and rollouts that report to whichever bus is listening."""

from metricsbus.core.advantages import group_advantages
from metricsbus.core.collators import PreferenceCollator, collate_rollouts
from metricsbus.core.local import LocalSampler
from metricsbus.core.logprobs import token_logprobs
from metricsbus.core.losses import dpo_loss, grpo_loss
from metricsbus.core.rewards import Rewards
from metricsbus.core.rollouts import Rollout, Sampling
from metricsbus.core.server import RolloutError
from metricsbus.core.vllm import VLLMSampler

__all__ = [
    "LocalSampler",
    "PreferenceCollator",
    "Rewards",
    "Rollout",
    "RolloutError",
    "Sampling",
    "VLLMSampler",
    "collate_rollouts",
    "dpo_loss",
    "group_advantages",
    "grpo_loss",
    "token_logprobs",
]
