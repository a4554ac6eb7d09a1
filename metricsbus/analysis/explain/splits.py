"""Reads one split of a run as groups of completions. A preference pair is a group of two."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from metricsbus.analysis.explain.evidence import FEWEST_PROMPTS
from metricsbus.analysis.explain.measures import MEASURES, model_text
from metricsbus.analysis.explain.rewards import RewardTable, reward_table
from metricsbus.analysis.explain.sample import Sample, sample_of
from metricsbus.reader import Examples
from metricsbus.reader.view import quoted

#: A larger split is sampled by whole groups, down to both of these.
MOST_BYTES = 20_000_000
MOST_ROWS = 100_000
#: A sample has room for at least this many groups, so larger ones are thinned.
_FEWEST_GROUPS = 64
_MOST_SLICE_COLUMNS, _MOST_SLICES = 2, 64


@dataclass(frozen=True)
class SliceColumn:
    cell: str
    #: As the user knows it.
    title: str
    #: The column of the view that tells its values apart: the text, or its hash.
    key: str


class SplitReader:
    def __init__(self, examples: Examples, name: str) -> None:
        self.examples, self.name = examples, name
        self.paired = examples.run.kind == "pairs"
        self.sides = ("chosen", "rejected") if self.paired else ("completion",)
        self.has_text = all(examples.ours(side) and examples.columns[side].structure for side in self.sides)
        rewards = {} if self.paired else examples.run.rewards
        self.weights = {name: function.weight for name, function in rewards.items() if examples.ours(f"rewards/{name}")}

    def query(self, sql: str, **values: Any) -> pa.Table:
        """Runs SQL in which ``kept`` stands for this split's examples."""
        start = "WITH kept AS NOT MATERIALIZED (FROM examples WHERE split = $split)"
        return self.examples.table(f"{start} {sql}", split=self.name, **values)

    def with_sizes(self, unit: str) -> tuple[str, list[str]]:
        """``kept`` with the size of each side's text, and the SQL for those sizes. ``unit`` is an SQL function.

        Dataset text is measured where it is stored, since joining it in could take gigabytes.
        """
        source, sizes = "kept", []
        for side in self.sides:
            if (digest := self.examples.columns[side].hash) is None:
                sizes.append(f"{unit}({side})")
            else:
                measured = f"SELECT hash, max({unit}(text)) AS size FROM texts GROUP BY hash"
                source += f" LEFT JOIN ({measured}) AS {side}_text ON {side}_text.hash = kept.{quoted(digest)}"
                sizes.append(f"{side}_text.size")
        return source, sizes

    @cached_property
    def slice_columns(self) -> list[SliceColumn]:
        """That of ``slice_by``. In a run without one, the kept text columns that have few values."""
        examples = self.examples
        if self.paired:
            return []
        if examples.ours("slice"):
            return [SliceColumn("slice", examples.run.config.get("slice_by") or "slice", "slice")]
        kept = (one for one in examples.columns.values() if one.role != "ours" and one.kind == "text")
        if not (columns := [SliceColumn(one.cell, one.cell, one.hash or one.name) for one in kept]):
            return []
        counts = ", ".join(f"count(DISTINCT hash({quoted(column.key)}))" for column in columns)
        values = [column[0].as_py() for column in self.query(f"SELECT {counts} FROM kept").columns]
        few = [(count, column) for count, column in zip(values, columns, strict=True) if 1 < count <= _MOST_SLICES]
        return [column for _, column in sorted(few, key=lambda pair: pair[0])[:_MOST_SLICE_COLUMNS]]

    @cached_property
    def index(self) -> pa.Table:
        """The numbers of every example that has a reward, by group. ``bytes`` is null where no text was kept."""
        source, sizes = self.with_sizes("strlen") if self.has_text else ("kept", ["NULL"])
        selected = f"{self._numbers()}, hash(example_id) AS id, ({' + '.join(sizes)})::INT AS bytes"
        return self.query(f"SELECT {selected} FROM {source} WHERE {self._scored} ORDER BY key, id")

    def rewards(self) -> RewardTable:
        return reward_table(self.index, self.weights)

    def sample(self, budget: float = 1.0, among: np.ndarray | None = None) -> Sample:
        """Whole groups at random, with their text if enough prompts have any.

        ``budget`` is a share of the limits, and ``among`` marks the rows of :attr:`index` to draw from.
        """
        index = self.index
        eligible = np.ones(len(index), bool) if among is None else among
        has_text = eligible & index["bytes"].is_valid().to_numpy()
        with_text = len(np.unique(index["prompt_key"].to_numpy()[has_text])) >= FEWEST_PROMPTS
        rows = np.flatnonzero(has_text if with_text else eligible)
        sizes = index["bytes"].fill_null(0).to_numpy()[rows] * with_text
        most_rows = budget * MOST_ROWS / len(self.sides)
        drawn = rows[_whole_groups(index["key"].to_numpy()[rows], sizes, most_rows, budget * MOST_BYTES)]
        source = self.examples.with_text(self.sides if with_text else (), "hash(example_id) IN (FROM drawn)")
        selects = (f"SELECT {', '.join(self._cells(side, with_text))} FROM chosen_rows" for side in self.sides)
        table = self.examples.table(
            f"WITH chosen_rows AS (FROM {source}) {' UNION ALL '.join(selects)} ORDER BY key, example_id, reward",
            drawn=index.select(["id"]).take(drawn),
        )
        return sample_of(table, self.weights, len(drawn) < len(rows), budget < 1)

    def _cells(self, side: str, with_text: bool) -> Iterator[str]:
        yield f"{self._numbers(side)}, example_id, prompt_id, evaluation"
        yield f"{model_text(side) if with_text else 'NULL'} AS text"
        for name, measure in MEASURES.items():
            if (column := measure.column_of(side)) is not None and self.examples.ours(column):
                yield f"{measure.sql('', side)} AS {name}"

    @property
    def _scored(self) -> str:
        return "true" if self.paired else f"{self.examples.score} IS NOT NULL"

    def _numbers(self, side: str = "completion") -> str:
        examples = self.examples
        values = {name: examples.our_number(name) for name in ("reward", "advantage", "correct")}
        if self.paired:
            values = dict.fromkeys(values, "NULL::DOUBLE") | {"reward": f"{int(side == 'chosen')}::DOUBLE"}
        elif not examples.right_is_defined:
            values["correct"] = "NULL::DOUBLE"
        values |= {f"function{n}": examples.number(f"rewards/{name}") for n, name in enumerate(self.weights)}
        values |= {f"slice{n}": quoted(column.key) for n, column in enumerate(self.slice_columns)}
        prompt = f"CASE WHEN prompt_id IS NULL THEN {examples.group} ELSE hash(prompt_id) END"
        values |= {"key": examples.group, "prompt_key": prompt, "step": "step"}
        return ", ".join(f"{value} AS {name}" for name, value in values.items())


def _whole_groups(keys: np.ndarray, sizes: np.ndarray, most_rows: float, most_bytes: float) -> np.ndarray:
    """The rows of the first groups that fit, and at least one group. Keys are hashes, so those are random groups."""
    room = min(most_rows, most_bytes / max(sizes.mean(), 1e-9))
    if len(keys) <= room:
        return np.arange(len(keys))
    position_in_group = np.arange(len(keys)) - np.searchsorted(keys, keys)
    rows = np.flatnonzero(position_in_group < max(room / _FEWEST_GROUPS, _FEWEST_GROUPS))
    fitting = min(int(most_rows), int(np.searchsorted(np.cumsum(sizes[rows]), most_bytes, "right")))
    return rows[keys[rows] <= keys[rows[max(min(fitting, len(rows)) - 1, 0)]]]
