"""What a sink is, and what it is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One log of a run. It holds only JSON types, apart from a NaN or inf that the Trainer logged itself."""

    step: int
    #: ``train``, ``eval``, ``eval_<set>``, ``test``, or the ``metric_key_prefix`` of the call.
    split: str
    #: Seconds since 1970.
    time: float
    #: Everything in the Trainer's log, under the Trainer's keys: ``reward``, ``eval_a_reward``.
    metrics: Mapping[str, Any] = field(default_factory=dict)
    #: The examples, tokens or groups behind each value that metricsbus computed.
    counts: Mapping[str, float] = field(default_factory=dict)
    #: For each key: ``exact``, ``re-weighted``, or ``trainer`` for a value passed on untouched.
    exactness: Mapping[str, str] = field(default_factory=dict)
    #: For each key: ``edges`` (n + 1 rising numbers) and ``counts`` (n weights).
    histograms: Mapping[str, Mapping[str, Sequence[float]]] = field(default_factory=dict)
    #: Rows, decoded, redacted and cut. Cells are text, numbers, booleans or None; ``tokens`` holds the token view.
    samples: Sequence[Mapping[str, Any]] = ()
    #: Each has a ``name`` and a ``message``.
    alerts: Sequence[Mapping[str, str]] = ()


class Sink(Protocol):
    """An output. Both methods run on the main process only, one call at a time, off the training thread."""

    def write(self, entry: Entry) -> None:
        """Take one log, after the Trainer's own reporters have had its scalars."""

    def close(self) -> None:
        """Finish writing: ``train``, ``evaluate`` or ``predict`` is returning. A later call writes again."""
