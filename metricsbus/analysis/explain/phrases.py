"""Counts the phrases of many texts, and turns one into a regular expression."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import ndimage, sparse

from metricsbus.analysis.explain.evidence import FEWEST_PROMPTS

#: The letters of scripts that put spaces between words. Any other character, a Chinese one too, is a word by itself.
LETTERS = "0-9A-Za-z_\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u0dff\u1e00-\u1fff\uac00-\ud7af"
WORD = f"[{LETTERS}]+|[^ \t\r]"
#: Stands for any run of digits. It cannot be a word, since ``<`` is a word by itself.
NUMBER = "<number>"
_TIMES = (2, 3, 5, 10)
_LONGEST_COUNTED = 3
_TRIMMED = {*".,;:\n\u3002\uff0c", NUMBER}
_SPELLED = re.compile(f"[{LETTERS}]+")


@dataclass(frozen=True)
class Phrase:
    #: Words, or with ``in_word`` the letters of part of a word.
    units: tuple[str, ...]
    in_word: bool = False
    #: How often a text must have it.
    times: int = 1
    any_case: bool = False

    @property
    def topic(self) -> tuple[str, ...]:
        return self.units

    def regex(self) -> str:
        """For RE2 and for Python alike. Its first group is the phrase."""
        spelled = [not self.in_word and (unit == NUMBER or bool(_SPELLED.match(unit))) for unit in self.units]
        body = ""
        for index, unit in enumerate(self.units):
            if index and not self.in_word:
                body += "[ \t\r]+" if spelled[index - 1] and spelled[index] else "[ \t\r]*"
            body += "[0-9]+" if unit == NUMBER else re.escape(unit)
        edge = f"[^{LETTERS}]"
        # Between two occurrences, a word at either end must not run on into other letters.
        between = edge if spelled[0] and spelled[-1] else ""
        between += f"(?:.*?{edge})?" if spelled[0] else f"(?:{edge}.*?)?" if spelled[-1] else ".*?"
        before, after = f"(?:^|{edge})" if spelled[0] else "", f"(?:{edge}|$)" if spelled[-1] else ""
        return f"(?s{'i' if self.any_case else ''}){before}({body}){(between + body) * (self.times - 1)}{after}"

    def found_in(self, texts: pa.Array) -> np.ndarray:
        return pc.match_substring_regex(texts, self.regex()).to_numpy(zero_copy_only=False)

    def spelling(self, texts: Sequence[str]) -> str:
        """The phrase as these texts most often write it."""
        usual = Counter(match[1] for match in self.matches(texts)).most_common(1)[0][0]
        units = iter(self.units)
        if NUMBER in self.units:
            return re.sub(WORD, lambda word: NUMBER if next(units) == NUMBER else word[0], usual)
        return usual

    def forms(self) -> Iterator["Phrase"]:
        """The phrase in any case, and a single unit at each count. The plainest comes first."""
        for times in (1, *_TIMES) if len(self.units) == 1 else (1,):
            yield from (replace(self, times=times, any_case=any_case) for any_case in (False, True))

    def longer(self, texts: Sequence[str]) -> Iterator["Phrase"]:
        """The phrase with the unit that most often follows it in these texts, and with the one before it."""
        unit = re.compile("(?s)." if self.in_word else WORD)
        matches = self.matches(texts)
        after = [found for m in matches for found in unit.findall(m.string, m.end(1), m.end(1) + 80)[:1]]
        before = [found for m in matches for found in unit.findall(m.string, max(m.start(1) - 80, 0), m.start(1))[-1:]]
        for neighbours, at_end in ((after, True), (before, False)):
            for usual, _ in Counter(neighbours).most_common(1):
                for added in (usual, NUMBER) if usual.isascii() and usual.isdigit() else (usual,):
                    if not self.in_word or _SPELLED.fullmatch(added):
                        yield replace(self, units=(*self.units, added) if at_end else (added, *self.units))

    def trimmed(self) -> Iterator["Phrase"]:
        """The phrase without the punctuation or number at one end."""
        if len(self.units) > 1 and self.units[0] in _TRIMMED:
            yield replace(self, units=self.units[1:])
        if len(self.units) > 1 and self.units[-1] in _TRIMMED:
            yield replace(self, units=self.units[:-1])

    def matches(self, texts: Sequence[str]) -> list[re.Match[str]]:
        """The first match in each text that has the phrase."""
        once = re.compile(replace(self, times=1).regex())
        return [match for text in texts if (match := once.search(text))]


@dataclass(frozen=True)
class Counted:
    """Phrases of one size and form, and the texts that have each."""

    #: Texts by phrases: 1 where the text has the phrase ``times`` times, or in one form how often it has it.
    values: sparse.csc_array
    #: For each phrase, its units as indices in ``vocabulary``.
    units: np.ndarray
    vocabulary: list[str]
    in_word: bool
    times: int = 1
    #: False for the form that has counts.
    is_flag: bool = True

    def phrase(self, column: int) -> Phrase:
        return Phrase(tuple(self.vocabulary[unit] for unit in self.units[column]), self.in_word, self.times)

    def subset(self, rows: np.ndarray) -> "Counted":
        """Some of the texts, with the phrases that enough of those have."""
        values = self.values[rows]
        common = np.flatnonzero(np.diff(values.indptr) >= FEWEST_PROMPTS)
        return replace(self, values=values[:, common], units=self.units[common])


def count_phrases(split: pa.Array, prompt_of_row: np.ndarray, in_word: bool) -> Iterator[Counted]:
    """Every run of up to three units that enough prompts have. ``split`` holds a list of units for each text."""
    encoded = split.flatten().dictionary_encode()
    vocabulary, units = [*encoded.dictionary.to_pylist(), NUMBER], encoded.indices.to_numpy()
    rows = pc.list_parent_indices(split).to_numpy().astype(np.int32)
    if in_word:
        usable = np.array([bool(_SPELLED.fullmatch(unit)) for unit in vocabulary])[units]
        yield from _runs(units, usable, rows, prompt_of_row, vocabulary, in_word)
        return
    yield from _runs(units, np.ones(len(units), bool), rows, prompt_of_row, vocabulary, in_word)
    is_number = np.array([unit.isascii() and unit.isdigit() for unit in vocabulary])[units]
    near_number = ndimage.maximum_filter1d(is_number, 2 * _LONGEST_COUNTED - 1)
    masked = np.where(is_number, len(vocabulary) - 1, units)
    for counted in _runs(masked, near_number, rows, prompt_of_row, vocabulary, in_word):
        new = np.flatnonzero((counted.units == len(vocabulary) - 1).any(axis=1))
        yield replace(counted, values=counted.values[:, new], units=counted.units[new])


def _runs(
    units: np.ndarray,
    usable: np.ndarray,
    rows: np.ndarray,
    prompt_of_row: np.ndarray,
    vocabulary: list[str],
    in_word: bool,
) -> Iterator[Counted]:
    """Only a common run can start a longer common one, so each size extends what the last one kept."""
    ends = np.flatnonzero(usable).astype(np.int32)
    keys, spelled = units[ends].astype(np.int64), np.empty((1, 0), np.int64)
    goes_on = np.append(usable[1:] & (rows[1:] == rows[:-1]), False)
    texts = len(prompt_of_row)
    by_prompt = sparse.csr_array((np.ones(texts, np.float32), (prompt_of_row, np.arange(texts))))
    for size in range(1, _LONGEST_COUNTED + 1):
        encoded = pa.array(keys).dictionary_encode()
        distinct, runs = encoded.dictionary.to_numpy(), encoded.indices.to_numpy()
        counts = sparse.csc_array((np.ones(len(runs), np.float32), (rows[ends], runs)), (texts, len(distinct)))
        common = np.bincount((by_prompt @ counts).indices, minlength=len(distinct)) >= FEWEST_PROMPTS
        counts = counts[:, np.flatnonzero(common)]
        shorter, last = np.divmod(distinct[common], len(vocabulary))
        spelled = np.column_stack([spelled[shorter], last])
        for times in (1, *_TIMES) if size == 1 else (1,):
            yield Counted((counts >= times).astype(np.float32), spelled, vocabulary, in_word, times)
        if size == 1:
            yield Counted(counts, spelled, vocabulary, in_word, _TIMES[0], is_flag=False)
        kept = common[runs] & goes_on[ends]
        ends = ends[kept] + 1
        keys = (np.cumsum(common) - 1)[runs[kept]] * len(vocabulary) + units[ends]
