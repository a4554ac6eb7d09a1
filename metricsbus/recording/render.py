"""Turns raw cells into what may be written: decoded, redacted and, for a table, cut."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from metricsbus.common.notices import Notices
from metricsbus.recording.cells import Tokens
from metricsbus.recording.samples import Row
from metricsbus.recording.token_view import Decoder, token_view
from metricsbus.text.content import Content, content_of, cut, is_chat
from metricsbus.text.redaction import Redactor

MAX_CHARS = 8_000
#: Longer text is cut before anything else is done with it.
MAX_WHOLE_CHARS = 1_000_000
#: How far redaction looks past the edges of a part of a sequence.
_CONTEXT_CHARS = 4_000

Number = float | int | bool | None


class _Watched:
    """A redactor that notes whether it has changed anything."""

    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact, self.changed = redact, False

    def __call__(self, text: str) -> str:
        text = cut(text, MAX_WHOLE_CHARS)
        safe = self._redact(text)
        self.changed |= safe != text
        return safe

    def between(self, before: str, text: str, after: str) -> str:
        """The text without its share of anything that redaction removes only when it sees both sides of an edge."""
        before, after = before[-_CONTEXT_CHARS:], after[:_CONTEXT_CHARS]
        if not (before or after) or (whole := self._redact(before + text + after)) == before + text + after:
            return text
        head, own, tail = (self._redact(part) if part else "" for part in (before, text, after))
        if head + own + tail == whole:
            return text
        self.changed = True
        whole = whole[_common_start(head, whole) :]
        return whole[: len(whole) - _common_start(tail[::-1], whole[::-1])]

    def cut_off(self, text: str, sources: Any) -> str:
        """How the text went on before it was cut, if that was within a source that has something to redact."""
        for source in (source.strip() for source in _texts_in(sources) if self._redact(source) != source):
            for kept in range(min(len(source) - 1, len(text)), 0, -1):
                if source[kept - 1] == text[-1] and text.endswith(source[:kept]):
                    return source[kept:]
        return ""


class Renderer:
    def __init__(
        self, tokenizer: Any, notices: Notices, redact: Callable[[str], str] | None = None, max_chars: int = MAX_CHARS
    ) -> None:
        self.decoder = Decoder(tokenizer)
        self._notices, self._redact, self._max_chars = notices, redact, max_chars

    def redactor(self) -> Redactor:
        """For the secrets that the environment holds now."""
        return Redactor(self._redact)

    def cell(self, raw: Any, redact: Callable[[str], str], generated: bool = False) -> Content | Number:
        """A number as it is, and anything else as whole, redacted content."""
        if is_number(raw):
            return raw.tolist() if hasattr(raw, "tolist") else raw
        return self._content(raw, _Watched(redact), generated)

    def redacted(self, rows: Iterable[Row]) -> list[Row]:
        """Rows that may leave this rank. Their cells are text and numbers; ``tokens`` has those still to be split."""
        redact = self.redactor()
        return self._each(rows, lambda row: self._redacted(row, redact))

    def finished(self, rows: Iterable[Row]) -> list[Row]:
        """Redacted rows with their token views, as sinks get them."""

        def finish(row: Row) -> Row:
            views = row.cells.get("tokens", {})
            made = {name: token_view(x, self.decoder) if isinstance(x, Tokens) else x for name, x in views.items()}
            return row._replace(cells=row.cells | {"tokens": made}) if made else row

        return self._each(rows, finish)

    def withhold(self, error: Exception) -> None:
        # The error's own text could quote what was to be redacted.
        self._notices.warn(
            "render",
            f"redacting or decoding a sample raised {type(error).__name__}; the text of such rows is withheld.",
        )

    def _each(self, rows: Iterable[Row], make: Callable[[Row], Row]) -> list[Row]:
        done = []
        for row in rows:
            try:
                done.append(make(row))
            except Exception as error:
                self.withhold(error)
        return done

    def _redacted(self, row: Row, redact: Redactor) -> Row:
        cells: dict[str, Any] = {}
        views: dict[str, Tokens] = {}
        images: dict[str, bytes] = {}
        for name, raw in row.cells.items():
            if is_number(raw):
                number = self.cell(raw, redact)
                cells[name] = None if isinstance(number, float) and not math.isfinite(number) else number
                continue
            watched = _Watched(redact)
            content = self._content(raw, watched, generated=False)
            cells[name] = cut(content.marked(), self._max_chars)
            images.update(content.images)
            if isinstance(raw, Tokens) and raw.scores and self.decoder.tokenizer is not None:
                watched(self._decoded(raw, watched))
                if not watched.changed:  # tokens would spell out what redaction took away
                    views[name] = Tokens(raw.ids, raw.scores, written=raw.written)
        return row._replace(cells=cells | {"tokens": views} if views else cells, images=list(images.values()))

    def _content(self, raw: Any, redact: _Watched, generated: bool) -> Content:
        if not isinstance(raw, Tokens):
            return content_of(raw, redact, generated)
        if raw.written is not None and not raw.written.all() and not _names_its_speakers(raw.original):
            return self._with_environment(raw, redact)
        if raw.original is not None:
            original = self.decoder.without_end(raw.original) if isinstance(raw.original, str) else raw.original
            content = content_of(original, redact, generated)
            # A cut could leave half a secret, which no rule would match.
            if raw.uncut is None or redact.changed or _holds(self.decoder.text(raw.uncut[0]), raw.uncut[1]):
                return content
        return content_of(self.decoder.without_end(self._decoded(raw, redact)), redact)

    def _decoded(self, raw: Tokens, redact: _Watched) -> str:
        """A secret may lie across the end of the prompt, or across the trainer's cut, where no rule would match it."""
        text = self.decoder.text(raw.ids)
        if raw.within is None:
            return text
        sequence = self.decoder.text(raw.within[0])
        if (start := 0 if sequence.startswith(text) else sequence.rfind(text)) < 0:  # it has gaps
            sequence, start = text, 0
        after = sequence[start + len(text) :] + redact.cut_off(sequence, raw.within[1])
        return redact.between(sequence[:start], text, after)

    def _with_environment(self, raw: Tokens, redact: _Watched) -> Content:
        """A completion in which only a mask tells the model's tokens from the environment's."""
        assert raw.written is not None
        runs = groupby(zip(raw.written.tolist(), raw.ids.tolist(), strict=True), key=lambda token: token[0])
        parts = [(own, self.decoder.text([ident for _, ident in run], special=False)) for own, run in runs]
        whole = redact("".join(text for _, text in parts))
        safe = [(own, redact(text)) for own, text in parts] if redact.changed else parts
        if "".join(text for _, text in safe) != whole:  # what was removed lay across two parts
            return Content(whole)
        if is_chat(raw.original):
            chat = [{"role": "assistant" if own else "environment", "content": text} for own, text in safe]
            return content_of(chat, str, generated=True)
        ends = np.cumsum([0, *(len(text) for _, text in safe)]).tolist()
        spans = tuple((ends[n], ends[n + 1]) for n, (own, _) in enumerate(safe) if not own)
        return Content(whole, environment=spans)


def is_number(raw: Any) -> bool:
    if raw is None or type(raw) in (bool, int, float):
        return True
    return getattr(raw, "ndim", None) == 0 and type(raw.tolist()) in (bool, int, float)


def _names_its_speakers(completion: Any) -> bool:
    return is_chat(completion) and any(message["role"] != "assistant" for message in completion)


def _common_start(one: str, other: str) -> int:
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _texts_in(content: Any) -> list[str]:
    """The text of a string or a chat, or of a list of those."""
    if isinstance(content, Mapping):
        return _texts_in(content.get("content") or content.get("text"))
    if isinstance(content, list):
        return [text for part in content for text in _texts_in(part)]
    return [content] if isinstance(content, str) else []


def _holds(decoded: str, content: Any) -> bool:
    """Whether all the text of a string or a chat is in the decoded sequence. Templates may move spaces."""
    decoded = "".join(decoded.split())
    return all("".join(text.split()) in decoded for text in _texts_in(content))
