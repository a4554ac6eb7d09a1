"""Redaction of a text that is part of a longer one. A secret across its edge would match no rule in either half."""

from collections.abc import Callable, Mapping
from typing import Any

from metricsbus.text.content import cut

#: Longer text is cut before anything else is done with it.
MAX_WHOLE_CHARS = 1_000_000
#: How far redaction looks past an edge.
CONTEXT_CHARS = 4_000


class CellRedactor:
    """Redacts the texts of one cell, and notes whether it has changed any."""

    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact, self.changed = redact, False

    def __call__(self, text: str) -> str:
        text = cut(text, MAX_WHOLE_CHARS)
        safe = self._redact(text)
        self.changed |= safe != text
        return safe

    def between(self, before: str, text: str, after: str) -> str:
        """The text without its share of anything that redaction removes only when it sees both sides of an edge."""
        before, after = before[-CONTEXT_CHARS:], after[:CONTEXT_CHARS]
        if not (before or after) or (whole := self._redact(before + text + after)) == before + text + after:
            return text
        head, middle, tail = (self._redact(part) if part else "" for part in (before, text, after))
        if head + middle + tail == whole:
            return text
        self.changed = True
        whole = whole[_common_start(head, whole) :]
        return whole[: len(whole) - _common_start(tail[::-1], whole[::-1])]

    def cut_off(self, text: str, sources: Any) -> str:
        """How the text went on before it was cut, if that was within a source that has something to redact."""
        for source in (source.strip() for source in texts_in(sources) if self._redact(source) != source):
            for kept in range(min(len(source) - 1, len(text)), 0, -1):
                if source[kept - 1] == text[-1] and text.endswith(source[:kept]):
                    return source[kept:]
        return ""


def texts_in(content: Any) -> list[str]:
    """The text of a string or a chat, or of a list of those."""
    if isinstance(content, Mapping):
        return texts_in(content.get("content") or content.get("text"))
    if isinstance(content, list):
        return [text for part in content for text in texts_in(part)]
    return [content] if isinstance(content, str) else []


def _common_start(one: str, other: str) -> int:
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
