"""The latest logged values, for the alerts with a threshold. Checkpoints hold this state, so its keys are fixed."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

#: A level must hold for this many logs in a row, so that one noisy window raises nothing.
PATIENCE = 3
HISTORY = 20
#: A fall is measured from the best stretch of this many logs, or of ``PATIENCE`` early in a run.
STRETCH = 5

STEP = "~step"
#: Statistics of ``measures/rollouts.py`` that are not logged. A reward function's name follows the last two.
UNREWARDED, CORRECT, PAID = "~unrewarded", "~correct/", "~paid/"
UNLOGGED = (UNREWARDED, CORRECT, PAID)
#: How the keys start whose history is kept.
WATCHED = (*UNLOGGED, "reward", "entropy", "kl", "frac_reward", "completions/clipped", "sampler/kl", "pairs/")

Log = Mapping[str, float]


@dataclass
class RecentLogs:
    first: dict[str, float] = field(default_factory=dict)
    recent: dict[str, list[float]] = field(default_factory=dict)
    #: For the total reward and the one that says what is right: all values, in the stretch where it was highest.
    best: dict[str, dict[str, list[float]]] = field(default_factory=dict)

    def add(self, step: int, log: Log) -> None:
        log = {
            key: value
            for key, value in log.items()
            if key.startswith(WATCHED) and ("/by_" not in key or key.startswith(UNLOGGED))
        } | {STEP: step}
        self.first = log | self.first
        for key, value in log.items():
            self.recent[key] = [*self.recent.get(key, ())[1 - HISTORY :], value]
        # The latest logs are left out, since they are the ones that are compared with it.
        stretch = {key: self.recent[key][-PATIENCE - STRETCH : -PATIENCE] for key in log}
        for key in [key for key in log if key == "reward" or key.startswith(CORRECT)]:
            best = self.best.get(key, {}).get(key)
            if len(stretch[key]) >= PATIENCE and (not best or statistics.fmean(stretch[key]) > statistics.fmean(best)):
                self.best[key] = {name: values for name, values in stretch.items() if values}

    def holds(self, log: Log, key: str, test: Callable[[float], bool]) -> bool:
        values = self.recent.get(key, ())
        return key in log and len(values) >= PATIENCE and all(map(test, values[-PATIENCE:]))

    def latest(self, key: str) -> float:
        return statistics.fmean(self.recent[key][-PATIENCE:])

    def has_fallen(self, log: Log, key: str, share: float) -> bool:
        """Whether the key has lost that share of its best level, and far more than it moved by while it was there."""
        if key not in log or key not in self.best:
            return False
        best = self.best[key][key]
        level = statistics.fmean(best)
        if not self.holds(log, key, lambda value: value < level - share * abs(level)):
            return False
        return self.holds(log, key, lambda value: value < level - 2 * statistics.stdev(best))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "RecentLogs":
        def lists(named: Mapping[str, Sequence[float]]) -> dict[str, list[float]]:
            return {key: [float(value) for value in values] for key, values in named.items()}

        first = {key: float(value) for key, value in data["first"].items()}
        return RecentLogs(first, lists(data["recent"]), {key: lists(x) for key, x in data.get("best", {}).items()})
