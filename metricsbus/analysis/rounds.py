"""A run's examples by prompt and round. A round is one step of training that has the prompt, or one evaluation."""

from collections.abc import Collection
from typing import Any

import pyarrow as pa

from metricsbus.store.run import Run
from metricsbus.store.view import quoted


class Examples:
    """The examples that are on disk now. Raises ValueError, with the reason, if the run kept none."""

    def __init__(self, run: Run) -> None:
        if not run.has_examples:
            raise ValueError(f"{run.name}: {' '.join(run.gaps())}")
        self.run = run
        self._connection, columns = run.connect_with_columns()
        self.columns = {column.cell: column for column in columns}
        self.are_pairs = "margin" in self.columns and "chosen_reward" in self.columns

    def table(self, query: str, **values: Any) -> pa.Table:
        return self._connection.sql(query, params=values or None).to_arrow_table()

    def rows(self, query: str, **values: Any) -> list[dict[str, Any]]:
        return self.table(query, **values).to_pylist()

    def text(self, cell: str) -> str:
        """SQL for a cell as text, which is NULL if the run has no such cell."""
        return f"{quoted(self.columns[cell].name) if cell in self.columns else 'NULL'}::VARCHAR"

    def number(self, cell: str) -> str:
        """SQL for a cell as a number, which is NULL where it is missing or not finite."""
        value = f"try_cast({quoted(self.columns[cell].name) if cell in self.columns else 'NULL'} AS DOUBLE)"
        return f"CASE WHEN isfinite({value}) THEN {value} END"

    @property
    def is_right(self) -> str:
        """SQL that gives 1, 0 or NULL. A pair is right if the model prefers its chosen side."""
        return f"({self.number('margin')} > 0)::DOUBLE" if self.are_pairs else self.number("correct")

    def in_rounds(self, selected: str, where: str = "true") -> str:
        """A query for the ``selected`` values of the examples, with the step and the place in time of their round.

        Accumulation can spread a group over several steps, and its round is then the first. Two evaluations can share
        a step, so ``round`` also holds the evaluation's place among them.
        """
        group = f"CASE WHEN split = 'train' THEN {self.number('group')} END"
        return f"""
            WITH chosen AS MATERIALIZED (
                SELECT example_id, split, evaluation, prompt_id, step, {group} AS training_group, {selected}
                FROM examples WHERE prompt_id IS NOT NULL AND ({where})
            ), groups AS (
                SELECT training_group, min(step) AS first_step FROM chosen WHERE training_group IS NOT NULL GROUP BY ALL
            ), evaluations AS (
                SELECT evaluation, row_number() OVER (ORDER BY min(step), min(example_id)) AS place
                FROM chosen WHERE evaluation IS NOT NULL GROUP BY evaluation
            )
            SELECT chosen.*, coalesce(first_step, step) AS round_step, (round_step, coalesce(place, 0)) AS round
            FROM chosen LEFT JOIN groups USING (training_group) LEFT JOIN evaluations USING (evaluation)
        """

    def splits(self) -> list[str]:
        """Training first, then the others by name."""
        rows = self.rows("SELECT DISTINCT split FROM examples ORDER BY split != 'train', split")
        return [row["split"] for row in rows]

    def texts(self, cells: Collection[str], example_ids: Collection[str]) -> dict[str, dict[str, str | None]]:
        """Some text cells of a few examples, by example and cell."""
        selected = ", ".join(f"{self.text(cell)} AS {quoted(cell)}" for cell in cells)
        # With the ids spelled out, rather than in one list, DuckDB skips the files that have none of them.
        ids = {f"id{number}": example_id for number, example_id in enumerate(example_ids)}
        query = f"SELECT example_id, {selected} FROM examples WHERE example_id IN (${', $'.join(ids)})"
        return {row.pop("example_id"): row for row in self.rows(query, **ids)} if ids else {}
