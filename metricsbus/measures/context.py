"""What the measures know of the run, and the values that can only be worked out after the merge."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from metricsbus.notices import Notices
from metricsbus.recording.logs import Logs, full_key, summarise
from metricsbus.recording.recorder import Recorder
from metricsbus.recording.statistics import Name, State, Table

DIAGNOSTICS = ("groups", "lengths", "histograms", "sampler", "pairs", "throughput", "stderr", "tokens")
#: Matches the keys that are ours, and so have no value of TRL's to be compared with.
OWN_KEY = re.compile(r"^(groups|nonfinite|pairs|sampler|throughput)/|^pass_at_|/stderr$|_length_(right|wrong)$")

#: The loss is the sum of these two means, where they are recorded.
LOSS, TOKEN_LOSS = "~loss", "~token_loss"
#: Tokens new to the run; tokens through the loss; places in those batches, padding included.
NEW_TOKENS, TOKENS, PLACES = "~new_tokens", "~tokens", "~places"
SAMPLER_RATIO = "~sampler_ratio"
MARGIN, LENGTH_GAP, MARGIN_PLUS_GAP = "~margin", "~length_gap", "~margin_plus_gap"
UNPAIRED = "~unpaired"

Correct = str | Callable[[Mapping[str, Tensor]], Any] | None


class SettingError(ValueError):
    """One of the user's settings does not fit the run."""


@dataclass
class Context:
    diagnostics: Collection[str] = DIAGNOSTICS
    correct: Correct = None
    evaluating: bool = False
    #: The table column of the latest rollout, which the loss later gives per-token values.
    completions: Any = None

    def finish(self, table: Table, notices: Notices, shown: dict[str, str | None] | None = None) -> Logs:
        logs, states = summarise(table, notices, shown), table.by_name()
        for name, state in states.items():
            if shown and name[0] in shown:
                continue
            if name[0] in (LOSS, TOKEN_LOSS) and "loss" not in table.reductions:
                logs._put(full_key(name, "loss"), loss_of(states, name), states.get((LOSS, *name[1:]), state).weight)
                if state.nonfinite and not name[1]:
                    logs._put("nonfinite/loss", state.nonfinite, state.nonfinite + state.weight)
            elif name[0] == SAMPLER_RATIO and state.total:
                # (sum of ratios)² / (n * sum of squared ratios)
                ess = 1 / (1 + state.spread * state.weight / (state.total * state.total))
                logs._put(full_key(name, "sampler/ess"), ess, state.weight)
            elif name[0] == MARGIN_PLUS_GAP:
                r = _correlation(states[MARGIN, *name[1:]], states[LENGTH_GAP, *name[1:]], state)
                logs._put(full_key(name, "pairs/margin_length_correlation"), r, state.weight)
            elif name[0] == UNPAIRED:
                chosen, rejected = (logs.get(full_key(name, f"rewards/{side}")) for side in ("chosen", "rejected"))
                if chosen is not None and rejected is not None:
                    logs._put(full_key(name, "rewards/margins"), chosen - rejected, state.weight)
        tokens, places = (states.get((key, "", ""), State()).total for key in (TOKENS, PLACES))
        if places and "throughput" in self.diagnostics:
            logs._put("throughput/padding_share", 1 - tokens / places, places)
        return logs


def context_of(recorder: Recorder) -> Context:
    if recorder._context is None:
        recorder._context = Context()
    return recorder._context


def loss_of(states: Mapping[Name, State], name: Name = (LOSS, "", "")) -> float | None:
    means = [states[key, *name[1:]].value("mean") for key in (LOSS, TOKEN_LOSS) if (key, *name[1:]) in states]
    known = [mean for mean in means if mean is not None]
    return sum(known) if known else None


def _correlation(x: State, y: State, both: State) -> float | None:
    """Pearson's r, from var(x + y) = var(x) + var(y) + 2 cov(x, y)."""
    if not x.weight == y.weight == both.weight or x.low >= x.high or y.low >= y.high:
        return None
    return max(-1.0, min(1.0, (both.spread - x.spread - y.spread) / (2 * math.sqrt(x.spread * y.spread))))
