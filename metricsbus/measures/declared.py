"""How a metric is declared, and how the declarations are applied. A whole metric looks like this::

@metric("policy/logprob", PolicyUpdate)
def logprob(seen: PolicyUpdate) -> Values:
    return seen.tokens.logprobs, seen.tokens.mask
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, TypeVar

from torch import Tensor

from metricsbus.common.notices import Notices
from metricsbus.observations.base import Observation
from metricsbus.recording.logs import Logs, summarise
from metricsbus.recording.statistics import State, Table
from metricsbus.recording.window import UNSLICED, Stat
from metricsbus.text import keys

DIAGNOSTICS = (
    *("groups", "lengths", "histograms", "sampler", "pairs", "throughput", "stderr", "tokens"),
    *("shares", "tools", "time"),
)

_One = Tensor | tuple[Tensor, Tensor | None]
#: Values, or values and their weights; for a key with ``{}`` in it, these by name. None if there are none.
Values = _One | dict[str, _One] | None
#: A value and its count; for a key with ``{}`` in it, these by name.
Merged = tuple[float | None, float] | dict[str, tuple[float | None, float]] | None

Formula = TypeVar("Formula", bound=Callable[..., Any])


@dataclass(frozen=True)
class Metric:
    #: ``{}`` stands for a name, such as a reward function's. A key that starts with ``~`` only feeds other values.
    key: str
    #: The kind of observation that it is worked out from.
    of: type
    #: None for a value that is worked out after the merge.
    reduction: str | None = "mean"
    #: The diagnostic groups that must be on.
    groups: tuple[str, ...] = ()
    #: Whether the trainer logs this key too. Ours then replaces its value, once the self-check has compared them.
    replaces: bool = False
    #: ``train`` or ``eval``, if it is measured in only one of them.
    only_in: str | None = None
    #: Whether ``slice_by`` applies to it. That is only ever so for means and deviations.
    sliced: bool = True
    #: False for work done, in which filler counts too.
    per_example: bool = True
    #: The dashboard's section. With ``Section: title``, the keys that share the title share a chart.
    chart: str = "More"

    def name(self, part: str = "") -> str:
        """Its name in a window. Keys that are only ours stay apart from a user's, to which they give way."""
        return self._template.replace("{}", part)

    @cached_property
    def _template(self) -> str:
        return self.key if self.replaces or self.key.startswith(keys.HIDDEN) else keys.DIAGNOSTIC + self.key

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(".+".join(map(re.escape, self.name("{}").split("{}"))), re.DOTALL)


#: Each formula, with the metrics that it gives.
FORMULAS: dict[Callable[..., Any], list[Metric]] = {}


def metric(key: str, of: type, reduction: str | None = "mean", **options: Any) -> Callable[[Formula], Formula]:
    """Declare a metric of the formula below. Several may be stacked on one formula."""

    def declare(formula: Formula) -> Formula:
        FORMULAS.setdefault(formula, []).insert(0, Metric(key, of, reduction, **options))
        _chosen.cache_clear()
        is_the_trainers.cache_clear()
        return formula

    return declare


def after_merge(key: str, of: type, **options: Any) -> Callable[[Formula], Formula]:
    """Declare a value, such as a ratio, whose formula takes the merged states of a window or a slice, by name."""
    return metric(key, of, None, **options)


def all_metrics() -> list[Metric]:
    return [one for metrics in FORMULAS.values() for one in metrics]


def measure(seen: Observation, diagnostics: frozenset[str], evaluating: bool) -> Iterator[Stat]:
    kind: type = type(seen)
    for formula, metrics in _chosen(kind, diagnostics, "eval" if evaluating else "train"):
        found = formula(seen)
        for part, one in found.items() if isinstance(found, dict) else () if found is None else [("", found)]:
            values, weights = one if isinstance(one, tuple) else (one, None)
            for declared in metrics:
                assert declared.reduction is not None
                slice_by = None if declared.sliced and declared.reduction in ("mean", "std") else UNSLICED
                batch = seen.batch if declared.per_example else None
                yield Stat(declared.name(part), declared.reduction, values, weights, batch, slice_by)


@cache
def _chosen(kind: type, diagnostics: frozenset[str], phase: str) -> list[tuple[Callable[..., Any], list[Metric]]]:
    fitting = [one for one in all_metrics() if issubclass(kind, one.of)]

    def is_overridden(one: Metric) -> bool:
        """A key that is declared for a subclass replaces its parent's."""
        return any(x.key == one.key and x.of is not one.of and issubclass(x.of, one.of) for x in fitting)

    def applies(one: Metric) -> bool:
        is_on = diagnostics.issuperset(one.groups) and one.only_in in (None, phase)
        return is_on and one.reduction is not None and issubclass(kind, one.of) and not is_overridden(one)

    chosen = [(formula, list(filter(applies, metrics))) for formula, metrics in FORMULAS.items()]
    return [(formula, metrics) for formula, metrics in chosen if metrics]


def names_from(kind: type, names: Collection[str]) -> set[str]:
    """Those of a table's ``names`` that this kind of observation gives."""
    patterns = [one.pattern for one in all_metrics() if issubclass(kind, one.of)]
    return {name for name in names if any(pattern.fullmatch(name) for pattern in patterns)}


@lru_cache(4096)
def is_the_trainers(key: str) -> bool:
    """Whether the key is declared as one that the trainer logs too."""
    return any(one.replaces and one.pattern.fullmatch(key) for one in all_metrics())


def finish(table: Table, diagnostics: frozenset[str], notices: Notices) -> Logs:
    """The logged values of a merged table."""
    logs = summarise(table, notices)
    by_slice: dict[tuple[str, str], dict[str, State]] = {}
    for (name, column, label), state in table.by_name().items():
        by_slice.setdefault((column, label), {})[name] = state
    for formula, [one, *_] in FORMULAS.items():
        if one.reduction is None and diagnostics.issuperset(one.groups):
            for (column, label), states in by_slice.items():
                for key, (value, count) in _merged_values(one, formula(states)).items():
                    if key not in table.reductions and (one.sliced or not column):
                        logs.put((key, column, label), value, count)
    return logs


def _merged_values(one: Metric, found: Merged) -> Mapping[str, tuple[float | None, float]]:
    by_part = found if isinstance(found, dict) else {} if found is None else {"": found}
    return {one.key.replace("{}", part): value for part, value in by_part.items()}


def parts_of(template: str, named: Mapping[str, Any]) -> dict[str, Any]:
    """The items whose names fit a template that ends in ``{}``, by what stands in its place."""
    start = template.removesuffix("{}")
    return {name.removeprefix(start): item for name, item in named.items() if name.startswith(start)}
