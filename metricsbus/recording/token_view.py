"""Decodes token ids, whole or as the pieces of the token view."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from metricsbus.recording.cells import Tokens

MAX_VIEW_TOKENS = 2_048

_UNFINISHED = "\ufffd"
_MAX_PIECES = 2**16


class ScoredTokens(NamedTuple):
    """A token view that is still to be split into pieces of text."""

    ids: np.ndarray
    #: Per-token ``logprob``, ``entropy`` and ``logratio``, where known.
    scores: Mapping[str, np.ndarray]
    #: For each token, whether the model wrote it. None if it wrote all.
    written: np.ndarray | None = None


class _Pieces(dict[Any, str]):
    """The text of a token, or of a tuple of the few that make up a character or two."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode

    def __missing__(self, ids: int | tuple[int, ...]) -> str:
        if len(self) >= _MAX_PIECES:
            self.clear()
        text = self[ids] = self._decode([ids] if isinstance(ids, int) else list(ids))
        return text


class Decoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self._backend = tokenizer, getattr(tokenizer, "backend_tokenizer", None)
        self._pieces = _Pieces(self.text)

    def text(self, ids: list[int] | np.ndarray, special: bool = True) -> str:
        listed = ids if type(ids) is list else np.asarray(ids).tolist()
        if self._backend is not None:  # transformers' own checks take about as long as the decoding
            return self._backend.decode(listed, skip_special_tokens=not special)
        if self.tokenizer is None:
            return " ".join(map(str, listed))
        return self.tokenizer.decode(listed, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def without_end(self, text: str) -> str:
        pad, end = self._ends
        while pad and (text.startswith(pad) or text.endswith(pad)):
            text = text.removeprefix(pad).removesuffix(pad)
        return text.removesuffix(end or "")

    @cached_property
    def _ends(self) -> tuple[str | None, str | None]:
        return getattr(self.tokenizer, "pad_token", None), getattr(self.tokenizer, "eos_token", None)

    def split(self, tokens: np.ndarray) -> tuple[list[str], Sequence[int]]:
        """The text in pieces of whole characters, and the token at which each starts."""
        listed, pieces = tokens.tolist(), self._pieces
        texts = [pieces[token] for token in listed]
        if _UNFINISHED not in (joined := "".join(texts)) and joined == self.text(listed):
            return texts, range(len(listed))
        # A token's text can depend on the one before, so decode with that context and keep what is new.
        ids, size = tuple(listed), len(listed)
        starts, contexts, texts, context, start = list[int](), list[str](), [], 0, 0
        for end in range(1, size + 1):
            text = pieces[ids[context:end]]
            if text[-1:] != _UNFINISHED or end == size or end - start >= 8:
                texts += [text]
                contexts += [pieces[ids[context:start]]]
                starts += [start]
                context, start = start, end
        return [text[known:] for text, known in zip(texts, map(len, contexts), strict=True)], starts


def scored_tokens(cell: Tokens, scores: Mapping[str, np.ndarray]) -> ScoredTokens | None:
    """The loss scores only the tokens that the model wrote; the others get NaN. None if the two do not line up."""
    written = None if cell.written is None or cell.written.all() else cell.written
    count = len(cell.ids) if written is None else int(written.sum())
    if set(map(len, scores.values())) != {count} or (written is not None and not count):
        return None
    if written is None:
        return ScoredTokens(cell.ids, scores)
    spread = {name: np.full(len(written), np.nan) for name in scores}
    for name, values in scores.items():
        spread[name][written] = values
    return ScoredTokens(cell.ids, spread, written)


def token_view(cell: ScoredTokens, decoder: Decoder) -> dict[str, list[Any]]:
    """Parallel lists: the pieces of text, each score and, if the model did not write them all, ``environment``."""
    ids = cell.ids[:MAX_VIEW_TOKENS]
    texts, starts = decoder.split(ids)
    scores = np.array(list(cell.scores.values()), dtype=float)[:, :MAX_VIEW_TOKENS]
    if len(starts) < len(ids):
        # Tokens that share a character are one piece; its log-prob, by the chain rule, is their sum.
        scores = np.add.reduceat(scores, starts, 1)
    rounded = scores.round(4).tolist()
    if not np.isfinite(scores).all():
        rounded = [[x if -math.inf < x < math.inf else None for x in values] for values in rounded]
    view: dict[str, list[Any]] = {"text": texts, **dict(zip(cell.scores, rounded, strict=True))}
    if cell.written is not None:
        view["environment"] = (~cell.written[list(starts)]).tolist()
    if len(cell.ids) > len(ids):
        for name, values in view.items():
            values.append(f" [... {len(cell.ids) - len(ids):,} tokens cut ...]" if name == "text" else None)
    return view
