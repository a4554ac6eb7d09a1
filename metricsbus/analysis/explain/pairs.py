"""Length bias and suspect pairs in preference data."""

import math
from typing import Any

from metricsbus.analysis.explain.examples import Examples
from metricsbus.text.content import cut

_LISTED = 10


def describe_pairs(examples: Examples) -> dict[str, Any]:
    return {"length": _length_bias(examples), **_suspects(examples)}


def _length_bias(examples: Examples) -> dict[str, Any] | None:
    if "chosen_length" in examples.columns:
        unit, (chosen, rejected) = "tokens", (examples.number(f"{side}_length") for side in examples.sides)
    elif examples.has_text:
        unit, chosen, rejected = "characters", "length(chosen)", "length(rejected)"
    else:
        return None
    # Margins start at 0, so only the later half of the run says what they follow.
    late = "step >= (SELECT median(step) FROM kept)"
    [found] = examples.query(
        f"""SELECT avg({chosen}) AS chosen, avg({rejected}) AS rejected,
            avg(({chosen} > {rejected})::INT) AS chosen_longer, avg(({chosen} < {rejected})::INT) AS rejected_longer,
            corr({examples.number("margin")}, {chosen} - {rejected}) FILTER ({late}) AS margin_correlation FROM kept"""
    ).to_pylist()
    if found["chosen"] is None:
        return None
    return {"unit": unit} | {name: None if x is None or math.isnan(x) else x for name, x in found.items()}


def _suspects(examples: Examples) -> dict[str, Any]:
    """Each distinct pair as it was last seen. Faults of the data come first, then the lowest margins."""
    fields = ["dataset_row", examples.number("chosen_length"), examples.number("rejected_length")]
    chosen, rejected, empty = f"hash({', '.join(fields)})", "NULL::UBIGINT", "false"
    if examples.has_text:
        chosen, rejected = (f"CASE WHEN {side} IS NOT NULL THEN hash({side}) END" for side in examples.sides)
        empty = "regexp_full_match(chosen, '(assistant:)?\\s*')"
    found = examples.query(
        f""", seen AS (
            SELECT example_id, step, prompt_id, {examples.number("margin")} AS margin,
                {chosen} AS a, {rejected} AS b, {empty} AS empty FROM kept
        ), latest AS (
            FROM seen QUALIFY row_number() OVER (PARTITION BY prompt_id, a, b ORDER BY step DESC, example_id DESC) = 1
        ), judged AS (
            SELECT example_id, step, prompt_id, margin, CASE
                WHEN a = b THEN 'both sides are the same'
                WHEN empty THEN 'the chosen side is empty'
                WHEN b IS NOT NULL AND count(*) OVER (PARTITION BY prompt_id, least(a, b), greatest(a, b)) > 1
                    THEN 'also there with its sides swapped'
                WHEN margin < 0 THEN 'the model prefers the rejected side' END AS reason
            FROM latest
        ), ranked AS (
            SELECT *, row_number() OVER (PARTITION BY reason ORDER BY margin, example_id) AS place,
                count(*) OVER (PARTITION BY reason) AS alike, count(*) OVER () AS pairs FROM judged
        ) FROM ranked WHERE place <= {_LISTED} ORDER BY reason LIKE 'the model%', reason, place"""
    ).to_pylist()
    suspects = [pair for pair in found if pair["reason"]]
    texts = _texts(examples, [pair["example_id"] for pair in suspects])
    names = ("example_id", "step", "prompt_id", "margin", "reason")
    return {
        "distinct": found[0]["pairs"] if found else 0,
        "suspect_counts": {pair["reason"]: pair["alike"] for pair in suspects},
        "suspects": [{name: pair[name] for name in names} | texts[pair["example_id"]] for pair in suspects],
    }


def _texts(examples: Examples, ids: list[str]) -> dict[str, dict[str, str | None]]:
    names = ("prompt", *examples.sides)
    columns = ", ".join(name if name in examples.columns else f"NULL AS {name}" for name in names)
    rows = examples.query(f"SELECT example_id, {columns} FROM kept WHERE example_id IN (SELECT unnest(?::TEXT[]))", ids)
    return {row["example_id"]: {name: row[name] and cut(row[name], 300) for name in names} for row in rows.to_pylist()}
