"""Which prompts a run solves, and which pairs it disagrees with."""

from collections.abc import Collection
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from metricsbus.reader import Examples, Run
from metricsbus.store.structure import storable

_TEXTS = ("prompt", "completion", "chosen", "rejected")
#: Each status, with its name in a sentence and the SQL that decides it. The first that holds is the prompt's.
STATUSES = {
    "unscored": ("not scored", "judged = 0"),
    "never": ("never solved", '"right" = 0'),
    "always": ("always solved", '"right" = judged'),
    "no-longer": ("no longer solved", "right_at_last = 0"),
    "newly": ("newly solved", "right_at_first = 0"),
    "sometimes": ("sometimes solved", "true"),
}


def wording(status: str, examples: Examples) -> str:
    """A status in a sentence. Where nothing defines right, a reward above 0 solves nothing."""
    words = STATUSES[status][0]
    return words if examples.right_is_defined else words.replace("solved", "above 0")


def prompt_table(run: Run, splits: Collection[str] | None = None, with_text: bool = True) -> pa.Table:
    """A row for each prompt and split, in the order first seen. Raises ValueError if the run kept no examples.

    The columns are ``split``, ``prompt_id``, ``prompt`` (null if no text was kept), ``attempts``, ``right``,
    ``mean_reward`` (for pairs, the mean margin), ``status`` (one of ``STATUSES``), ``first_step`` and ``last_step``.
    """
    with run.require_examples() as examples:
        rows = examples.table(f"FROM ({_verdicts(examples)}) ORDER BY split != 'train', split, first_step, example_id")
        if splits is not None:
            rows = rows.filter(pc.is_in(rows["split"], pa.array(map(storable, splits), pa.string())))
        texts = pa.nulls(len(rows), pa.string())
        if with_text:
            # Past the disk budget, only some of a prompt's examples have its text.
            where = f"prompt_id IN (SELECT prompt_id FROM wanted) AND {examples.has_text('prompt')}"
            first = f"SELECT min(example_id) FROM in_rows WHERE {where} GROUP BY prompt_id"
            selected = f"prompt_id, {examples.text('prompt')} AS prompt"
            found = examples.select(selected, ["prompt"], f"example_id IN ({first})", wanted=rows)
            texts = found["prompt"].take(pc.index_in(rows["prompt_id"], found["prompt_id"].combine_chunks()))
    columns = ["split", "prompt_id", "attempts", "right", "mean_reward", "status", "first_step", "last_step"]
    return rows.select(columns).add_column(2, "prompt", texts)


def verdicts(examples: Examples) -> pa.Table:
    """The rows of :func:`prompt_table` with an ``example_id`` in place of the text, the best supported first."""
    return examples.table(f"""
        FROM ({_verdicts(examples)})
        ORDER BY CASE status WHEN 'newly' THEN right_at_last WHEN 'no-longer' THEN "right" / judged END DESC,
            attempts DESC, prompt_id
    """)


def _rounds(examples: Examples, where: str = "true") -> str:
    reward = examples.our_number("margin" if examples.run.kind == "pairs" else "reward")
    rows = examples.in_rounds(f"{examples.is_right} AS is_right, {reward} AS reward", where)
    return f"""
        SELECT split, prompt_id, round, round_step AS step, min(example_id) AS example_id, count(*) AS attempts,
            count(is_right) AS judged, count(*) FILTER (is_right > 0) AS "right",
            sum(reward) AS reward_sum, count(reward) AS rewarded
        FROM ({rows}) GROUP BY split, prompt_id, round, round_step
    """


def _verdicts(examples: Examples) -> str:
    cases = " ".join(f"WHEN {condition} THEN '{status}'" for status, (_, condition) in STATUSES.items())
    return f"""
        SELECT *, CASE {cases} END AS status FROM (
            SELECT split, prompt_id, min(example_id) AS example_id, min(step) AS first_step, max(step) AS last_step,
                sum(attempts)::BIGINT AS attempts, sum(r."right")::BIGINT AS "right", sum(r.judged)::BIGINT AS judged,
                sum(reward_sum) / nullif(sum(rewarded), 0) AS mean_reward,
                arg_min(r."right" / r.judged, round) FILTER (r.judged > 0) AS right_at_first,
                arg_max(r."right" / r.judged, round) FILTER (r.judged > 0) AS right_at_last
            FROM ({_rounds(examples)}) AS r GROUP BY split, prompt_id
        )
    """


def histories(examples: Examples, split: str, prompt_ids: Collection[str]) -> dict[str, list[dict[str, Any]]]:
    """For each prompt, the ``step``, ``right`` and ``judged`` of each round that had a right or a wrong attempt."""
    rounds = _rounds(examples, "split = $split AND prompt_id IN (SELECT unnest($ids::VARCHAR[]))")
    query = f'SELECT prompt_id, step, "right", judged FROM ({rounds}) WHERE judged > 0 ORDER BY round'
    found: dict[str, list[dict[str, Any]]] = {prompt_id: [] for prompt_id in prompt_ids}
    for row in examples.rows(query, split=split, ids=list(prompt_ids)):
        found[row["prompt_id"]].append(row)
    return found


def attempts_at(examples: Examples, prompt_id: str) -> list[dict[str, Any]]:
    """Every example of one prompt, in the order seen."""
    numbers = [f"{examples.number(cell)} AS {cell}" for cell in ("reward", "margin")]
    numbers.append(f"{examples.is_right} AS correct")
    texts = (f"{examples.text(cell)} AS {cell}" for cell in _TEXTS)
    selected, order = ", ".join(["split, step", *numbers, *texts]), "ORDER BY split != 'train', split, step, example_id"
    return examples.select(selected, _TEXTS, "prompt_id = $id", order, id=prompt_id).to_pylist()


def disputed_pairs(examples: Examples, split: str) -> pa.Table:
    """The pairs whose margin was below 0 when they were last seen, lowest first."""
    # Pairs can share a prompt. Without their dataset rows, their text or at least their lengths tell them apart.
    sides = ", ".join(examples.identity(cell) for cell in ("chosen", "rejected", "chosen_length", "rejected_length"))
    query = f"""
        SELECT prompt_id, arg_max(example_id, seen) AS example_id, arg_max(dataset_row, seen) AS dataset_row,
            max(step) AS step, arg_max(value, seen) AS margin,
            count(*) AS attempts, count(*) FILTER (value > 0) AS "right"
        FROM (
            SELECT prompt_id, example_id, dataset_row, step, (step, example_id) AS seen,
                {examples.number("margin")} AS value, coalesce(dataset_row::UBIGINT, hash({sides})) AS pair
            FROM examples WHERE split = $split AND value IS NOT NULL
        )
        GROUP BY prompt_id, pair HAVING margin < 0 ORDER BY margin, prompt_id
    """
    return examples.table(query, split=split)
