"""Length bias and suspect pairs in preference data."""

import math
from typing import Any

from metricsbus.analysis.explain.splits import SplitReader
from metricsbus.analysis.text import distinct_excerpts
from metricsbus.reader.view import quoted
from metricsbus.text.content import cut

_LISTED = 10
_EXCERPT, _SHORT_EXCERPT = 300, 80
#: The prompts of this many other pairs show where a template is, which a few suspects alone could not.
_OTHER_PROMPTS = 20


def describe_pairs(split: SplitReader) -> dict[str, Any]:
    return {"length": _length_bias(split), **_suspects(split)}


def _length_bias(split: SplitReader) -> dict[str, Any] | None:
    examples = split.examples
    if examples.ours("chosen_length"):
        unit, source, (chosen, rejected) = "tokens", "kept", (examples.number(f"{side}_length") for side in split.sides)
    elif split.has_text:
        unit, (source, (chosen, rejected)) = "characters", split.with_sizes("length")
    else:
        return None
    # Margins start at 0, so only the later half of the run says what they follow.
    late = "step >= (SELECT median(step) FROM kept)"
    [found] = split.query(
        f"""SELECT avg({chosen}) AS chosen, avg({rejected}) AS rejected,
            avg(({chosen} > {rejected})::INT) AS chosen_longer, avg(({chosen} < {rejected})::INT) AS rejected_longer,
            corr({examples.score}, {chosen} - {rejected}) FILTER ({late}) AS margin_correlation FROM {source}"""
    ).to_pylist()
    if found["chosen"] is None:
        return None
    return {"unit": unit} | {name: None if x is None or math.isnan(x) else x for name, x in found.items()}


def _suspects(split: SplitReader) -> dict[str, Any]:
    """Each distinct pair as it was last seen. Faults of the data come first, then the lowest margins."""
    examples = split.examples
    fields = ["dataset_row", examples.our_number("chosen_length"), examples.our_number("rejected_length")]
    chosen, rejected, empty = f"hash({', '.join(fields)})", "NULL::UBIGINT", "false"
    if split.has_text:
        # Dataset text is told apart by its hash, so it need not be joined in.
        keys = [quoted(examples.columns[side].hash or side) for side in split.sides]
        chosen, rejected = (f"CASE WHEN {key} IS NOT NULL THEN hash({key}) END" for key in keys)
        blank = "regexp_full_match({}, '(assistant:)?\\s*')"
        empty = blank.format("chosen")
        if examples.columns["chosen"].hash:
            empty = f"{keys[0]} IN (SELECT hash FROM texts WHERE {blank.format('text')})"
    found = split.query(
        f""", seen AS (
            SELECT example_id, step, prompt_id, {examples.score} AS margin,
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
            SELECT *, row_number() OVER (PARTITION BY reason ORDER BY margin, example_id) AS position,
                count(*) OVER (PARTITION BY reason) AS alike, count(*) OVER () AS pairs FROM judged
        ) FROM ranked WHERE position <= {_LISTED} ORDER BY reason LIKE 'the model%', reason, position"""
    ).to_pylist()
    suspects = [pair for pair in found if pair["reason"]]
    texts = _texts(split, [pair["example_id"] for pair in suspects]) if suspects else {}
    names = ("example_id", "step", "prompt_id", "margin", "reason")
    return {
        "distinct": found[0]["pairs"] if found else 0,
        "suspect_counts": {pair["reason"]: pair["alike"] for pair in suspects},
        "suspects": [{name: pair[name] for name in names} | texts[pair["example_id"]] for pair in suspects],
    }


def _texts(split: SplitReader, ids: list[str]) -> dict[str, dict[str, str | None]]:
    """The text of some pairs, cut short. ``prompt_excerpt`` is the part of the prompt that tells it from others."""
    others = split.query(f"SELECT example_id FROM kept ORDER BY hash(example_id) LIMIT {_OTHER_PROMPTS}")["example_id"]
    texts = split.examples.texts(("prompt", *split.sides), [*ids, *others.to_pylist()])
    prompts = {example_id: cells["prompt"] or "" for example_id, cells in texts.items()}
    excerpts = distinct_excerpts([prompts[example_id] for example_id in ids], _SHORT_EXCERPT, prompts.values())
    return {
        example_id: {name: text and cut(text, _EXCERPT) for name, text in texts[example_id].items()}
        | {"prompt_excerpt": excerpt or None}
        for example_id, excerpt in zip(ids, excerpts, strict=True)
    }
