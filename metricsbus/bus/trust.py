"""Decides, key by key, between our exact value and the trainer's own, re-weighted.

Both are kept for every window. Now and then one microbatch is also recorded apart, filler and all, and at the next
exchange that is compared with what the trainer made of the same microbatch. Every rank does the same comparison
on the same numbers, so they agree without a further collective.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from statistics import fmean
from typing import Any

from metricsbus.bus.adapters.base import Adapter
from metricsbus.bus.phase import STEP_LOSS
from metricsbus.measures.context import LOSS, OWN_KEY, TOKEN_LOSS, Context
from metricsbus.notices import Notices
from metricsbus.recording import keys
from metricsbus.recording.exchange import Parcel
from metricsbus.recording.logs import Logs
from metricsbus.recording.statistics import Table
from metricsbus.recording.window import Window

_THEIRS, _AUDIT = "~theirs/", "~audit/"


class Trust:
    def __init__(self, adapter: Adapter, notices: Notices) -> None:
        self._adapter, self._notices = adapter, notices
        self.distrusted: set[str] = set()
        self._adapters_keys: set[str] = set()
        self._names: dict[str, tuple[str, str]] = {}

    def note(self, drained: Mapping[str, list[float]], weight: int, window: Window) -> dict[str, float]:
        """Keep the trainer's own values, each with this weight. Gives the mean of each key's."""
        means = {}
        for theirs, values in drained.items():
            if theirs not in self._names:
                self._names[theirs] = (keys.clean(theirs[:150]), self._adapter.store.reduction(theirs))
            name, reduction = self._names[theirs]
            means[name] = sum(values) / len(values)
            window.declare(_THEIRS + name, reduction)
            known = [value for value in values if value == value] if self._adapter.nan_is_none else values
            window.add_numbers(_THEIRS + name, known, weight)
            if self._adapter.audit:
                window.reductions[_AUDIT + name] = "max" if name == "num_tokens" else "mean"
                window.add_numbers(_AUDIT + name, known, 1)
        return means

    def claims(self, theirs: dict[str, float], loss: Any) -> dict[str, Any]:
        """What the trainer made of the compared microbatch."""
        state = self._adapter.trainer.accelerator.gradient_state
        cut = state.remainder if state.end_of_dataloader else 0
        return {"values": dict(theirs), "loss": loss, "cut": cut, "tolerance": self._adapter.tolerance}

    def review(self, parcels: Sequence[Parcel], context: Context) -> None:
        adapter = self._adapter
        if adapter.exact:
            self._adapters_keys.update(key for parcel in parcels for key in parcel.tables[1].reductions)
        failure = next((parcel.notes["failure"] for parcel in parcels if parcel.notes["failure"]), None)
        compared = [parcel for parcel in parcels if parcel.notes["claims"] and parcel.tables[1].reductions]
        if failure is None and compared:
            failure = self._compare(compared, context)
        if failure is not None:
            adapter.failure = failure
            lost = {key for key in self._adapters_keys if not key.startswith(keys.HIDDEN) and not OWN_KEY.search(key)}
            self.distrusted |= self._adapters_keys | {"loss"}
            self._notices.warn(
                "adapter",
                f"cannot follow {adapter.name}'s loss ({failure}), so {', '.join(sorted(lost)) or 'its keys'} "
                "are re-weighted, not exact, and it has no sample table.",
            )
        adapter.confirmed = (adapter.confirmed or bool(compared)) and not self.distrusted

    def _compare(self, parcels: Sequence[Parcel], context: Context) -> str | None:
        def finished(some: Sequence[Parcel]) -> Logs:
            return context.finish(Table.merge(parcel.tables[1] for parcel in some), self._notices)

        claims, pooled = parcels[0].notes["claims"], finished(parcels)
        tolerance = max(parcel.notes["claims"]["tolerance"] for parcel in parcels)
        each_rank = cache(lambda: [finished([parcel]) for parcel in parcels])

        def close(ours: float | None, theirs: float) -> bool:
            return ours is not None and math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=tolerance / 10)

        def by_rank(key: str) -> list[float | None]:
            return [logs.get(key) for logs in each_rank()]

        def readings(key: str) -> Iterator[float | None]:
            """The ways in which TRL joins ranks: all rows, the ranks that a loader's end leaves, and rank means."""
            yield pooled[key]
            yield finished([parcel for parcel in parcels if parcel.notes["rank"] < claims["cut"]]).get(key, 0.0)
            yield fmean(value or 0.0 for value in by_rank(key))

        comparable = [key for key in pooled if key != "loss" and not OWN_KEY.search(key)] if self._adapter.exact else []
        comparable = [key for key in comparable if key not in self._adapter.renamed]
        if comparable and not claims["values"].keys() & set(comparable):
            return "it logs none of TRL's keys"
        for key in comparable:
            theirs = claims["values"].get(key)
            if theirs is None:
                if claims["cut"] <= 0:  # at a loader's end, KTO leaves out what only the dropped ranks had
                    self._distrust(key, "the trainer does not log it")
            elif not math.isfinite(theirs) or f"nonfinite/{key}" in pooled:
                continue  # we leave broken values out, and TRL does not
            elif not any(close(ours, theirs) for ours in readings(key)):
                self._distrust(key, f"the trainer has {theirs:.6g} where we have {pooled[key]:.6g}")

        losses = [parcel.notes["claims"]["loss"] for parcel in parcels]
        if "loss" in pooled and None not in losses and math.isfinite(sum(losses)):
            recorded = any(key in parcels[0].tables[1].reductions for key in (LOSS, TOKEN_LOSS))
            agrees = close(pooled["loss"], fmean(losses)) or all(
                close(ours or 0.0, theirs) for ours, theirs in zip(by_rank("loss"), losses, strict=True)
            )
            if recorded and not agrees:
                self._distrust("loss", f"the trainer has {fmean(losses):.6g} where we have {pooled['loss']:.6g}")
        return None

    def _distrust(self, key: str, evidence: str) -> None:
        self.distrusted.add(key)
        self._notices.warn(
            f"check/{key}",
            f"{self._adapter.name} computes {key!r} in another way than we know: on one microbatch {evidence}. "
            "That key is now the trainer's own, re-weighted by batch size.",
        )

    def logs(self, table: Table, context: Context) -> Logs:
        """The table's values, with the trainer's own wherever we have none that we trust."""
        logs = context.finish(table, self._notices, dict.fromkeys(self.distrusted - {"loss"}))
        ours = (table.reductions.keys() | logs.keys()) - self.distrusted
        dropped = self.distrusted | (set() if context.evaluating else {"loss"})
        if "loss" in table.reductions:
            dropped = dropped - {"loss"}  # the user's own
        for key in list(logs) if dropped & logs.keys() else ():
            if key.removeprefix("nonfinite/").partition("/by_")[0] in dropped:
                del logs[key], logs.counts[key]

        for (name, _, _), state in table.by_name().items():
            key = "loss" if name == STEP_LOSS else name.removeprefix(_THEIRS)
            if key == name or key in self._adapter.superseded:
                continue
            if key == "loss" and not context.evaluating:
                if state.nonfinite:
                    logs._put("nonfinite/loss", state.nonfinite, state.nonfinite + state.weight)
            elif key not in ours:
                logs._put(key, state.value(table.reductions[name]), state.weight, exact=False)
                if state.nonfinite:
                    logs._put(f"nonfinite/{key}", state.nonfinite, state.nonfinite + state.weight)
        return logs

    def audit(self, table: Table) -> dict[str, float]:
        """What TRL would have logged: the plain mean of its per-batch values."""
        audited = [key for key in table.reductions if key.startswith(_AUDIT)] if self._adapter.audit else []
        values = {key.removeprefix(_AUDIT): table.state(key).value(table.reductions[key]) for key in audited}
        return {f"stock/{key}": value for key, value in values.items() if value is not None}
