"""The rows of an observation. Cells are worked out only when they are read, which may be on another thread."""

import math
from collections.abc import Mapping, Sequence
from functools import partial, singledispatch
from typing import Any

import numpy as np
import torch

from metricsbus.measures import rollout_rows
from metricsbus.measures.originals import Originals, original, prompt_ids
from metricsbus.observations.base import Observation
from metricsbus.observations.offline import (
    HiddenSupervised,
    Pairs,
    RatedPairs,
    Sequences,
    Supervised,
    Unpaired,
    UnscoredPairs,
)
from metricsbus.observations.online import OnlinePairs
from metricsbus.recording.cells import Column, Computed, Indices, Listed, Numbers, Tokens
from metricsbus.recording.host_tokens import HostTokens, Span, token_means
from metricsbus.recording.rows import BUILT_IN, HIGH, KL, LOW, PROMPT_ID, SCORES, STORED, ColumnKey, Rows
from metricsbus.tensors.layout import SequenceLayout
from metricsbus.text.content import is_chat, prompt_id, with_images

_NO_IDS = np.zeros(0, dtype=np.int64)


@singledispatch
def rows_of(seen: Observation) -> Rows | None:
    return None


rows_of.register(rollout_rows.completions)
rows_of.register(rollout_rows.rewards)
rows_of.register(rollout_rows.rollouts)
rows_of.register(rollout_rows.reference_gap)
rows_of.register(rollout_rows.queued)


class _Texts:
    """The text of fixed sequences. A row has a prompt, and a sequence for each of its ``sides``."""

    def __init__(
        self, seen: Sequences, prompt: Originals, sides: Mapping[str, Originals], whole: Originals | None = None
    ) -> None:
        """``whole`` is the text that a sequence was made from, if it has no parts."""
        self._prompt, self._sides, self._whole = prompt, sides, whole
        self._images, self._max_length = original(seen.examples, "images", "image"), seen.max_length
        self._size, self.tokens = len(seen), None if seen.tokens is None else HostTokens.of(seen.tokens)
        #: Each sequence's log-ratio, where the reference's log-probs were worked out beforehand, as sums.
        self._logratios = None
        lacks_reference = seen.tokens is not None and seen.tokens.ref_logprobs is None
        if isinstance(seen, Pairs | Unpaired) and lacks_reference and seen.ref_logps is not None:
            self._logratios = Numbers(seen.logps - seen.ref_logps)

    def rows(self, seen: Sequences, numbers: Mapping[str, Column], rank: Column | None) -> Rows:
        columns: dict[ColumnKey, Column] = {(BUILT_IN, "prompt"): Computed(self._prompt_cells)}
        for number, name in enumerate(self._sides):
            columns[BUILT_IN, name] = Computed(partial(self._side_cells, name, number * self._size))
            if self.tokens is not None and self.tokens.has("logprob"):
                columns[SCORES, name] = Computed(partial(self._scores, number * self._size))
        columns |= {(BUILT_IN, name): column for name, column in numbers.items()}
        columns[PROMPT_ID] = Computed(self.prompt_ids)
        if rank is not None:
            columns[HIGH] = columns[LOW] = rank
        if self.tokens is None:
            return Rows(seen.examples.ids[: seen.examples.real], columns)
        columns |= {(STORED, "entropy"): Computed(self._entropies), KL: Computed(self._mean_logratios)}
        return Rows(seen.examples.ids[: seen.examples.real], columns, tokens=(self.tokens,))

    def prompt_ids(self, indices: Indices) -> list[str | None]:
        found = prompt_ids(self._prompt(indices), self._images(indices))
        if self.tokens is None or None not in found:
            return found
        ids = self.tokens.read("ids", "uncounted", indices)
        return [known or prompt_id(tokens.tolist()) for known, tokens in zip(found, ids, strict=True)]

    def _prompt_cells(self, indices: Indices) -> list[Any]:
        prompts = self._prompt(indices)
        pictured = zip(prompts, self._images(indices), strict=True)
        shown = [prompt if images is None else with_images(prompt, images) for prompt, images in pictured]
        after: Sequence[Any] = [()] * len(indices)
        if str in map(type, prompts):
            sides = zip(*[side(indices) for side in self._sides.values()], strict=True)
            after = [tuple([text for text in texts if type(text) is str]) for texts in sides]
        ids, sequences, sources = self._parts("uncounted", indices, 0, prompts)
        parts = zip(ids, shown, sequences, sources, after, strict=True)
        return [self._cell(Tokens(part, text, None, whole, cut, "", more)) for part, text, whole, cut, more in parts]

    def _side_cells(self, name: str, first: int, indices: Indices) -> list[Any]:
        texts, before = self._sides[name](indices), [""] * len(indices)
        if str in map(type, texts):
            before = [prompt if type(prompt) is str else "" for prompt in self._prompt(indices)]
        ids, sequences, sources = self._parts("counted", indices, first, texts)
        parts = zip(ids, texts, sequences, sources, before, strict=True)
        return [self._cell(Tokens(part, text, None, whole, cut, start)) for part, text, whole, cut, start in parts]

    def _cell(self, cell: Tokens) -> Tokens | None:
        return None if self.tokens is None and cell.original is None else cell

    def _parts(self, span: Span, indices: Indices, first: int, texts: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """For each cell: its ids, those of its sequence and, if the trainer may have cut that, its sources."""
        if self.tokens is None:
            return [_NO_IDS] * len(indices), [None] * len(indices), [None] * len(indices)
        sequences, lengths = [first + index for index in indices], self.tokens.lengths("all").tolist()
        limit, sources = self._max_length or max(lengths), list[Any]([None] * len(indices))
        for n, index in enumerate(indices):
            if lengths[first + index] >= limit:
                sources[n] = [*self._prompt([index]), texts[n], *(self._whole([index]) if self._whole else ())]
        return self.tokens.read("ids", span, sequences), self.tokens.read("ids", "all", sequences), sources

    def _scores(self, first: int, indices: Indices) -> list[Any]:
        assert self.tokens is not None
        return self.tokens.scores([first + index for index in indices])

    def _entropies(self, indices: Indices) -> list[float | None]:
        assert self.tokens is not None
        return self._row_means(self.tokens.sums("entropy"), indices)

    def _mean_logratios(self, indices: Indices) -> list[float | None]:
        assert self.tokens is not None
        if self._logratios is not None:
            return self._row_means(np.array(self._logratios.take(range(self._size * len(self._sides)))), indices)
        policy, reference = self.tokens.sums("logprob"), self.tokens.sums("reference")
        with np.errstate(invalid="ignore"):
            return self._row_means(None if policy is None or reference is None else policy - reference, indices)

    def _row_means(self, sums: np.ndarray | None, indices: Indices) -> list[float | None]:
        """Over the counted tokens of all of a row's sides."""
        assert self.tokens is not None
        counts = self.tokens.lengths("counted").reshape(-1, self._size).sum(0)
        with np.errstate(invalid="ignore"):
            return token_means(None if sums is None else sums.reshape(-1, self._size).sum(0), counts, indices)


@rows_of.register
def _pairs(seen: Pairs | UnscoredPairs) -> Rows:
    batch, size, sides = seen.examples, len(seen), ("chosen", "rejected")
    if isinstance(seen, OnlinePairs):
        # What the policy wrote is shown, even if the dataset has a `chosen` and a `rejected` of its own.
        texts = _Texts(seen, Listed(seen.prompts).take, dict.fromkeys(sides, original(batch)))
    else:
        texts = _Texts(seen, original(batch, "prompt"), {side: original(batch, side) for side in sides})
    numbers: dict[str, Column] = {}
    if isinstance(seen, Pairs):
        numbers = {f"{side}_reward": Numbers(values) for side, values in zip(sides, seen.rewards, strict=True)}
        numbers["margin"] = Numbers(seen.margins)
    for name, values in (("length", seen.lengths), ("score", seen.scores if isinstance(seen, OnlinePairs) else None)):
        if values is not None:
            halves = zip(sides, values.chunk(2), strict=True)
            numbers |= {f"{side}_{name}": Numbers(half, nan_is_missing=True) for side, half in halves}
    made = texts.rows(seen, numbers, numbers.get("margin"))
    if texts.tokens is not None:
        truncated = Computed(partial(_truncated, texts.tokens, seen.max_length or math.inf))
        same = Computed(partial(_same_tokens, texts.tokens, size))
        made = made.with_columns({(STORED, "truncated"): truncated, (STORED, "same_tokens"): same})
    return made._replace(generated=frozenset(sides)) if isinstance(seen, OnlinePairs) else made


def _truncated(tokens: HostTokens, max_length: float, indices: Indices) -> list[bool]:
    """Whether either side is as long as the trainer allows."""
    return (tokens.lengths("all").reshape(2, -1).max(0) >= max_length).take(indices).tolist()


def _same_tokens(tokens: HostTokens, size: int, indices: Indices) -> list[bool]:
    chosen, rejected = (tokens.read("ids", "counted", [first + index for index in indices]) for first in (0, size))
    return [a.shape == b.shape and bool((a == b).all()) for a, b in zip(chosen, rejected, strict=True)]


@rows_of.register
def _supervised(seen: Supervised | HiddenSupervised) -> Rows:
    batch, end = seen.examples, seen.end_token
    messages, text = original(batch, "messages"), original(batch, "text")

    def part(given: Originals, turns: slice, indices: Indices) -> list[Any]:
        pairs = zip(given(indices), messages(indices), strict=True)
        return [value or (chat[turns] if is_chat(chat) else None) or None for value, chat in pairs]

    prompt = partial(part, original(batch, "prompt"), slice(-1))
    texts = _Texts(seen, prompt, {"completion": partial(part, original(batch, "completion"), slice(-1, None))}, text)
    images = original(batch, "images", "image")

    def identities(indices: Indices) -> list[str | None]:
        """A text without a prompt stands for its own."""
        found = prompt_ids(prompt(indices), images(indices))
        if None not in found:
            return found
        assert texts.tokens is not None
        parts = zip(found, text(indices), texts.tokens.read("ids", "all", indices), strict=True)
        return [known or prompt_id(_without(end, whole) or ids.tolist()) for known, whole, ids in parts]

    assert seen.lengths is not None
    numbers: dict[str, Column] = {"length": Numbers(seen.lengths)}
    rank = None
    if isinstance(seen, Supervised):
        losses = seen.tokens.layout.sum(seen.losses, seen.tokens.mask) / seen.lengths
        numbers, rank = {"loss": Numbers(losses), **numbers}, Numbers(-losses)
    return texts.rows(seen, numbers, rank).with_columns({PROMPT_ID: Computed(identities)})


@rows_of.register
def _unpaired(seen: Unpaired) -> Rows:
    texts = _Texts(seen, original(seen.examples, "prompt"), {"completion": original(seen.examples, "completion")})
    assert seen.lengths is not None
    numbers = {"label": Numbers(seen.desirable), "reward": Numbers(seen.rewards), "length": Numbers(seen.lengths)}
    return texts.rows(seen, numbers, Numbers(torch.where(seen.desirable, seen.rewards, -seen.rewards)))


@rows_of.register
def _rated(seen: RatedPairs) -> Rows:
    batch, end, size, margins = seen.examples, seen.end_token, len(seen), Numbers(seen.margins)
    tokens = HostTokens(SequenceLayout(seen.attended != 0, len(seen.ids)), seen.ids, None)
    prompt, chosen, rejected = (original(batch, name) for name in ("prompt", "chosen", "rejected"))

    def side(texts: Originals, first: int, indices: Indices) -> list[Tokens]:
        return list(map(Tokens, tokens.read("ids", "all", [first + index for index in indices]), texts(indices)))

    def identity(given: Any, first: Tokens, second: Any) -> str:
        """A pair without a prompt stands for its own."""
        if given is not None:
            return prompt_id(given)
        start = first.ids.tolist() if first.original is None else _without(end, first.original)
        return prompt_id([start, _without(end, second)])

    shown: dict[str, Column] = {
        "prompt": Computed(lambda indices: [text or "" for text in prompt(indices)]),
        "chosen": Computed(partial(side, chosen, 0)),
        "rejected": Computed(partial(side, rejected, size)),
        "chosen_reward": Numbers(seen.scores[:size]),
        "rejected_reward": Numbers(seen.scores[size:]),
        "margin": margins,
    }
    ids = Computed(lambda indices: list(map(identity, prompt(indices), side(chosen, 0, indices), rejected(indices))))
    columns = {(BUILT_IN, name): column for name, column in shown.items()}
    return Rows(batch.ids[: batch.real], columns | {PROMPT_ID: ids, HIGH: margins, LOW: margins}, tokens=(tokens,))


def _without(end: str, text: Any) -> Any:
    return text.removesuffix(end) if isinstance(text, str) else text
