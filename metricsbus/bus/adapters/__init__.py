"""The only code that knows TRL's private names."""

from typing import Any

from metricsbus.bus.adapters.base import Adapter
from metricsbus.bus.adapters.offline import DPO, KTO, SFT, Reward
from metricsbus.bus.adapters.online import GRPO, RLOO, OnlineDPO
from metricsbus.recording.recorder import Recorder

_ADAPTERS: dict[str, type[Adapter]] = {
    "DPOTrainer": DPO,
    "GRPOTrainer": GRPO,
    "KTOTrainer": KTO,
    "OnlineDPOTrainer": OnlineDPO,
    "RewardTrainer": Reward,
    "RLOOTrainer": RLOO,
    "SFTTrainer": SFT,
}


def choose(trainer: Any, recorder: Recorder, audit: bool) -> Adapter:
    """Goes by the nearest class that is TRL's: its own subclasses, such as GKD's of SFT, are other methods."""
    stock = next((cls for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")), None)
    kind = Adapter if stock is None or recorder._ranks.cuts_sequences else _ADAPTERS.get(stock.__name__, Adapter)
    return kind(trainer, recorder, audit, stock)
