"""Where training stands on one rank between two optimizer steps, which is what a checkpoint must describe.

A checkpoint may be saved in the middle of a step. It then has the number of the step before, and a resume takes the
unfinished step again. So a snapshot is taken as each step begins. That reads nothing from a device.
"""

from dataclasses import dataclass
from typing import Any

from metricsbus.bus.checkpoint import Totals
from metricsbus.bus.phase import Phase
from metricsbus.bus.trainer_values import Tally
from metricsbus.recording.rows import Rows
from metricsbus.recording.statistics import Table
from metricsbus.recording.window import Window


@dataclass
class Snapshot:
    phase: Phase
    totals: Totals
    #: What all ranks had merged, and the step at which they did.
    merged: Table
    merged_at: int
    #: This rank's values since.
    window: Window
    tally: Tally
    restored: Table
    #: The completions that were still waiting for the loss.
    unused: Rows | None
    #: The record's ancestry and the alerts. They are kept only if the unfinished step is logged, which changes them.
    before_log: tuple[Any, Any] | None = None

    @classmethod
    def of(cls, phase: Phase, totals: Totals) -> "Snapshot":
        collector = phase.collector
        local = collector.window.snapshot(), phase.tally.snapshot(), phase.restored
        return cls(phase, totals, phase.table, phase.merged_at, *local, collector.rows.unused())

    def unmerged(self, nan_is_none: bool, audit: bool) -> Table:
        """This rank's values that the others have not seen. It reads from the device."""
        return Table.merge_alike([self.window.table(), self.tally.table(nan_is_none, audit), self.restored])[0]
