"""The imports that every rank would otherwise repeat."""

import gc
from contextlib import suppress

import datasets  # noqa: F401
import torch._dynamo  # noqa: F401
from transformers import LlamaForCausalLM, Trainer  # noqa: F401

with suppress(ImportError):
    from trl import DPOTrainer, GRPOTrainer, SFTTrainer  # noqa: F401

# Every `train()` collects garbage. In a forked rank, going through the imports would copy all their pages.
gc.freeze()
