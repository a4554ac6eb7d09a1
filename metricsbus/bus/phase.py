"""One window of training, or one evaluation, from its first microbatch to its merged state."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from metricsbus.bus.self_check import Probe, loss_sums
from metricsbus.bus.trainer_values import Tally
from metricsbus.collecting.collector import Collector
from metricsbus.measures.work import NEW_TOKENS, TOKENS
from metricsbus.recording import samples
from metricsbus.recording.exchange import Parcel, exchange
from metricsbus.recording.render import Renderer
from metricsbus.recording.statistics import Table
from metricsbus.recording.window import Stat

#: The loss that each microbatch returned.
STEP_LOSS = "~step_loss"


def evaluation_split(prefix: str) -> str:
    """The split ``train`` is training's own, whatever an evaluation's keys start with."""
    return "train_eval" if prefix == "train" else prefix


class Phase:
    def __init__(
        self, collector: Collector, prefix: str = "train", evaluation: int | None = None, first_step: int = 0
    ) -> None:
        """``prefix`` is an evaluation's ``metric_key_prefix``."""
        self.collector, self.prefix, self.evaluation = collector, prefix, evaluation
        self.evaluating = evaluation is not None
        self.split = evaluation_split(prefix) if self.evaluating else "train"
        #: In training: the step after which it began, and its number within this call of ``train``.
        self.first_step, self.number = first_step, 1
        #: What all ranks had seen by their last exchange, or by the checkpoint that the run resumed from.
        self.table = Table()
        self.rows: list[samples.Row] = []
        self.merged_at = first_step
        #: What this rank has seen since, besides what the collector holds. ``restored`` is from a checkpoint.
        self.restored = Table()
        self.unsent_rows: list[samples.Row] = []
        self.tally = Tally()
        self.probe: Probe | None = None
        self.losses: list[Tensor] = []
        self.half_precision = False
        #: Whether the next microbatch is to be compared with the trainer's own values.
        self.check_next = True
        #: Whether another evaluation loop has run inside this one, and been recorded in its place.
        self.has_inner_loop = False
        #: This rank's tokens through the loss.
        self.local_tokens = 0.0

    def next_window(self, step: int) -> "Phase":
        window = Phase(self.collector, first_step=step)
        window.number = self.number + 1
        # Checks thin out, to windows 1, 2, 4, 8 and so on: at the first step many values are trivially 0.
        window.check_next = window.number.bit_count() == 1
        return window

    def note_loss(self, loss: Tensor) -> None:
        collector = self.collector
        loss = loss.detach().clone() if loss.ndim == 0 else loss.detach().float().mean()
        # In training this only counts the broken ones. Filler trains, so there its loss counts too.
        collector.window.add(Stat(STEP_LOSS, "mean", loss, None, collector.batch if self.evaluating else None))
        if collector.losses:
            self.losses.append(loss_sums(loss, collector.losses))
            self.half_precision |= loss.dtype in (torch.bfloat16, torch.float16)

    def take_local(self) -> Table:
        """Empty this rank's window."""
        table = self.collector.end_window().table()
        self.local_tokens += table.state(TOKENS).total
        return table

    def collect_rows(self, renderer: Renderer, spare: bool = True) -> None:
        """Move the collector's candidates for the table to ``unsent_rows``; ``spare`` ones are for a later merge."""
        collector = self.collector
        rows = renderer.redacted(collector.samples.end_window(spare))
        if self.unsent_rows:
            rows = samples.final([*self.unsent_rows, *rows], collector.setup.max_samples, spare=True)
        self.unsent_rows = rows

    def exchange(
        self, tables: Sequence[Table], notes: dict[str, Any], renderer: Renderer, ends_window: bool
    ) -> list[Parcel]:
        """Add what all ranks bring to ``table`` and ``rows``. Each parcel's last table is that rank's probe."""
        setup = self.collector.setup
        probe = Table() if self.probe is None else self.probe.window.table()
        self.probe, self.losses = None, []
        has_all_rows = ends_window and setup.ranks.count == 1 and not (self.rows or self.unsent_rows)
        self.collect_rows(renderer, spare=not has_all_rows)
        rows, self.unsent_rows = self.unsent_rows, []
        if self.restored.reductions:
            tables, self.restored = [Table.merge_alike([*tables, self.restored])[0]], Table()
        parcels = exchange(Parcel([*tables, probe], rows, notes), setup.ranks, setup.max_samples)
        new = Table.merge(table for parcel in parcels for table in parcel.tables[:-1])
        self.table, changed = Table.merge_alike([new, self.table])
        for key in changed:
            message = f"{key!r} had another reduction before the last checkpoint, so its values from then are dropped."
            setup.notices.warn(f"reduction/{key}", message)
        brought = [row for parcel in parcels for row in parcel.rows]
        self.rows = samples.final([*self.rows, *brought], setup.max_samples, spare=True)
        return parcels

    def new_tokens(self) -> float:
        return self.table.state(NEW_TOKENS).total
