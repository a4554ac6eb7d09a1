"""Decodes token ids, whole or as the pieces of the token view."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from metricsbus.recording.cells import Tokens

MAX_VIEW_TOKENS = 2_048

_UNFINISHED = "\ufffd"
_MAX_PIECES = 2**16


class Decoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self._backend = tokenizer, getattr(tokenizer, "backend_tokenizer", None)
        #: The text of a token, or of the few that make up a character or two.
        self._pieces: dict[tuple[int, ...], str] = {}

    def text(self, ids: Sequence[int] | np.ndarray, special: bool = True) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        # transformers checks the type of each id in a list, which takes about as long as decoding them.
        given = np.asarray(ids) if self._backend is not None else np.asarray(ids).tolist()
        return self.tokenizer.decode(given, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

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
        ids = tuple(tokens.tolist())
        texts = [self._piece((token,)) for token in ids]
        if (joined := "".join(texts)) == self.text(tokens) and _UNFINISHED not in joined:
            return texts, range(len(ids))
        # A token's text can depend on the one before, so decode with that context and keep what is new.
        texts, starts, context, start = [], [], 0, 0
        for end in range(1, len(ids) + 1):
            text = self._piece(ids[context:end])
            if not text.endswith(_UNFINISHED) or end == len(ids) or end - start >= 8:
                texts.append(text[len(self._piece(ids[context:start])) :])
                starts.append(start)
                context, start = start, end
        return texts, starts

    def _piece(self, ids: tuple[int, ...]) -> str:
        if (text := self._pieces.get(ids)) is None:
            if len(self._pieces) >= _MAX_PIECES:
                self._pieces.clear()
            text = self.text(ids) if self._backend is None else self._backend.decode(ids, skip_special_tokens=False)
            self._pieces[ids] = text
        return text


def token_view(cell: Tokens, decoder: Decoder) -> dict[str, list[Any]]:
    """Parallel lists: the pieces of text, each score and, if the model did not write them all, ``environment``."""
    ids = cell.ids[:MAX_VIEW_TOKENS]
    texts, starts = decoder.split(ids)
    view: dict[str, list[Any]] = {"text": texts}
    for name, scores in cell.scores.items():
        scores = scores[: len(ids)].astype(float)
        if len(starts) < len(ids):
            # Tokens that share a character are one piece; its log-prob, by the chain rule, is their sum.
            scores = np.add.reduceat(scores, starts)
        rounded = scores.round(4).tolist()
        view[name] = rounded if np.isfinite(scores).all() else [x if math.isfinite(x) else None for x in rounded]
    if cell.written is not None and not cell.written.all():
        view["environment"] = (~cell.written[list(starts)]).tolist()
    if len(cell.ids) > len(ids):
        for name, values in view.items():
            values.append(f" [... {len(cell.ids) - len(ids):,} tokens cut ...]" if name == "text" else None)
    return view
