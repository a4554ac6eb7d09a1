"""Picks the adapter for a trainer by what it can do, so that a copy of TRL's class is followed as the original is."""

from typing import Any

from metricsbus.adapters import legacy
from metricsbus.adapters.generic import Custom, Generic
from metricsbus.adapters.lists import Lists
from metricsbus.adapters.offline import DPO, KTO, SFT, Reward
from metricsbus.adapters.online import GRPO, RLOO
from metricsbus.adapters.online_dpo import OnlineDPO
from metricsbus.adapters.protocol import Adapter
from metricsbus.adapters.queued import AsyncGRPO
from metricsbus.adapters.unsloth import UnslothDPO, UnslothGRPO, UnslothSFT
from metricsbus.collecting.collector import Collector

_BUILT_IN: tuple[type[Generic], ...] = (
    AsyncGRPO,
    UnslothGRPO,
    GRPO,
    RLOO,
    OnlineDPO,
    UnslothDPO,
    DPO,
    KTO,
    Reward,
    UnslothSFT,
    SFT,
)


def choose(trainer: Any, given: Adapter | None, collectors: list[Collector], failures: dict[type, str]) -> Generic:
    setup = collectors[-1].setup
    if given is not None:
        return Custom(given, trainer, collectors, failures)
    if setup.ranks.cuts_sequences:
        setup.notices.warn("generic", "with context or sequence parallelism, values are re-weighted, not exact.")
        return Generic(trainer, collectors, failures)
    kind = next((kind for kind in (*legacy.adapters(), *_BUILT_IN) if kind.fits(trainer)), Generic)
    keeps_lists = Lists(trainer).exist()
    if keeps_lists and (message := legacy.unsupported_release(type(trainer).__name__, kind is not Generic)):
        setup.notices.warn("generic", message)
    elif keeps_lists and kind is Generic:
        setup.notices.warn(
            "generic",
            f"there is no adapter for {type(trainer).__name__}, so its metrics are its own, re-weighted by batch size, "
            "and it has no sample table. For exact ones, record them with current(), or pass MetricsBus(adapter=...).",
        )
    return kind(trainer, collectors, failures)
