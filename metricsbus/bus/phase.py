"""One window of training or one evaluation, from its first microbatch to its merged values."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from metricsbus.measures.context import NEW_TOKENS, TOKENS, Context
from metricsbus.recording import samples
from metricsbus.recording.exchange import Parcel, Ranks, exchange
from metricsbus.recording.logs import Logs
from metricsbus.recording.statistics import Table
from metricsbus.recording.window import Window

#: The loss that each microbatch returned.
STEP_LOSS = "~step_loss"


@dataclass
class Phase:
    split: str
    context: Context
    max_samples: int
    #: What all ranks had seen by their last exchange, or by the checkpoint that the run resumed from.
    table: Table = field(default_factory=Table)
    rows: list[samples.Row] = field(default_factory=list)
    #: Whether the next microbatch is to be compared with the trainer's own values.
    check_next: bool = True

    def __post_init__(self) -> None:
        self._work: Any = 0.0
        self._reopen()

    def _reopen(self) -> None:
        self.window = Window(self.max_samples)
        #: The compared microbatch's values, and what the trainer made of it.
        self.probe = Window()
        self.claims: dict[str, Any] = {}
        self.seconds = 0.0

    def watch(self, loss: Tensor) -> None:
        """Keep a training loss, to count the broken ones. Filler trains, so its loss is watched too."""
        self.window.reductions[STEP_LOSS] = "mean"
        self.window.add_copy(STEP_LOSS, loss if loss.ndim == 0 else loss.mean())

    def gather(self, ranks: Ranks, notes: dict[str, Any]) -> list[Parcel]:
        """Exchange, and add what the ranks brought to ``table`` and ``rows``."""
        claims = {name: x.float().mean().item() if isinstance(x, Tensor) else x for name, x in self.claims.items()}
        notes = notes | {"rank": ranks.index, "seconds": self.seconds, "claims": claims}
        parcel = Parcel([self.window.table(), self.probe.table()], self.window.samples.rows(), notes)
        self._reopen()
        parcels = exchange(parcel, ranks, self.max_samples)
        self.table = Table.merge([self.table, *(parcel.tables[0] for parcel in parcels)])
        self.rows = samples.final([*self.rows, *(row for p in parcels for row in p.rows)], self.max_samples, spare=True)
        self._work += np.array([(p.tables[0].state(TOKENS).total, p.notes["seconds"]) for p in parcels])
        return parcels

    def new_tokens(self) -> float:
        return self.table.state(NEW_TOKENS).total

    def add_speed(self, logs: Logs) -> None:
        tokens, seconds = self._work.T
        if tokens.sum() and seconds.max() and "throughput" in self.context.diagnostics:
            logs._put("throughput/tokens_per_second", float(tokens.sum() / seconds.max()), tokens.sum())
            logs._put("throughput/token_imbalance", float(tokens.max() / tokens.mean()), tokens.sum())
