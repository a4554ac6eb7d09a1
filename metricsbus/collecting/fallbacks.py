"""What the core's lower parts saw in a microbatch. It is observed only if nothing fuller is, such as a loss."""

from typing import NamedTuple

from metricsbus.observations.base import Observation
from metricsbus.observations.online import Completions, GroupRewards, HiddenUpdate, PolicyUpdate

#: The stages of a microbatch, in the order in which a row gets their columns.
_GENERATION, _REWARDS, _LOSS = range(3)


class Offer(NamedTuple):
    observation: Observation
    #: Of the offers for one stage, only those with the highest priority are observed.
    priority: int


class Fallbacks:
    def __init__(self) -> None:
        self._offers: dict[int, list[Offer]] = {}
        self._observed: set[int] = set()
        #: The number of completions in the latest rollout. None in a run that has had none.
        self.rollout_size: int | None = None

    def offer(self, observation: Observation, priority: int = 0) -> None:
        if isinstance(observation, Completions):
            self.rollout_size = len(observation)
        if (stage := _stages(observation)[0]) not in self._observed:
            self._offers.setdefault(stage, []).append(Offer(observation, priority))

    def offers(self, kind: type) -> list[Offer]:
        return [offer for offers in self._offers.values() for offer in offers if isinstance(offer.observation, kind)]

    def before(self, observation: Observation) -> list[Observation]:
        """Drop the offers that this observation replaces, and take those that must be observed ahead of it."""
        stages = _stages(observation)
        if isinstance(observation, Completions):
            self.rollout_size = len(observation)
        elif not isinstance(observation, GroupRewards | PolicyUpdate | HiddenUpdate):
            self._offers.pop(_GENERATION, None)  # the completions became pairs or texts, and those are the examples
        self._observed.update(stages)
        for stage in stages:
            self._offers.pop(stage, None)
        return self._take(range(stages[0]))

    def take_all(self) -> list[Observation]:
        return self._take(range(_LOSS + 1))

    def reset(self) -> None:
        """For the next microbatch."""
        self._offers.clear()
        self._observed.clear()

    def _take(self, stages: range) -> list[Observation]:
        taken = []
        for stage in stages:
            offers = self._offers.pop(stage, [])
            highest = max((offer.priority for offer in offers), default=0)
            taken += [offer.observation for offer in offers if offer.priority == highest]
        return taken


def _stages(observation: Observation) -> list[int]:
    kinds = {_GENERATION: Completions, _REWARDS: GroupRewards}
    return [stage for stage, kind in kinds.items() if isinstance(observation, kind)] or [_LOSS]
