"""Turns raw cells into what may be written: decoded, redacted and, for a table, cut.

The store's thread renders every row, and the training thread those that a log may show, since text must be redacted
before it leaves its rank. Whichever comes second finds the cell in the rows' cache.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from metricsbus.common.notices import Notices
from metricsbus.recording.cells import Indices, Tokens, read_cells
from metricsbus.recording.edges import CONTEXT_CHARS, MAX_WHOLE_CHARS, CellRedactor, texts_in
from metricsbus.recording.rows import BUILT_IN, EXAMPLE_SUFFIX, PROMPT_ID, SCORES, ColumnKey, Rows
from metricsbus.recording.sample_buffer import Chosen
from metricsbus.recording.samples import Candidate, Row
from metricsbus.recording.token_view import Decoder, ScoredTokens, scored_tokens, token_view
from metricsbus.text.content import Content, content_of, cut, is_chat, plain_content
from metricsbus.text.redaction import Redactor

MAX_CHARS = 8_000
#: A longer cell is not cached, since the table's candidates are held for a while.
_MAX_CACHED_CHARS = 32_000
NUMBER_TYPES = frozenset({bool, int, float, type(None)})


class Rendered(NamedTuple):
    #: None if the cell could not be decoded or redacted. All of its row's text is then withheld.
    content: Content | None
    was_redacted: bool = False
    #: Whether it may be cached.
    is_small: bool = True


class Renderer:
    def __init__(
        self, tokenizer: Any, notices: Notices, redact: Callable[[str], str] | None = None, max_chars: int = MAX_CHARS
    ) -> None:
        self.decoder = Decoder(tokenizer)
        self._notices, self._redact, self._max_chars = notices, redact, max_chars

    def redactor(self) -> Redactor:
        """For the secrets that the environment holds now."""
        return Redactor(self._redact)

    def cells(self, rows: Rows, key: ColumnKey, indices: Indices, redactor: Redactor) -> list[Any]:
        """Some cells of one column: a number as it is, and anything else ``Rendered``."""
        cache = {} if rows.rendered is None else rows.rendered.setdefault(key, {})
        missing = [index for index in indices if index not in cache]
        raw = read_cells(rows.columns[key], missing) if missing else []
        if len(missing) == len(indices) and NUMBER_TYPES.issuperset(map(type, raw)):
            return raw
        generated = key[0] == BUILT_IN and key[1] in rows.generated
        fresh = dict(zip(missing, self._render(raw, redactor, generated), strict=True))
        cache.update({index: cell for index, cell in fresh.items() if type(cell) is Rendered and cell.is_small})
        return [fresh[index] if index in fresh else cache[index] for index in indices]

    def redacted(self, chosen: Iterable[Chosen]) -> list[Row]:
        """Rows that may leave this rank. Their cells are text and numbers; ``tokens`` has those still to be split."""
        redactor = self.redactor()
        return [row for some in chosen for row in self._table_rows(some, redactor)]

    def finished(self, rows: Iterable[Row]) -> list[Row]:
        """Redacted rows with their token views, as sinks get them."""
        done = []
        for row in rows:
            try:
                views = {
                    name: token_view(view, self.decoder) if type(view) is ScoredTokens else view
                    for name, view in row.cells.get("tokens", {}).items()
                }
                done.append(row._replace(cells=row.cells | {"tokens": views}) if views else row)
            except Exception as error:
                self._withhold(error)
        return done

    def _render(self, cells: Sequence[Any], redactor: Redactor, generated: bool) -> list[Any]:
        """Most batches are plain text or chats with no trace of a secret, and one search of them all shows that."""
        keys = list(map(id, cells))
        distinct = dict(zip(keys, cells, strict=True))  # a group's prompt is one object
        plain = {key: found for key, cell in distinct.items() if (found := self._plain(cell, generated)) is not None}
        if not redactor.leaves_alone([text for _, text in plain.values()]):
            plain = {key: found for key, found in plain.items() if redactor.leaves_alone([found[1]])}
        done = {key: Rendered(content, False, len(text) <= _MAX_CACHED_CHARS) for key, (content, text) in plain.items()}
        done |= {key: self._render_one(cell, redactor, generated) for key, cell in distinct.items() if key not in done}
        return [done[key] for key in keys]

    def _render_one(self, cell: Any, redactor: Redactor, generated: bool) -> Any:
        if is_number(cell):
            return as_number(cell)
        redact = CellRedactor(redactor)
        try:
            content = self._content(cell, redact, generated)
        except Exception as error:
            self._withhold(error)
            return Rendered(None)
        return Rendered(content, redact.changed, not content.images and len(content.text) <= _MAX_CACHED_CHARS)

    def _plain(self, cell: Any, generated: bool) -> tuple[Content, str] | None:
        """For a cell that needs no decoding: its content if nothing is to be redacted, and the text to search."""
        value, before, after = cell, "", tuple[str, ...]()
        if type(cell) is Tokens:
            if cell.sources is not None or (cell.written is not None and not cell.written.all()):
                return None
            value = self.decoder.without_end(cell.original) if type(cell.original) is str else cell.original
            before, after = cell.before[-CONTEXT_CHARS:], cell.after
        if (content := plain_content(value, generated)) is None or len(content.text) > MAX_WHOLE_CHARS:
            return None
        return content, "\n".join(
            [content.text + text[:CONTEXT_CHARS] for text in after]
        ) if after else before + content.text

    def _content(self, cell: Any, redact: CellRedactor, generated: bool) -> Content:
        if not isinstance(cell, Tokens):
            return content_of(cell, redact, generated)
        if cell.written is not None and not cell.written.all() and not _names_its_speakers(cell.original):
            return self._with_environment(cell, redact)
        if cell.original is not None:
            content = content_of(self._original(cell, redact), redact, generated)
            # A cut could leave half a secret, which no rule would match.
            if cell.sources is None or redact.changed or self._is_whole(cell):
                return content
        return content_of(self.decoder.without_end(self._decoded(cell, redact)), redact)

    def _original(self, cell: Tokens, redact: CellRedactor) -> Any:
        """With no prompt column, TRL splits a pair where its sides part, which may be within a secret."""
        if not isinstance(cell.original, str):
            return cell.original
        text = self.decoder.without_end(cell.original)
        safe = [redact.between(cell.before, text, after) for after in cell.after or [""]]
        return next((one for one in safe if one != text), text)

    def _is_whole(self, cell: Tokens) -> bool:
        """Whether all the original's text is in the sequence. Templates may move spaces."""
        assert cell.sequence is not None
        decoded = "".join(self.decoder.text(cell.sequence).split())
        return all("".join(text.split()) in decoded for text in texts_in(cell.original))

    def _decoded(self, cell: Tokens, redact: CellRedactor) -> str:
        """A secret may lie across the end of the prompt, or across the trainer's cut, where no rule would match it."""
        text = self.decoder.text(cell.ids)
        if cell.sequence is None:
            return text
        sequence = self.decoder.text(cell.sequence)
        if (start := 0 if sequence.startswith(text) else sequence.rfind(text)) < 0:  # it has gaps
            sequence, start = text, 0
        after = sequence[start + len(text) :] + redact.cut_off(sequence, cell.sources)
        return redact.between(sequence[:start], text, after)

    def _with_environment(self, cell: Tokens, redact: CellRedactor) -> Content:
        """A completion in which only a mask tells the model's tokens from the environment's."""
        assert cell.written is not None
        runs = groupby(zip(cell.written.tolist(), cell.ids.tolist(), strict=True), key=lambda token: token[0])
        parts = [(by_model, self.decoder.text([token for _, token in run], special=False)) for by_model, run in runs]
        whole = redact("".join(text for _, text in parts))
        safe = [(by_model, redact(text)) for by_model, text in parts] if redact.changed else parts
        if "".join(text for _, text in safe) != whole:  # what was removed lay across two parts
            return Content(whole)
        if is_chat(cell.original):
            chat = [{"role": "assistant" if by_model else "environment", "content": text} for by_model, text in safe]
            return content_of(chat, str, generated=True)
        ends = np.cumsum([0, *(len(text) for _, text in safe)]).tolist()
        spans = tuple((ends[n], ends[n + 1]) for n, (by_model, _) in enumerate(safe) if not by_model)
        return Content(whole, environment=spans)

    def _table_rows(self, chosen: Chosen, redactor: Redactor) -> list[Row]:
        rows, indices, candidates = chosen
        columns = {name: self.cells(rows, key, indices, redactor) for name, key in rows.table_names().items()}
        views = {
            name: self._views(rows, name, indices, columns[name], redactor)
            for source, name in rows.columns
            if source == SCORES and self.decoder.tokenizer is not None
        }
        known = {"prompt_id": PROMPT_ID, "example_suffix": EXAMPLE_SUFFIX}
        origins = {name: read_cells(rows.columns[key], indices) for name, key in known.items() if key in rows.columns}
        made = []
        for n, candidate in enumerate(map(Candidate._make, candidates.tolist())):
            cells = {name: column[n] for name, column in columns.items()}
            texts: dict[str, Any] = {name: cell.content for name, cell in cells.items() if type(cell) is Rendered}
            if not all(texts.values()):
                continue
            if not math.isnan(candidate.kl):
                cells.setdefault("kl", candidate.kl)
            # JSON has no NaN or inf. Only for those is x - x not 0.
            cells = {name: None if type(x) is float and x - x != 0 else x for name, x in cells.items()}
            cells |= {name: cut(content.marked(), self._max_chars) for name, content in texts.items()}
            if shown := {name: column[n] for name, column in views.items() if column[n] is not None}:
                cells["tokens"] = shown
            images = {digest: jpeg for content in texts.values() for digest, jpeg in content.images.items()}
            origin = {"step": rows.step} | {name: column[n] for name, column in origins.items()}
            made.append(Row(candidate, rows.ids[indices[n]], cells, origin, list(images.values())))
        return made

    def _views(
        self, rows: Rows, name: str, indices: Indices, rendered: Sequence[Any], redactor: Redactor
    ) -> list[ScoredTokens | None]:
        """A cell that redaction changes gets none: its tokens would spell out what was taken away."""
        cells, scores = (read_cells(rows.columns[source, name], indices) for source in (BUILT_IN, SCORES))
        views: list[ScoredTokens | None] = [None] * len(indices)
        for n, cell in enumerate(cells):
            if type(cell) is Tokens and type(scores[n]) is dict and scores[n] and not rendered[n].was_redacted:
                try:
                    views[n] = scored_tokens(cell, scores[n]) if self._is_clean(cell, redactor) else None
                except Exception as error:
                    self._withhold(error)
        return views

    def _is_clean(self, cell: Tokens, redactor: Redactor) -> bool:
        whole = cell.ids if cell.sequence is None else cell.sequence
        if cell.sources is None and self._redact is None and redactor.leaves_alone([self.decoder.text(whole)]):
            return True
        redact = CellRedactor(redactor)
        redact(self._decoded(cell, redact))
        return not redact.changed

    def _withhold(self, error: Exception) -> None:
        # The error's own text could quote what was to be redacted.
        message = f"redacting or decoding a sample raised {type(error).__name__}; the text of such rows is withheld."
        with suppress(Warning):  # warnings may be errors, and the numbers can still be kept
            self._notices.warn("render", message)


def is_number(cell: Any) -> bool:
    return type(cell) in NUMBER_TYPES or (getattr(cell, "ndim", None) == 0 and type(cell.tolist()) in NUMBER_TYPES)


def as_number(cell: Any) -> Any:
    return cell if type(cell) in NUMBER_TYPES else cell.tolist()


def _names_its_speakers(completion: Any) -> bool:
    return is_chat(completion) and any(message["role"] != "assistant" for message in completion)
