"""Importing this makes `trl`'s GRPO, DPO and SFT trainers Unsloth's, as `import unsloth` does on a GPU."""

import os
import tempfile

_generated = tempfile.TemporaryDirectory()
os.environ.update(
    UNSLOTH_ALLOW_CPU="1",
    UNSLOTH_COMPILE_LOCATION=_generated.name,
    UNSLOTH_DISABLE_STATISTICS="1",
    HF_HUB_OFFLINE="1",
    TORCHDYNAMO_DISABLE="1",
)

from unsloth import FastLanguageModel  # noqa: E402
from unsloth.models import rl  # noqa: E402

rl.PatchRL(FastLanguageModel)
for _name in ("grpo", "dpo", "sft"):
    rl._patch_trl_rl_trainers(f"{_name}_trainer")
