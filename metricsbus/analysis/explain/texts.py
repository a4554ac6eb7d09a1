"""Splits the sampled texts, and finds their measures and their phrases."""

from collections.abc import Sequence

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metricsbus.analysis.explain.measures import MEASURES, SCRIPTS, SPLIT
from metricsbus.analysis.explain.phrases import Counted, count_phrases

#: Parts of words are searched in less text than this, or where this share of it is in words that occur once.
_LITTLE_TEXT = 1_000_000
_UNSPACED = 0.2
#: DuckDB needs about 100 times a text's size to work on its words, so it gets this many bytes at a time.
BYTES_AT_ONCE = 1_000_000


def split(texts: pa.Array, by: str) -> pa.Array:
    """A list of ``words`` or of ``characters`` for each text."""
    return _select(texts, [SPLIT[by].format(text="text")])[0].combine_chunks()


def little_or_unspaced(words: pa.Array) -> tuple[bool, bool]:
    """The two reasons to search within words too: it is cheap, or the text has few spaces."""
    counts = pc.value_counts(words.flatten())
    times = counts.field("counts").to_numpy()
    letters = pc.utf8_length(counts.field("values")).to_numpy() * times
    return bool(letters.sum() < _LITTLE_TEXT), bool(letters[times == 1].sum() > _UNSPACED * letters.sum())


def phrases_of(texts: pa.Array, words: pa.Array, prompt_of_row: np.ndarray, in_words: bool) -> list[Counted]:
    phrases = list(count_phrases(words, prompt_of_row, in_word=False))
    if in_words:
        phrases += count_phrases(split(texts, "characters"), prompt_of_row, in_word=True)
    return phrases


def measures_of(texts: pa.Array, in_words: bool) -> dict[str, np.ndarray]:
    names = [name for name, one in MEASURES.items() if one.column is None and (in_words or one.split != "characters")]
    beyond_ascii = texts.filter(pc.invert(pc.string_is_ascii(texts)))
    absent = [
        name for name, runs in SCRIPTS.items() if not pc.any(pc.match_substring_regex(beyond_ascii, runs)).as_py()
    ]
    names = [name for name in names if name not in absent]
    table = _select(texts, [MEASURES[name].sql("text", "completion") for name in names])
    return {name: column.to_numpy() for name, column in zip(names, table.columns, strict=True)}


def _select(texts: pa.Array, columns: Sequence[str]) -> pa.Table:
    """SQL expressions over ``text``, with a row for each text."""
    _, starts = np.unique(np.cumsum(pc.binary_length(texts).to_numpy()) // BYTES_AT_ONCE, return_index=True)
    with duckdb.connect() as connection:
        parts = (texts[start:stop] for start, stop in zip(starts, [*starts[1:], len(texts)], strict=True))
        selected = (connection.from_arrow(pa.table({"text": part})).select(", ".join(columns)) for part in parts)
        return pa.concat_tables([part.to_arrow_table() for part in selected])
