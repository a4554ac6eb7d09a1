"""Reads one split of the store as groups of completions. A preference pair is a group of two."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metricsbus.analysis.explain.evidence import FEWEST_PROMPTS, Groups
from metricsbus.analysis.explain.measures import MEASURES, model_text
from metricsbus.analysis.explain.search import Candidates
from metricsbus.analysis.explain.texts import measures_of, phrases_of, split, words_say_little
from metricsbus.store.run import Run
from metricsbus.store.view import quoted

#: A larger run is sampled by whole groups, down to both of these.
MOST_BYTES = 20_000_000
MOST_ROWS = 100_000
#: Where parts of words are searched, each letter costs as much memory as a word does elsewhere.
MOST_LETTERS = 7_000_000
MEMORY_LIMIT = "600MB"
_FUNCTION = "rewards/"


@dataclass(frozen=True)
class Rollouts:
    """Numbers for each completion, in order of their groups. A missing or broken one is NaN."""

    groups: Groups
    step: np.ndarray
    reward: np.ndarray
    advantage: np.ndarray
    correct: np.ndarray
    #: Each function's reward times its weight.
    functions: dict[str, np.ndarray]


@dataclass(frozen=True)
class Sample:
    """The completions that are searched for patterns."""

    rollouts: Rollouts
    candidates: Candidates
    #: ``example_id``, ``step`` and ``prompt_id``.
    identity: pa.Table
    #: Whether the run was too large to search whole.
    is_random: bool


class Examples:
    """The training examples, or in a run without any, those of its largest split.

    A query that outgrows its memory spills into the folder ``scratch``.
    """

    def __init__(self, run: Run, scratch: str) -> None:
        self.connection, columns = run.connect_with_columns()
        self.connection.execute("SET threads = 2; SET temp_directory = ?", [scratch])
        self.columns = {column.name: column for column in columns}
        self.paired = "margin" in self.columns and "group" not in self.columns
        self.paired |= run.config.get("method") in ("dpo", "reward")
        self.sides = ("chosen", "rejected") if self.paired else ("completion",)
        self.has_text = all(side in self.columns and self.columns[side].structure for side in self.sides)
        names = {c.cell.removeprefix(_FUNCTION): c.name for c in columns if c.cell.startswith(_FUNCTION)}
        self._functions = {} if self.paired else names
        self.weights = dict.fromkeys(self._functions, 1.0) | (run.config.get("reward_weights") or {})
        largest = "SELECT split, count(*), max(step) FROM examples GROUP BY 1 ORDER BY split <> 'train', 2 DESC, 1"
        self.split, self.count, self.last_step = [*self.connection.sql(largest).fetchall(), ("train", 0, None)][0]
        # In DuckDB 1.4, RESET does not lift a limit again.
        [(self._default_limit,)] = self.connection.sql("SELECT current_setting('memory_limit')").fetchall()
        self.connection.execute("SET memory_limit = ?", [MEMORY_LIMIT])

    def close(self) -> None:
        self.connection.close()

    def query(self, sql: str, *values: Any) -> pa.Table:
        """Runs SQL in which ``kept`` stands for this split's examples."""
        start = "WITH kept AS NOT MATERIALIZED (FROM examples WHERE split = ?)"
        run = partial(self.connection.sql, f"{start} {sql}", params=[self.split, *values])
        try:
            return run().to_arrow_table()
        except duckdb.OutOfMemoryException:  # very long texts cannot spill
            self.connection.execute("SET memory_limit = ?", [self._default_limit])
            return run().to_arrow_table()

    def number(self, column: str) -> str:
        """SQL for a column's finite values."""
        value = f"TRY_CAST({quoted(column)} AS DOUBLE)" if column in self.columns else "NULL::DOUBLE"
        return f"CASE WHEN isfinite({value}) THEN {value} END"

    def rollouts(self) -> Rollouts:
        """Every completion that has a reward."""
        table = self.query(f"SELECT {self._numbers('completion')} FROM kept WHERE {self._scored} ORDER BY key")
        return self._rollouts(table)

    def sample(self) -> Sample | None:
        """None if no example has a reward."""
        table, share = self._draw()
        if not len(table):
            return None
        texts, words, in_words = None, None, False
        if not table["text"].null_count:
            texts = table["text"].combine_chunks()
            words = split(texts, "words")
            in_words = words_say_little(words)
            if in_words and (letters := pc.sum(pc.utf8_length(texts)).as_py()) > MOST_LETTERS:
                share = min(share, 1) * MOST_LETTERS / letters
                # The rows are in order of their keys, so this keeps whole groups, and at least one.
                keys = table["key"].to_numpy() / 2**64
                count = np.count_nonzero(keys <= max(share, keys[0]))
                table, texts, words = table[:count], texts[:count], words[:count]
        rollouts, phrases = self._rollouts(table), []
        measures = {name: _floats(table[name]) for name in MEASURES if name in table.column_names}
        if texts is not None:
            groups = _with_repeats_marked(rollouts.groups, texts, rollouts.step)
            rollouts = replace(rollouts, groups=groups)
            phrases = phrases_of(texts, words, groups.prompt[groups.of_row], in_words)
            measures |= measures_of(texts, in_words)
        # An unknown value is taken as the usual one, which makes no difference within a group of unknowns.
        known = {name: values for name, values in measures.items() if not np.isnan(values).all()}
        filled = {name: np.nan_to_num(values, nan=np.nanmedian(values)) for name, values in known.items()}
        candidates = Candidates(rollouts.groups, filled, texts, phrases)
        return Sample(rollouts, candidates, table.select(["example_id", "step", "prompt_id"]), share < 1)

    def _draw(self) -> tuple[pa.Table, float]:
        """Whole groups at random, with their text if enough prompts have any, and the share that was drawn."""
        whole = " AND ".join(f"{side} IS NOT NULL" for side in self.sides) if self.has_text else "false"
        size = " + ".join(f"strlen({side})" for side in self.sides) if self.has_text else "0"
        sizes = f"count(*) AS rows, count_if({whole}) AS texts, sum({size})::DOUBLE AS bytes"
        prompts = f"count(DISTINCT {self._prompt}) FILTER ({whole}) AS prompts"
        [found] = self.query(f"SELECT {sizes}, {prompts} FROM kept WHERE {self._scored}").to_pylist()
        with_text = found["prompts"] >= FEWEST_PROMPTS
        rows, stored_bytes = (int(found["texts"]), found["bytes"]) if with_text else (found["rows"], 0)
        share = min(MOST_ROWS / max(rows * len(self.sides), 1), MOST_BYTES / max(stored_bytes, 1))
        chosen = f"{self._scored} AND {whole if with_text else 'true'} AND {self._key} / pow(2, 64) <= {share}"
        stored = [name for name, measure in MEASURES.items() if self._has(measure.column_of(self.sides[0]))]
        selects = (
            f"SELECT {self._numbers(side)}, example_id, prompt_id, {model_text(side) if with_text else 'NULL'} AS text"
            + "".join(f", {MEASURES[name].sql('', side)} AS {name}" for name in stored)
            + f" FROM kept WHERE {chosen}"
            for side in self.sides
        )
        return self.query(f"{' UNION ALL '.join(selects)} ORDER BY key, example_id, reward"), share

    def _has(self, column: str | None) -> bool:
        return column in self.columns and (self.columns[column].kind == "text") == (column == "finish_reason")

    @property
    def _key(self) -> str:
        """SQL for a number that the rows of one group share."""
        if self.paired:
            return "hash(example_id)"
        group = '"group"' if "group" in self.columns else "NULL::BIGINT"
        return f"hash(concat_ws(' ', evaluation, prompt_id, coalesce({group}::VARCHAR, 'step ' || step)))"

    @property
    def _prompt(self) -> str:
        return f"CASE WHEN prompt_id IS NULL THEN {self._key} ELSE hash(prompt_id) END"

    @property
    def _scored(self) -> str:
        return "true" if self.paired else f"{self.number('reward')} IS NOT NULL"

    def _numbers(self, side: str) -> str:
        values = {name: self.number(name) for name in ("reward", "advantage", "correct")}
        if self.paired:
            values = dict.fromkeys(values, "NULL::DOUBLE") | {"reward": f"{int(side == 'chosen')}::DOUBLE"}
        values |= {f"f{place}": self.number(column) for place, column in enumerate(self._functions.values())}
        values |= {"key": self._key, "prompt_key": self._prompt, "step": "step"}
        return ", ".join(f"{value} AS {name}" for name, value in values.items())

    def _rollouts(self, table: pa.Table) -> Rollouts:
        _, first, of_row = np.unique(table["key"].to_numpy(), return_index=True, return_inverse=True)
        prompt = np.unique(table["prompt_key"].to_numpy()[first], return_inverse=True)[1]
        numbers = {name: _floats(table[name]) for name in ("step", "reward", "advantage", "correct")}
        given = {name: _floats(table[f"f{n}"]) for n, name in enumerate(self._functions)}
        functions = _weighted(given, self.weights, numbers["reward"], numbers["step"])
        return Rollouts(Groups(of_row, prompt, np.ones(len(first), bool)), **numbers, functions=functions)


def _floats(column: pa.ChunkedArray) -> np.ndarray:
    return column.to_numpy().astype(float)


def _weighted(
    functions: dict[str, np.ndarray], weights: dict[str, float], totals: np.ndarray, steps: np.ndarray
) -> dict[str, np.ndarray]:
    """What each function adds to the total. A callback may change the weights, and then a step's totals tell them."""
    weighted = {name: weights[name] * values for name, values in functions.items()}
    missing = totals - sum(np.nan_to_num(values, posinf=0, neginf=0) for values in weighted.values())
    slack = 1e-4 * np.maximum(np.abs(totals), 1)
    wrong = np.flatnonzero(np.isin(steps, steps[np.abs(missing) > slack]) & np.isfinite(missing))
    wrong = wrong[np.argsort(steps[wrong], kind="stable")]
    for rows in np.split(wrong, np.flatnonzero(np.diff(steps[wrong])) + 1) if functions and len(wrong) else ():
        values = np.nan_to_num(np.stack([own[rows] for own in functions.values()], 1), posinf=0, neginf=0)
        changes = np.linalg.lstsq(values, missing[rows], rcond=None)[0]
        if (np.abs(values @ changes - missing[rows]) <= slack[rows]).all():  # an imported total may be no such sum
            for name, change in zip(functions, changes, strict=True):
                weighted[name][rows] = round(weights[name] + change, 5) * functions[name][rows]
    return weighted


def _with_repeats_marked(groups: Groups, texts: pa.Array, step: np.ndarray) -> Groups:
    """A second epoch of the same pairs, or the same answers again, is no new evidence."""
    order = np.lexsort((groups.of_row, step))
    seen = groups.prompt[groups.of_row] * len(texts) + texts.dictionary_encode().indices.to_numpy()
    fresh = np.zeros(len(groups.prompt), bool)
    fresh[groups.of_row[order][np.unique(seen[order], return_index=True)[1]]] = True
    return replace(groups, fresh=fresh)
