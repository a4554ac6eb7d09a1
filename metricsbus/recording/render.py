"""Turns the kept rows into what people read: decoded, redacted and cut."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from metricsbus.notices import Notices
from metricsbus.recording.cells import Tokens, cut
from metricsbus.recording.samples import Row

MAX_CHARS = 8_000
MAX_VIEW_TOKENS = 2_048
#: Marks a row that has been through here, such as one from a checkpoint.
RENDERED = "~rendered"

_UNFINISHED = "\ufffd"
_MAX_PIECES = 2**16


class Renderer:
    def __init__(
        self,
        tokenizer: Any,
        notices: Notices,
        redact: Callable[[str], str] | None = None,
        max_chars: int = MAX_CHARS,
    ) -> None:
        self.tokenizer, self.notices, self.redact, self.max_chars = tokenizer, notices, redact, max_chars
        #: The text of a token, or of the few that make up a character or two.
        self._pieces: dict[tuple[int, ...], str] = {}

    def rows(self, rows: Iterable[Row]) -> list[Row]:
        """The same rows with their cells ready to write. One that cannot be made ready is withheld."""
        done = []
        for candidate, ident, cells in rows:
            try:
                done.append((candidate, ident, cells if RENDERED in cells else self._row(cells) | {RENDERED: True}))
            except Exception as error:
                # The error's own text could quote what was to be redacted.
                name = type(error).__name__
                self.notices.warn("render", f"redacting or decoding a sample raised {name}; such rows are withheld.")
        return done

    def table(self, rows: Iterable[Row]) -> list[dict[str, Any]]:
        return [{name: cell for name, cell in cells.items() if name != RENDERED} for _, _, cells in self.rows(rows)]

    def _row(self, cells: dict[str, Any]) -> dict[str, Any]:
        row, views = {}, {}
        for name, cell in cells.items():
            if isinstance(cell, Tokens):
                decoded = self._decode(cell.ids.tolist()) if cell.scores or cell.original is None else ""
                # Tokens would spell out what redaction took away.
                if cell.scores and self.tokenizer is not None and self._redacted(decoded) == decoded:
                    views[name] = self._view(cell, decoded)
                cell = decoded if cell.original is None else cell.original
                cell = self._without_end(cell) if isinstance(cell, str) else cell
            if isinstance(cell, float) and not math.isfinite(cell):
                cell = None
            elif not isinstance(cell, int | float | None):
                text = as_text(cell)
                if (safe := self._redacted(text)) != text:
                    views.pop(name, None)
                cell = cut(safe, self.max_chars)
            row[name] = cell
        return row | {"tokens": views} if views else row

    def _redacted(self, text: str) -> str:
        if self.redact is None:
            return text
        if not isinstance(safe := self.redact(text), str):
            raise TypeError("redact must return text")
        return safe

    def _decode(self, ids: Sequence[int]) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _without_end(self, text: str) -> str:
        pad, end = (getattr(self.tokenizer, name, None) for name in ("pad_token", "eos_token"))
        while pad and (text.startswith(pad) or text.endswith(pad)):
            text = text.removeprefix(pad).removesuffix(pad)
        return text.removesuffix(end or "")

    def _view(self, cell: Tokens, decoded: str) -> dict[str, list[Any]]:
        ids = tuple(cell.ids[:MAX_VIEW_TOKENS].tolist())
        texts, starts = self._split(ids, decoded)
        view: dict[str, list[Any]] = {"text": texts}
        for name, scores in cell.scores.items():
            scores = scores[: len(ids)].astype(float)
            if len(starts) < len(ids):
                # Tokens that share a character are one piece; its log-prob, by the chain rule, is their sum.
                scores = np.add.reduceat(scores, starts)
            rounded = scores.round(4).tolist()
            view[name] = rounded if np.isfinite(scores).all() else [x if math.isfinite(x) else None for x in rounded]
        if len(cell.ids) > len(ids):
            for name, values in view.items():
                values.append(f" [... {len(cell.ids) - len(ids):,} tokens cut ...]" if name == "text" else None)
        return view

    def _split(self, ids: tuple[int, ...], decoded: str) -> tuple[list[str], Sequence[int]]:
        """The text in pieces of whole characters, and the token at which each starts."""
        texts = [self._piece((token,)) for token in ids] if _UNFINISHED not in decoded else None
        if texts is not None and decoded.startswith("".join(texts)):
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
            backend = getattr(self.tokenizer, "backend_tokenizer", None)
            text = self._decode(list(ids)) if backend is None else backend.decode(ids, skip_special_tokens=False)
            self._pieces[ids] = text
        return text


def as_text(value: Any) -> str:
    """Text as it is, a chat as a conversation, and anything else as JSON."""
    if isinstance(value, str):
        return value
    messages = [value] if isinstance(value, dict) else value
    if messages and all(isinstance(message, dict) and "role" in message for message in messages):
        return "\n".join(map(_turn, messages))
    return json.dumps(value, ensure_ascii=False)


def _turn(message: dict[str, Any]) -> str:
    lines = [f"[thinks] {message[name]}" for name in ("reasoning_content", "thinking") if message.get(name)]
    content = message.get("content")
    for part in content if isinstance(content, list) else [content]:
        part = part["text"] if isinstance(part, dict) and part.get("type") == "text" else part
        if part is not None and part != "":
            lines.append(part if isinstance(part, str) else json.dumps(part, ensure_ascii=False))
    for call in message.get("tool_calls") or ():
        function = (call.get("function") or call) if isinstance(call, dict) else {"name": call}
        arguments = function.get("arguments") or ""
        shown = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        lines.append(f"[calls {function.get('name')}({shown})]")
    speaker = f"{message['role']} ({message['name']})" if message.get("name") else message["role"]
    return f"{speaker}: " + "\n".join(lines)
