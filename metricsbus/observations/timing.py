"""Where one rank's time went."""

from collections.abc import Mapping
from dataclasses import dataclass

#: Parts of a step. Time belongs to the innermost part that is open, and to ``other`` if none is.
PARTS = ("data", "generate", "reward", "forward", "backward", "optimizer", "tools", "weight_sync")
#: These are not part of a step.
APART = ("evaluate", "save")
#: Spans that are no part of their own: a whole microbatch, and a stretch in which ranks wait for each other.
MICROBATCH, SYNC = "microbatch", "meeting"
#: Starts the span of one reward function.
FUNCTION = "rewards/"


@dataclass(frozen=True)
class Timing:
    #: Seconds by the spans that were open, outermost first. They do not overlap.
    seconds: Mapping[tuple[str, ...], float]
    #: Seconds of async reward functions, which run beside each other.
    beside: Mapping[str, float]
    steps: int
    #: Tokens through the loss.
    tokens: float

    def within(self, span: str) -> float:
        return sum(seconds for spans, seconds in self.seconds.items() if span in spans)
