"""A finished window on its way into the trainer's log."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from metricsbus.recording.logs import Logs
from metricsbus.recording.samples import Row


@dataclass
class SplitValues:
    """The values of one split."""

    split: str
    #: Empty in training.
    prefix: str
    logs: Logs
    #: The keys that stand for one of the trainer's. Any other gives way to the trainer's of that name.
    replacing: set[str]


@dataclass
class Result:
    values: SplitValues
    step: int
    #: The number of the evaluation; None in training.
    evaluation: int | None
    #: After the last of several eval sets: their values together.
    pooled: SplitValues | None = None
    #: TRL's own values, under ``stock/``.
    audit: Mapping[str, float] = field(default_factory=dict)
    rows: Sequence[Row] = ()
    alerts: Sequence[Mapping[str, Any]] = ()
    #: What :meth:`offer` has put into the trainer's dict.
    offered: dict[str, float] = field(default_factory=dict)

    @property
    def evaluating(self) -> bool:
        return self.evaluation is not None

    def parts(self) -> list[SplitValues]:
        return [self.values] if self.pooled is None else [self.values, self.pooled]

    def offer(self, logs: MutableMapping[str, Any]) -> None:
        """Add our values under the keys that are still free."""
        values = [(part.prefix + key, value) for part in self.parts() for key, value in part.logs.items()]
        for key, value in (*values, *((self.values.prefix + key, value) for key, value in self.audit.items())):
            if key not in logs:
                logs[key] = self.offered[key] = value
