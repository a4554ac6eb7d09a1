"""The completions that are searched, with their measures and phrases."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metricsbus.analysis.explain.evidence import Groups
from metricsbus.analysis.explain.measures import MEASURES
from metricsbus.analysis.explain.phrases import Counted, Phrase
from metricsbus.analysis.explain.rewards import RewardTable, reward_table
from metricsbus.analysis.explain.search import Candidates, Level
from metricsbus.analysis.explain.texts import little_or_unspaced, measures_of, phrases_of, split

#: Where parts of words are searched, each letter costs as much memory as a word does elsewhere.
MOST_LETTERS = 7_000_000


@dataclass(frozen=True)
class Sample:
    rewards: RewardTable
    #: ``example_id``, ``step``, ``prompt_id``, ``evaluation``, and ``slice0`` onwards.
    identity: pa.Table
    measures: dict[str, np.ndarray]
    #: What the model wrote, if the run kept it.
    texts: pa.Array | None
    phrases: list[Counted]
    #: Whether the text has so few spaces that its words say little.
    unspaced: bool
    #: Whether the split was too large to search whole.
    is_random: bool

    @property
    def groups(self) -> Groups:
        return self.rewards.groups

    def candidates(self) -> Candidates:
        """What a reward may pay for. A language is only watched for changes."""
        measures = {name: values for name, values in self.measures.items() if MEASURES[name].kind != "language"}
        return Candidates(self.groups, measures, self.texts, self.phrases)

    def shows(self, pattern: Phrase | Level) -> np.ndarray:
        """False throughout where this sample cannot tell."""
        if isinstance(pattern, Phrase) and self.texts is not None:
            return pattern.found_in(self.texts)
        if isinstance(pattern, Level) and pattern.measure in self.measures:
            return self.measures[pattern.measure] >= pattern.at_least
        return np.zeros(len(self.identity), bool)

    def subset(self, kept: np.ndarray) -> "Sample":
        """The rows that are marked."""
        rows = np.flatnonzero(kept)
        return replace(
            self,
            rewards=self.rewards.subset(rows),
            identity=self.identity.take(rows),
            measures={name: values[rows] for name, values in self.measures.items()},
            texts=None if self.texts is None else self.texts.take(rows),
            phrases=[counted.subset(rows) for counted in self.phrases],
        )


def sample_of(table: pa.Table, weights: Mapping[str, float], is_random: bool, is_part: bool) -> Sample:
    """``table`` has a row for each completion, in order of their groups. ``is_part`` is for one kept small."""
    texts, words, unspaced, in_words = None, None, False, False
    if not table["text"].null_count:
        texts = table["text"].combine_chunks()
        words = split(texts, "words")
        is_little, unspaced = little_or_unspaced(words)
        in_words = unspaced or (is_little and not is_part)
        letters = np.cumsum(pc.utf8_length(texts).to_numpy())
        if in_words and letters[-1] > MOST_LETTERS:
            keys = table["key"].to_numpy()
            count = np.count_nonzero(keys <= keys[np.searchsorted(letters, MOST_LETTERS)])
            table, texts, words, is_random = table[:count], texts[:count], words[:count], True
    rewards, phrases = reward_table(table, weights), []
    measures = {name: table[name].to_numpy().astype(float) for name in MEASURES if name in table.column_names}
    if texts is not None:
        groups = _with_repeats_marked(rewards.groups, texts, rewards.step)
        rewards = replace(rewards, groups=groups)
        phrases = phrases_of(texts, words, groups.prompt_of_row, in_words)
        measures |= measures_of(texts, in_words)
    # An unknown value is taken as the usual one, which makes no difference within a group of unknowns.
    known = {name: values for name, values in measures.items() if not np.isnan(values).all()}
    filled = {name: np.nan_to_num(values, nan=np.nanmedian(values)) for name, values in known.items()}
    slices = [name for name in table.column_names if name.startswith("slice")]
    identity = table.select(["example_id", "step", "prompt_id", "evaluation", *slices])
    return Sample(rewards, identity, filled, texts, phrases, unspaced, is_random)


def _with_repeats_marked(groups: Groups, texts: pa.Array, step: np.ndarray) -> Groups:
    """A second epoch of the same pairs, or the same answers again, is no new evidence."""
    order = np.lexsort((groups.of_row, step))
    seen = groups.prompt_of_row * len(texts) + texts.dictionary_encode().indices.to_numpy()
    fresh = np.zeros(len(groups.prompt), bool)
    fresh[groups.of_row[order][np.unique(seen[order], return_index=True)[1]]] = True
    return replace(groups, fresh=fresh)
