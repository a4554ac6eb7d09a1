"""Each prompt's solve rate over training, as a map of all prompts and as pages of them."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metricsbus.analysis.prompts import verdicts, wording
from metricsbus.reader import Examples, Run
from metricsbus.text.content import cut
from metricsbus.viewer.table import RowTable

PAGE = 40
_FEWEST_COLUMNS, _MOST_COLUMNS = 4, 32
#: With more prompts than this, a row of the map is the mean of some neighbours.
_MAX_BANDS = 300
_ORDER = ("always", "newly", "sometimes", "no-longer", "never", "unscored")
_SHOWN_CHARACTERS = 600


def prompt_maps(run: Run) -> dict[str, "PromptMap"]:
    """A map for each split. They keep no connection, which would hold on to the memory of these queries."""
    examples = run.require_examples()
    prompts = verdicts(examples)
    return {
        split: PromptMap(examples, split, prompts.filter(pc.field("split") == split)) for split in examples.splits()
    }


class PromptMap:
    """Prompts are in order of status, then of solve rate. A column is a step, or a stretch of steps."""

    def __init__(self, examples: Examples, split: str, prompts: pa.Table) -> None:
        ranks = pc.index_in(prompts["status"], pa.array(_ORDER)).to_numpy()
        rates = prompts["right"].to_numpy() / np.maximum(prompts["judged"].to_numpy(), 1)
        self._prompts = prompts.take(np.lexsort((prompts["first_step"].to_numpy(), -rates, ranks)))
        self._sizes = np.bincount(ranks, minlength=len(_ORDER)).tolist()

        self._wordings = {status: wording(status, examples) for status in _ORDER}
        is_right = examples.is_right
        counts = f'count(*) FILTER ({is_right} > 0) AS "right", count({is_right}) AS judged'
        query = f"SELECT prompt_id, step, {counts} FROM examples WHERE split = $split AND prompt_id IS NOT NULL"
        cells = examples.table(f"{query} GROUP BY prompt_id, step", split=split)
        steps, places = np.unique(cells["step"].to_numpy(), return_inverse=True)
        # About a column for each time that a prompt comes up, or a map of training would be mostly blank.
        visits = round(cells.num_rows / max(prompts.num_rows, 1))
        width = min(max(visits, _FEWEST_COLUMNS), _MOST_COLUMNS, len(steps))
        column_of_place = np.arange(len(steps)) * width // max(len(steps), 1)
        stretches = np.split(steps, np.flatnonzero(np.diff(column_of_place)) + 1)
        self._columns = [[int(stretch[0]), int(stretch[-1])] for stretch in stretches if len(stretch)]
        self._cell_columns = column_of_place[places]
        self._cell_prompts = pc.index_in(cells["prompt_id"], self._prompts["prompt_id"].combine_chunks()).to_numpy()
        self._cell_counts = cells["right"].to_numpy(), cells["judged"].to_numpy()

    def _grid(self, cell_rows: np.ndarray, rows: int) -> list[list[list[int]]]:
        """The right and the judged attempts by row and column. Cells outside the rows are left out."""
        inside, width = (cell_rows >= 0) & (cell_rows < rows), len(self._columns)
        places = cell_rows[inside] * width + self._cell_columns[inside]
        sums = [np.bincount(places, counts[inside], rows * width) for counts in self._cell_counts]
        return np.stack(sums, -1).astype(int).reshape(rows, width, 2).tolist()

    def overview(self) -> dict[str, Any]:
        total = self._prompts.num_rows
        band = math.ceil(total / _MAX_BANDS) or 1
        starts = np.cumsum([0, *self._sizes]).tolist()
        return {
            "total": total,
            "page": PAGE,
            "columns": self._columns,
            "band": band,
            "bands": self._grid(self._cell_prompts // band, math.ceil(total / band)),
            "statuses": [
                {"status": status, "wording": self._wordings[status], "start": start, "count": count}
                for status, start, count in zip(_ORDER, starts, self._sizes, strict=False)
                if count
            ],
        }

    def page(self, offset: int, table: RowTable) -> list[dict[str, Any]]:
        prompts = self._prompts.slice(offset, PAGE).to_pylist()
        texts = {
            row["id"]: row["cells"].get("prompt", "") for row in table.rows([one["example_id"] for one in prompts])
        }
        return [
            {
                **{name: prompt[name] for name in ("prompt_id", "status", "right", "judged")},
                "prompt": cut(str(texts.get(prompt["example_id"], "")), _SHOWN_CHARACTERS),
                "cells": cells,
            }
            for prompt, cells in zip(prompts, self._grid(self._cell_prompts - offset, len(prompts)), strict=True)
        ]
