"""What a check gives: a problem, nothing, or the reason why it could not look."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Problem:
    name: str
    #: Where it began.
    step: int
    #: What is wrong and the evidence for it, as one clause: no capital, no full stop.
    finding: str
    #: What to do. It follows "try".
    advice: str
    #: The numbers in ``finding``.
    evidence: Mapping[str, Any] = field(default_factory=dict)
    #: Each has an ``example_id``, a ``step`` and a ``prompt_id``.
    examples: Sequence[Mapping[str, Any]] = ()
    #: The last step that showed it, if it has passed.
    until: int | None = None
    #: The last step whose weights it had not harmed. None if going back to a checkpoint would not help.
    last_good_step: int | None = None


class CannotCheck(Exception):
    """The run lacks what a check needs. The message says what, and how to record it."""
