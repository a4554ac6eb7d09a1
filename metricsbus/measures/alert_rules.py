"""The evidence that each alert needs, and its advice."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from metricsbus.measures.declared import parts_of
from metricsbus.measures.rollouts import CORRECT, PAID, UNREWARDED

#: A level must hold for this many logs in a row, so that one noisy window raises nothing.
PATIENCE = 3
HISTORY = 20
#: A fall is measured from the best stretch of this many logs, or of ``PATIENCE`` early in a run.
STRETCH = 5

STEP = "~step"
#: Statistics that are not logged, and that the rules read.
UNLOGGED = (UNREWARDED, CORRECT.removesuffix("{}"), PAID.removesuffix("{}"))
#: How the keys start whose history is kept.
WATCHED = (*UNLOGGED, "reward", "entropy", "kl", "frac_reward", "completions/clipped", "sampler/kl", "pairs/")

Log = Mapping[str, float]


@dataclass
class History:
    first: dict[str, float] = field(default_factory=dict)
    recent: dict[str, list[float]] = field(default_factory=dict)
    #: For the total reward and the one that says what is right: all values, in the stretch where it was highest.
    best: dict[str, dict[str, list[float]]] = field(default_factory=dict)

    def add(self, log: Log) -> None:
        log = {key: value for key, value in log.items() if "/by_" not in key or key.startswith(UNLOGGED)}
        for key, value in log.items():
            self.first.setdefault(key, value)
            self.recent[key] = [*self.recent.get(key, ())[1 - HISTORY :], value]
        # The latest logs are left out, since they are the ones that are compared with it.
        stretch = {key: self.recent[key][-PATIENCE - STRETCH : -PATIENCE] for key in log}
        for key in [key for key in log if key == "reward" or parts_of(CORRECT, {key: None})]:
            best = self.best.get(key, {}).get(key)
            if len(stretch[key]) >= PATIENCE and (not best or statistics.fmean(stretch[key]) > statistics.fmean(best)):
                self.best[key] = {name: values for name, values in stretch.items() if values}

    def holds(self, log: Log, key: str, test: Callable[[float], bool]) -> bool:
        values = self.recent.get(key, ())
        return key in log and len(values) >= PATIENCE and all(map(test, values[-PATIENCE:]))

    def latest(self, key: str) -> float:
        return statistics.fmean(self.recent[key][-PATIENCE:])

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "History":
        def lists(named: Mapping[str, Sequence[float]]) -> dict[str, list[float]]:
            return {key: [float(value) for value in values] for key, values in named.items()}

        first = {key: float(value) for key, value in data["first"].items()}
        return History(first, lists(data["recent"]), {key: lists(x) for key, x in data.get("best", {}).items()})


def _entropy_collapse(history: History, log: Log, share: float) -> str | None:
    # Only a policy that samples needs entropy; in DPO or SFT a fall is the aim.
    if "reward" in log and history.holds(log, "entropy", lambda value: value < share * history.first["entropy"]):
        return f"entropy has collapsed from {history.first['entropy']:.3g} to {log['entropy']:.3g}"
    return None


def _kl_spike(history: History, log: Log, times: float) -> str | None:
    # KL starts at 0, so any rise is a large multiple at first.
    # The logs of a reused rollout have no reward, so look for one in any log.
    if "reward" in history.first and "kl" in log and len(values := history.recent["kl"]) > PATIENCE:
        usual = statistics.median(values[:-1])
        if values[-1] > times * max(usual, values[-2], 0.01):
            return f"KL to the reference jumped to {values[-1]:.3g} from a recent median of {usual:.3g}"
    return None


def _no_signal(history: History, log: Log, share: float) -> str | None:
    if not history.holds(log, "frac_reward_zero_std", lambda value: value > share):
        return None
    evidence = f"{log['frac_reward_zero_std']:.0%} of groups have all their rewards alike and so give no gradient"
    return evidence + (f", at a mean reward of {log['reward']:.3g}" if "reward" in log else "")


def _truncation(history: History, log: Log, rise: float) -> str | None:
    if (key := "completions/clipped_ratio") not in log:
        return None
    before = min(history.first[key], statistics.median(history.recent[key]))
    if history.holds(log, key, lambda value: value > before + rise):
        return f"the share of truncated completions has risen from {before:.0%} to {log[key]:.0%}"
    return None


def _sampler_mismatch(history: History, log: Log, kl: float) -> str | None:
    if history.holds(log, "sampler/kl", lambda value: value > kl):
        return f"the sampler's log-probs differ from the trainer's by a KL of {log['sampler/kl']:.3g} a token"
    return None


def _chosen_falling(history: History, log: Log, share: float) -> str | None:
    reward, key = log.get("rewards/chosen", 0.0), "pairs/chosen_below_reference"
    if reward < -0.1 and history.holds(log, key, lambda value: value > share):
        return f"{log[key]:.0%} of chosen completions are less likely than under the reference (reward {reward:.3g})"
    return None


def _length_bias(history: History, log: Log, limit: float) -> str | None:
    key = "pairs/margin_length_correlation"
    # While all log-probs fall, each further token costs reward, so the shorter side wins without any bias.
    shorter = log.get("rewards/chosen", 0.0) >= 0 and history.holds(log, key, lambda r: r < -limit)
    if shorter or history.holds(log, key, lambda r: r > limit):
        side = "shorter" if shorter else "longer"
        return f"the margin follows length, in favour of the {side} answer (r = {log[key]:.2f})"
    return None


def _rewards_missing(history: History, log: Log, share: float) -> str | None:
    if log.get(UNREWARDED, 0.0) > share:
        return f"every reward was None or NaN in {log[UNREWARDED]:.0%} of the rollouts since the last log"
    return None


def _has_fallen(history: History, log: Log, key: str, share: float) -> bool:
    """Whether the key has lost that share of its best level, and far more than it moved by while it was there."""
    if key not in log or key not in history.best:
        return False
    best = history.best[key][key]
    level = statistics.fmean(best)
    fall = max(share * abs(level), 2 * statistics.stdev(best))
    return history.holds(log, key, lambda value: value < level - fall)


def _reward_collapse(history: History, log: Log, share: float) -> str | None:
    if not _has_fallen(history, log, "reward", share):
        return None
    then = history.best["reward"]
    before, now = statistics.fmean(then["reward"]), history.latest("reward")
    # A reward whose mean is near 0 can lose any share of that by chance.
    if before - now < statistics.fmean(then.get("reward_std", [0.0])) / 2:
        return None
    return f"the reward has collapsed to {now:.3g}, from {before:.3g} at step {then[STEP][-1]:.0f}"


def _correct_falling(history: History, log: Log, share: float) -> str | None:
    name = next(iter(parts_of(CORRECT, log)), None)
    key = CORRECT.format(name)
    if name is None or "reward" not in log or not _has_fallen(history, log, key, share):
        return None
    then = {watched: statistics.fmean(values) for watched, values in history.best[key].items()}
    rises = {
        function: history.latest(PAID.format(function)) - before for function, before in parts_of(PAID, then).items()
    }
    if not rises or history.latest("reward") <= then.get("reward", float("inf")):
        return None
    return (
        f"the reward has risen from {then['reward']:.3g} to {history.latest('reward'):.3g} since step "
        f"{history.best[key][STEP][-1]:.0f}, most of all through {max(rises, key=rises.__getitem__)!r}, while "
        f"{repr(name) if name else 'the share of right answers'} fell from {then[key]:.3g} to {history.latest(key):.3g}"
    )


class Rule(NamedTuple):
    threshold: float
    #: The evidence, or None: from the history, the latest log and the threshold.
    evidence: Callable[[History, Log, float], str | None]
    advice: str


_EXPLAIN = "`metricsbus explain` to see what is being paid for"
RULES = {
    "entropy_collapse": Rule(0.1, _entropy_collapse, f"{_EXPLAIN}, a lower learning rate or a higher epsilon_high"),
    "kl_spike": Rule(10.0, _kl_spike, "a lower learning rate, a higher beta or fewer iterations a rollout"),
    "no_signal": Rule(
        0.8,
        _no_signal,
        "reading some completions: if they all game a reward, fix it; "
        "if they are all right or all wrong, use prompts nearer the model's level or larger groups",
    ),
    "truncation": Rule(
        0.25,
        _truncation,
        "reading the cut completions: if they ramble, make sure that length does not pay; if not, raise the length cap",
    ),
    "sampler_mismatch": Rule(
        0.02, _sampler_mismatch, "checking the weight sync, the temperature and the server's precision"
    ),
    "chosen_falling": Rule(
        0.8,
        _chosen_falling,
        "adding the sft loss, a higher beta or a lower learning rate, and look for pairs whose sides are nearly alike",
    ),
    "length_bias": Rule(0.7, _length_bias, "pairs of like length, or the sigmoid_norm loss, which divides by length"),
    "rewards_missing": Rule(0.1, _rewards_missing, "checking the reward functions, and any service that they call"),
    "reward_collapse": Rule(
        0.7, _reward_collapse, "checking the reward functions, then an earlier checkpoint with a lower learning rate"
    ),
    "correct_falling": Rule(0.5, _correct_falling, f"{_EXPLAIN}, and a lower weight for that reward"),
}
