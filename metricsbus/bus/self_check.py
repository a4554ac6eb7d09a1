"""Compares our values with the trainer's own, so that a trainer which has changed does not get wrong ones from us.

Now and then one microbatch is measured a second time, filler and all, as the trainer sees it. In an evaluation, the
loss of every batch is kept too. At the next exchange every rank makes the same comparison of the same numbers, so they
agree without a further collective.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from metricsbus.adapters.generic import Generic
from metricsbus.bus.trainer_values import numbers
from metricsbus.common.notices import Notices
from metricsbus.measures.declared import finish, is_the_trainers, measure, names_from
from metricsbus.measures.work import LOSS, NEW_TOKENS, TOKEN_LOSS
from metricsbus.observations.base import Observation
from metricsbus.recording.logs import Logs
from metricsbus.recording.statistics import Table
from metricsbus.recording.window import Stat, Window
from metricsbus.tensors.devices import send, wide
from metricsbus.text import keys

#: Relative tolerances: for a key, for the loss, and for either in bf16 or fp16.
_KEY_TOLERANCE, _LOSS_TOLERANCE, _HALF_TOLERANCE = 1e-3, 1e-4, 5e-2


class Probe(NamedTuple):
    """One microbatch: our stats, and the values that the trainer added to its lists."""

    window: Window
    stock: Sequence[tuple[str, list[Any]]]
    #: At a loader's end, ``gather_for_metrics`` keeps only this many of the gathered values. Otherwise 0.
    kept: int


@dataclass
class RankReport:
    """What one rank brings to the comparison."""

    rank: int
    failures: Mapping[type, str]
    half_precision: bool
    #: The trainer's values for the probed microbatch; None if there was none.
    values: Mapping[str, float] | None
    kept: int
    #: For each batch of an evaluation, a row from :func:`loss_sums`.
    losses: np.ndarray


@torch.inference_mode()
def loss_sums(loss: Tensor, ours: Sequence[Stat]) -> Tensor:
    """On the loss's device: the trainer's loss, then the total and the weight of each of our two parts of it."""
    sums = wide(loss.new_zeros(5))
    sums[0] = loss
    for stat in ours:
        values, at = wide(stat.values), 1 if stat.name == LOSS else 3
        weights = torch.ones_like(values) if stat.weights is None else stat.weights
        part = torch.stack([(values * weights).masked_fill(weights == 0, 0).sum(), wide(weights).sum()])
        sums[at : at + 2] += send(part, sums.device)
    return sums


class SelfCheck:
    def __init__(self, trainer_name: str, notices: Notices) -> None:
        self._name, self._notices = trainer_name, notices
        #: The keys in which the trainer differs from us.
        self.distrusted: set[str] = set()
        #: The kinds of observation that this rank has given up, and those that all ranks know to be given up.
        self.failures: dict[type, str] = {}
        self._given_up: set[type] = set()
        #: Whether all ranks have agreed with the trainer so far. It changes only at an exchange.
        self.has_passed = False

    @torch.inference_mode()
    def probe(
        self, observations: Sequence[Observation], stock: Sequence[tuple[str, list[Any]]], adapter: Generic
    ) -> Probe | None:
        window = Window()
        for observation in observations:
            with_filler = replace(observation.examples, real=observation.examples.size)
            for stat in measure(observation.as_the_trainer_has_it(), frozenset(), adapter.collector.evaluating):
                if not stat.name.startswith(keys.DIAGNOSTIC):
                    window.add(stat._replace(batch=stat.batch and with_filler))
        ours = set(filter(is_the_trainers, window.reductions))
        if adapter.knows_the_keys and ours and ours.isdisjoint(key for key, _ in stock):
            # The passes that we saw may mean anything, so their rows must not be kept either.
            self.failures.update({type(observation): "it logs none of TRL's keys" for observation in observations})
            adapter.collector.rows.discard()
            return None
        state = adapter.trainer.accelerator.gradient_state
        kept = max(state.remainder, 0) if state.end_of_dataloader else 0
        return None if kept and adapter.gathers_examples else Probe(window, stock, kept)

    def report(self, rank: int, probe: Probe | None, losses: Sequence[Tensor], half_precision: bool) -> RankReport:
        values = None
        if probe is not None:
            values = {key: sum(known) / len(known) for key, listed in probe.stock if (known := numbers(listed))}
        rows = torch.stack(list(losses)).cpu().double().numpy() if losses else np.zeros((0, 5))
        return RankReport(rank, dict(self.failures), half_precision, values, 0 if probe is None else probe.kept, rows)

    def review(self, reports: Sequence[RankReport], probes: Sequence[Table], table: Table, adapter: Generic) -> None:
        """``probes`` are each rank's, and ``table`` is all that the window holds."""
        for kind, reason in {kind: why for report in reports for kind, why in report.failures.items()}.items():
            self._give_up(kind, reason, table)
        half_precision = any(report.half_precision for report in reports)
        probed = [
            (report, self.trusted(probe))
            for report, probe in zip(reports, probes, strict=True)
            if report.values is not None
        ]
        if probed:
            self._compare_keys(probed, _HALF_TOLERANCE if half_precision else _KEY_TOLERANCE, adapter)
        if "loss" not in self.distrusted and not self.trusted(table).reductions.keys().isdisjoint((LOSS, TOKEN_LOSS)):
            self._compare_losses(
                [report.losses for report in reports], _HALF_TOLERANCE if half_precision else _LOSS_TOLERANCE
            )
        self.has_passed = (self.has_passed or bool(probed)) and not self.distrusted and not self._given_up

    def trusted(self, table: Table) -> Table:
        """The table without what the trainer computes in another way, or what we could not follow."""
        names = {name for kind in self._given_up for name in names_from(kind, table.reductions)} | self.distrusted
        if "loss" in self.distrusted:
            names |= {LOSS, TOKEN_LOSS}
        return table.without(names - {"loss"})  # a "loss" in the table is one that the user recorded

    def counts_tokens(self) -> bool:
        lost = NEW_TOKENS in self.distrusted or any(names_from(kind, [NEW_TOKENS]) for kind in self._given_up)
        return not lost

    def _give_up(self, kind: type[Observation], reason: str, table: Table) -> None:
        self.failures.setdefault(kind, reason)
        if kind in self._given_up:
            return
        self._given_up.add(kind)
        tallied = {name.partition("/")[2] for name in table.reductions if name.startswith(keys.HIDDEN)}
        lost = sorted(key for key in names_from(kind, tallied) if is_the_trainers(key))
        values = f"{', '.join(lost)} are its own values" if lost else "those values are its own"
        self._notices.warn(
            "adapter",
            f"cannot follow {self._name}'s {kind.about} ({reason}), so {values}, re-weighted by batch size, "
            "and the tables lack that part. To make them exact, record them with current(), or pass adapter=.",
        )

    def _compare_keys(self, probed: Sequence[tuple[RankReport, Table]], tolerance: float, adapter: Generic) -> None:
        def values(tables: Iterator[Table]) -> Logs:
            return finish(Table.merge(tables), frozenset(), self._notices)

        first, pooled = probed[0][0], values(table for _, table in probed)
        by_rank = cache(lambda: [values(iter([table])) for _, table in probed])

        def readings(key: str) -> Iterator[float]:
            """TRL may take all rows, the ranks that a loader's end leaves, the ranks' means, or its own rank's."""
            yield pooled[key]
            yield values(table for report, table in probed if report.rank < first.kept).get(key, 0.0)
            yield fmean(logs.get(key, 0.0) for logs in by_rank())
            yield by_rank()[0].get(key, 0.0)

        assert first.values is not None
        for key in [key for key in pooled if key != "loss" and is_the_trainers(key) and key not in adapter.unlogged]:
            stock = first.values.get(key)
            if stock is None:
                # At a loader's end, KTO leaves out what only the dropped ranks had.
                if adapter.knows_the_keys and not first.kept:
                    self._distrust(key, "the trainer does not log it")
            elif not math.isfinite(stock) or key in pooled.nonfinite:
                continue  # we leave broken values out, and TRL does not
            elif not any(math.isclose(x, stock, rel_tol=tolerance, abs_tol=tolerance / 10) for x in readings(key)):
                self._distrust(key, f"the trainer has {stock:.6g} where we have {pooled[key]:.6g}")

    def _compare_losses(self, by_rank: Sequence[np.ndarray], tolerance: float) -> None:
        """A trainer may divide by this rank's count or by that of all ranks, so either may agree."""
        batches = min(map(len, by_rank))
        sums = np.stack([losses[:batches] for losses in by_rank])

        def compared(sums: np.ndarray, stock: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Our loss of each batch, and whether it agrees."""
            totals, weights = sums[..., [1, 3]], sums[..., [2, 4]]
            with np.errstate(all="ignore"):
                ours = np.where(weights > 0, totals / weights, 0).sum(-1)
                return ours, ~np.isfinite(ours) | np.isclose(ours, stock, tolerance, tolerance / 10)

        stock = sums[..., 0].mean(0)
        ours, agrees = compared(sums.sum(0), stock)
        _, agrees_on_rank = compared(sums, sums[..., 0])
        if len(differing := np.flatnonzero(~agrees & ~agrees_on_rank.all(0))):
            batch = differing[0]
            self._distrust("loss", f"the trainer has {stock[batch]:.6g} where we have {ours[batch]:.6g}")

    def _distrust(self, key: str, evidence: str) -> None:
        self.distrusted.add(key)
        self._notices.warn(
            f"check/{key}",
            f"{self._name} computes {key!r} in its own way: on one batch {evidence}. So that key is the trainer's "
            "value, re-weighted by batch size. To make it exact, record it for each example with current().mean().",
        )
