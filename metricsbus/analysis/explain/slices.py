"""Patterns that are paid in one slice of the prompts, and hardly or not at all in the others."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metricsbus.analysis.explain.evidence import FEWEST_PROMPTS
from metricsbus.analysis.explain.findings import PayLink, described, history, linked, merged, pay_by_function
from metricsbus.analysis.explain.phrases import Phrase
from metricsbus.analysis.explain.sample import Sample
from metricsbus.analysis.explain.search import Level, search
from metricsbus.analysis.explain.splits import SliceColumn, SplitReader

#: A slice with fewer groups in the sample is drawn again. One with more than the second number is searched in part.
_ENOUGH_GROUPS, _MOST_GROUPS = 100, 300
_MOST_FINDINGS = 10


def slice_patterns(split: SplitReader, sample: Sample, suspects: Sequence[Phrase | Level]) -> list[dict[str, Any]]:
    """``suspects`` are patterns that stand out in the whole split. They are few, so they need less evidence."""
    found = []
    for number, column in enumerate(split.slice_columns):
        field = f"slice{number}"
        labels = _labels(split, column, field)
        if _holds_the_answer(sample, field, labels):
            continue
        sources = dict(_sources(split, sample, field))
        for value, source in sources.items():
            part, outside = _part(source, field, value), ~_rows_with(sample.identity[field], [value])
            rule = {"split": split.name, "column": "completion", "within": {"column": column.key, "equals": value}}
            for link in _paid(part, suspects, len(sources) * len(split.slice_columns)):
                if elsewhere := _if_unpaid_elsewhere(part, link, sample, outside):
                    where = {"slice": {"column": column.title, "value": labels[value]}, "elsewhere": elsewhere}
                    found.append((link.strength, described(part, link, rule) | where))
    return [finding for _, finding in sorted(found, key=lambda pair: -pair[0])[:_MOST_FINDINGS]]


def _labels(split: SplitReader, column: SliceColumn, field: str) -> dict[str, str]:
    """The text of each value, which for a dataset's column is stored apart."""
    values = pc.unique(split.index[field]).drop_null()
    if split.examples.columns[column.cell].hash is None:
        return {value: value for value in values.to_pylist()}
    query = "SELECT DISTINCT hash, text FROM texts WHERE hash IN (FROM wanted)"
    texts = {row["hash"]: row["text"] for row in split.examples.rows(query, wanted=pa.table({"hash": values}))}
    return {value: texts.get(value, value) for value in values.to_pylist()}


def _holds_the_answer(sample: Sample, field: str, labels: dict[str, str]) -> bool:
    """Whether completions earn more for giving their own slice's value. Then each slice would pay for a phrase."""
    if sample.texts is None:
        return False
    rows = zip(sample.identity[field].to_pylist(), sample.texts.to_pylist(), strict=True)
    gives_it = np.array([value is not None and labels[value] in text for value, text in rows])
    return sample.groups.link(gives_it, sample.rewards.reward) == "more"


def _part(sample: Sample, field: str, value: str) -> Sample:
    inside, group = _rows_with(sample.identity[field], [value]), sample.groups.of_row
    return sample.subset(inside & (group <= np.unique(group[inside])[:_MOST_GROUPS][-1]))


def _paid(part: Sample, suspects: Sequence[Phrase | Level], slices: int) -> list[PayLink]:
    pays, candidates = pay_by_function(part.rewards), part.candidates()
    likely = [(pattern, part.shows(pattern)) for pattern in suspects]
    links: list[PayLink] = []
    for name, pay in pays.items():
        found = search(candidates, pay, len(pays) * slices, likely)
        links += linked(part.groups, name, found, pay, part.rewards.reward)
    return merged(links)


def _rows_with(column: pa.ChunkedArray, values: Sequence[str]) -> np.ndarray:
    return pc.is_in(column, pa.array(values, pa.string())).to_numpy()


def _sources(split: SplitReader, sample: Sample, field: str) -> Iterator[tuple[str, Sample]]:
    """Each value that has enough prompts, with the sample to search it in."""
    index = split.index
    counted = index.group_by(field).aggregate([("key", "count_distinct"), ("prompt_key", "count_distinct")])
    groups = counted["key_count_distinct"].to_numpy()
    # A column that differs within groups describes completions, not prompts.
    if len(counted) < 2 or groups.sum() > 1.01 * pc.count_distinct(index["key"]).as_py():
        return
    prompts = zip(counted[field].to_pylist(), counted["prompt_key_count_distinct"].to_pylist(), groups, strict=True)
    sizes = {value: size for value, count, size in prompts if value is not None and count >= FEWEST_PROMPTS}

    def groups_in(source: Sample, value: str) -> int:
        return len(np.unique(source.groups.of_row[_rows_with(source.identity[field], [value])]))

    by_size = sorted(sizes, key=lambda value: (sizes[value], value))
    thin = [value for value in by_size if groups_in(sample, value) < min(_ENOUGH_GROUPS, sizes[value] / 2)]
    # A second sample holds more of each slice only if it is drawn from a small part of the split.
    thin = thin[: np.count_nonzero(np.cumsum([sizes[value] for value in thin]) < groups.sum() / 8)]
    sources = [sample]
    if sample.is_random and thin:
        sources.append(split.sample(0.4, _rows_with(index[field], thin)))
    for value in sorted(sizes):
        source = max(sources, key=lambda one: groups_in(one, value))
        if groups_in(source, value) >= FEWEST_PROMPTS:
            yield value, source


def _if_unpaid_elsewhere(part: Sample, link: PayLink, whole: Sample, outside: np.ndarray) -> dict[str, Any] | None:
    """How the pattern fares in the rows of ``whole`` that are ``outside``, if it clearly earns under a third there."""
    if not outside.any():
        return None
    rest, shown = whole.rewards.subset(np.flatnonzero(outside)), whole.shows(link.found.pattern)[outside]
    if not link.found.paid:  # brevity
        shown = ~shown
    pay = np.nan_to_num(rest.functions.get(link.reward, rest.reward))
    highest = rest.groups.effect(shown, pay) + 2 * rest.groups.effect_error(shown, pay)
    if highest >= part.groups.effect(link.shown, link.pay) / 3:
        return None
    return {"effect": rest.groups.effect(shown, rest.reward)} | history(rest, shown)
