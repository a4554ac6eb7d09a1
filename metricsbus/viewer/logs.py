"""What a run's logs hold besides their numbers: alerts, histograms, and which evaluation each one is."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from metricsbus.reader import Run
from metricsbus.viewer.wording import for_page

MAX_HISTOGRAMS = 200


@dataclass
class Histograms:
    """Those of one key and split: every ``stride``-th, and the last."""

    seen: int = 0
    stride: int = 1
    kept: list[dict[str, Any]] = field(default_factory=list)
    last: dict[str, Any] = field(default_factory=dict)

    def add(self, histogram: dict[str, Any]) -> None:
        if self.seen % self.stride == 0:
            self.kept.append(histogram)
        if len(self.kept) > MAX_HISTOGRAMS:
            self.kept, self.stride = self.kept[::2], 2 * self.stride
        self.seen, self.last = self.seen + 1, histogram

    def answer(self) -> dict[str, Any]:
        logs = list({histogram["step"]: histogram for histogram in [*self.kept, self.last]}.values())
        thinned = f"These are {len(logs):,} of {self.seen:,} logs, evenly spaced."
        return {"logs": logs, "notes": [thinned] if self.stride > 1 else []}


class LogIndex:
    def __init__(self, run: Run) -> None:
        #: ``logged`` is the step of an alert's log. ``step`` differs from it if the alert is about one example.
        self.alerts: list[dict[str, Any]] = []
        #: By key and split.
        self.histograms: dict[tuple[str, str], Histograms] = defaultdict(Histograms)
        #: The split and the step of each log, by its id.
        self.places: dict[str, tuple[str, int]] = {}
        evaluations: dict[str, str] = {}
        has_examples = run.has_examples
        for log in run.logs():
            entry = log.entry
            self.places[log.id] = entry.split, entry.step
            self.alerts += [
                {"step": entry.step, **alert, "split": entry.split, "logged": entry.step}
                | {"message": for_page(alert.get("message", ""))}
                for alert in entry.alerts
            ]
            for logged, histogram in entry.histograms.items():
                edges, counts = histogram.get("edges", ()), histogram.get("counts", ())
                if counts and len(edges) == len(counts) + 1:
                    key = entry.key(logged)
                    self.histograms[key.unprefixed, key.split].add(
                        {"step": entry.step, "edges": edges, "counts": counts}
                    )
            if entry.split != "train" and entry.counts and (evaluation := log.evaluation if has_examples else log.id):
                evaluations[log.id] = evaluation
        repeats = Counter(self.places[log] for log in evaluations)
        #: By split and log, the value in the column ``evaluation`` of the evaluations that share their step.
        self.evaluations = {
            (self.places[log][0], log): name for log, name in evaluations.items() if repeats[self.places[log]] > 1
        }

    def between(self, split: str, first_step: int, last_step: int) -> set[str]:
        return {log for log, place in self.places.items() if place[0] == split and first_step <= place[1] <= last_step}
