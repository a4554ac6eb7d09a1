"""What the core's lower parts saw in a microbatch. It is observed only if nothing fuller is, such as a loss."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from metricsbus.observations.base import Observation
from metricsbus.observations.online import Completions, GroupRewards, HiddenUpdate, PolicyUpdate


class Stage(IntEnum):
    """In the order in which a row gets its columns."""

    GENERATION = 0
    REWARDS = 1
    LOSS = 2


class Offer(NamedTuple):
    stage: Stage
    make: Callable[[], Observation | None]
    #: Of the offers for one stage, only those with the highest priority are observed.
    priority: int = 0
    #: What it is about, to tell a second offer about the same thing.
    subject: object = None


class Fallbacks:
    def __init__(self) -> None:
        self.offers: list[Offer] = []
        self._observed: set[Stage] = set()
        #: The number of completions in the latest rollout. None if there has been none.
        self.rollout_size: int | None = None

    def add(self, offer: Offer) -> None:
        if offer.stage not in self._observed:
            self.offers.append(offer)

    def before(self, observation: Observation) -> list[Observation]:
        """Drop the offers that this observation replaces, and take those that must be observed ahead of it."""
        kinds = {Stage.GENERATION: Completions, Stage.REWARDS: GroupRewards}
        stages = {stage for stage, kind in kinds.items() if isinstance(observation, kind)} or {Stage.LOSS}
        first = min(stages)
        if isinstance(observation, Completions):
            self.rollout_size = len(observation)
        elif not isinstance(observation, GroupRewards | PolicyUpdate | HiddenUpdate):
            stages.add(Stage.GENERATION)  # any completions have become pairs or texts, and those are the examples
        self._observed |= stages
        self.offers = [offer for offer in self.offers if offer.stage not in stages]
        return self._take(below=first)

    def take_all(self) -> list[Observation]:
        return self._take(below=len(Stage))

    def reset(self) -> None:
        """For the next microbatch."""
        self.offers, self._observed = [], set()

    def _take(self, below: int) -> list[Observation]:
        due = sorted((offer for offer in self.offers if offer.stage < below), key=lambda offer: offer.stage)
        self.offers = [offer for offer in self.offers if offer.stage >= below]
        highest = {offer.stage: offer.priority for offer in sorted(due, key=lambda offer: offer.priority)}
        made = [offer.make() for offer in due if offer.priority == highest[offer.stage]]
        return [observation for observation in made if observation is not None]
