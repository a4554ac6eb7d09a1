"""What the checks look at. A record and a run that is training both give it, so one check serves both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from metricsbus.checks.falls import Fall, Scale, find_fall
from metricsbus.checks.problem import CannotCheck
from metricsbus.checks.series import Series
from metricsbus.common.weight_change import WeightChange

if TYPE_CHECKING:
    from metricsbus.checks.stored import StoredExamples
    from metricsbus.reader import Run

#: The trainer's logged keys that are series as they are, with a bin for each log.
LOGGED = {
    "grad_norm": "grad_norm",
    "learning_rate": "learning_rate",
    "loss": "loss",
    "sampler/kl": "sampler_kl",
    "waste/sampler_share": "sampler_waste",
    "sampling/importance_sampling_ratio/mean": "sampler_weight",
}
#: The key that says how an evaluation went, for each kind of run. Its standard error is logged beside it.
EVAL_KEYS = {"rollouts": "reward", "pairs": "rewards/accuracies"}
#: The start of a series' name: the share of completions that this reward function should have scored, and did not.
LOST = "lost/"


def beta_in(args: Mapping[str, Any]) -> float | None:
    """Online DPO takes a list, with one for each epoch."""
    beta = args.get("beta")
    beta = beta[0] if isinstance(beta, list) and beta else beta
    return float(beta) if isinstance(beta, int | float) else None


class EvalScore(NamedTuple):
    split: str
    step: int
    mean: float
    stderr: float
    count: float  # type: ignore[assignment]


class BrokenValues(NamedTuple):
    """The first log in which a key had values that were NaN or infinite."""

    key: str
    split: str
    #: The steps that the log covers.
    first: int
    last: int
    broken: float


@dataclass(frozen=True)
class Setting:
    """How the run was set up."""

    #: ``rollouts``, ``pairs`` or ``other``.
    kind: str
    #: The trainer's arguments. An import has none.
    args: Mapping[str, Any] = field(default_factory=dict)
    dtype: str | None = None
    group_size: float = 1
    #: The rows of the training set, and the pairs that the trainer dropped from it.
    rows: int | None = None
    dropped: int | None = None
    #: The ids that end a completion, for the ``tokenizer`` and for the ``model``.
    end_tokens: Mapping[str, Any] = field(default_factory=dict)
    has_reference: bool = True
    #: The reward function that says what is right, where there are several.
    correct: str | None = None


@dataclass(frozen=True)
class Evidence:
    """The series are named as follows, and any may be missing.

    - Of groups: ``reward``, ``right`` and ``paid/<function>`` (weighted), as their means; ``varies``, 1 if the totals
      differ; ``cut`` and ``lost/<function>``, as shares; ``unscored/<function>``, the share that it gave no reward.
    - ``same_text``: the chance that two completions of a group are the same. ``one_text``: two of different prompts.
    - Of pairs: ``reward``, 1 if the chosen side wins; ``chosen_reward``, ``rejected_reward``, ``chosen_below``,
      ``margin``, ``length_gap``, ``margin_plus_gap``, ``sides_cut``, and ``reference_gap`` at step 1.
    - Of both: ``entropy``, ``kl`` and ``length``. And those in ``LOGGED``.
    """

    setting: Setting
    #: The latest step that anything is known of.
    step: int
    series: Mapping[str, Series]
    #: For ``reward`` and ``right``.
    scales: Mapping[str, Scale] = field(default_factory=dict)
    #: False if the first steps are missing, as after a resume without the earlier record.
    has_start: bool = True
    weights: Mapping[int, WeightChange] = field(default_factory=dict)
    broken: Sequence[BrokenValues] = ()
    eval_scores: Sequence[EvalScore] = ()
    #: Both are None during training. ``stored`` is also None for a run that kept no examples.
    run: "Run | None" = None
    stored: "StoredExamples | None" = None

    def arg(self, name: str, default: Any = None) -> Any:
        value = self.setting.args.get(name)
        return default if value is None else value

    def need(self, name: str, what: str) -> Series:
        """Raises CannotCheck if the run has no such series."""
        if not len(series := self.get(name)):
            raise CannotCheck(f"The run has no record of {what}.")
        return series

    def get(self, name: str) -> Series:
        return self.series[name] if name in self.series else Series.of_bins([])

    def named(self, start: str) -> dict[str, Series]:
        """The series of each reward function."""
        return {name.removeprefix(start): one for name, one in self.series.items() if name.startswith(start)}

    def need_start(self) -> None:
        if not self.has_start:
            raise CannotCheck("The record lacks the run's first steps.")

    def need_groups(self) -> Series:
        """The series ``varies``."""
        varies = self.need("varies", "the rewards within each group")
        if self.setting.group_size < 2:
            raise CannotCheck("Each prompt has only one completion.")
        return varies

    def need_examples(self) -> "StoredExamples":
        if self.stored is None:
            raise CannotCheck("The run kept no examples.")
        return self.stored

    def examples(self, where: str, first: int, last: int | None = None, order: str = "step") -> list[dict[str, Any]]:
        """A few training examples to open. See :meth:`StoredExamples.pick`."""
        return [] if self.stored is None else self.stored.pick(where, first, last, order)

    @cached_property
    def reward_fall(self) -> Fall | None:
        return find_fall(self.series["reward"], self.scales["reward"]) if "reward" in self.scales else None

    def has_converged(self, first: int, last: int | None = None) -> bool:
        """Whether the policy solves its prompts in these steps, each in its own way. Then it may well be sure."""
        name = "right" if "right" in self.scales else "reward"
        if name not in self.scales or self.get("one_text").tail(16).mean >= 0.8:
            return False
        return self.scales[name].position(self.get(name).between(first, last).mean) >= 0.75
