"""What a check is, and what it gives: a problem, a remark, nothing, or the reason why it could not look."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from metricsbus.checks.evidence import Evidence
    from metricsbus.checks.recent import Log, RecentLogs


@dataclass(frozen=True)
class Problem:
    name: str
    #: Where it began.
    step: int
    #: What is wrong and the evidence for it, as one sentence with no capital and no full stop.
    finding: str
    #: What to do. It follows the word "try".
    advice: str
    #: The numbers in ``finding``.
    numbers: Mapping[str, Any] = field(default_factory=dict)
    #: Each has an ``example_id``, a ``step``, a ``prompt_id`` and perhaps a ``note``.
    examples: Sequence[Mapping[str, Any]] = ()
    #: The last step that showed it, if it has passed.
    until: int | None = None
    #: Steps whose weights are worth going back to, the best first. Empty if going back would not help.
    good_steps: Sequence[int] = ()
    #: The problems that are only its symptoms, if they come at the same time.
    explains: Collection[str] = ()
    #: True if it does not harm training, and so is listed last.
    is_minor: bool = False


class Remark(NamedTuple):
    """Something that a check saw and that is no problem, in whole sentences."""

    text: str


class CannotCheck(Exception):
    """The run lacks what a check needs. The message says what, and how to record it."""


class Threshold(NamedTuple):
    """An alert on the logged values, whose level the user can set. ``stop_on`` goes by this condition alone."""

    name: str
    default: float
    #: What was seen, or None: from the recent logs, the latest log and the level.
    crossed: Callable[["RecentLogs", "Log", float], str | None]
    advice: str
    #: False if crossing it is a plain fact. Otherwise noise can cross it, so the check must find the problem too.
    needs_support: bool = True


@dataclass(frozen=True)
class Check:
    name: str
    find: Callable[["Evidence"], Problem | Remark | None]
    #: ``rollouts`` or ``pairs``; empty if it is for any trainer.
    kinds: tuple[str, ...] = ()
    #: Whether merged statistics are evidence enough, so that it also runs during training.
    is_live: bool = True
    threshold: Threshold | None = None


def steps_before(step: int) -> range:
    """``good_steps`` for a problem whose first examples, at ``step``, came from weights that were still sound."""
    return range(step - 1, 0, -1)
