"""A text cell as two strings: its text, and JSON for the rest, which points into the text rather than repeating it."""

import json
from contextlib import suppress
from typing import Any

import msgspec

from metricsbus.text.content import Content, is_plain_chat

#: A shorter string takes less room than a pointer to it.
_SHORTEST_POINTED_TO = 16


def storable(text: str) -> str:
    """Parquet holds only UTF-8, so a lone surrogate is spelled out as ``\\ud800``."""
    if text.isascii():
        return text
    spelled = text.encode(errors="backslashreplace").decode()
    return text if spelled == text else spelled


def pack(content: Content) -> tuple[str, str | None]:
    """The text and its structure. Plain text has none."""
    text = storable(content.text)
    if content.messages is None and not (content.environment or content.images or content.is_json):
        return text, None
    if text is content.text and not (content.environment or content.images) and (short := _plain_structure(content)):
        return text, short
    structure: dict[str, Any] = {}
    if content.messages is not None:
        pointers: list[tuple[list[str | int], int, int]] = []
        structure["messages"] = _without_text(content.messages, [], text, pointers)
        structure["pointers"] = pointers
    if content.environment and len(text) == len(content.text):
        structure["environment"] = content.environment
    elif content.environment:
        structure["environment"] = [[len(storable(content.text[:at])) for at in span] for span in content.environment]
    if content.is_json:
        structure["json"] = True
    if content.images:
        structure["images"] = list(content.images)
    return text, json.dumps(structure, ensure_ascii=False, separators=(",", ":")) if structure else None


def unpack(text: str, structure: str | None) -> tuple[Content, list[str]]:
    """The cell without its images, and their hashes."""
    fields = json.loads(structure or "{}")
    for path, start, stop in fields.get("pointers", ()):
        holder = fields["messages"]
        for part in path[:-1]:
            holder = holder[part]
        holder[path[-1]] = text[start:stop]
    spans = tuple((start, stop) for start, stop in fields.get("environment", ()))
    return Content(text, fields.get("messages"), spans, is_json="json" in fields), fields.get("images", [])


def value_of(text: str, structure: str | None) -> Any:
    """The string, chat, list or dict that a cell was made from. If redaction broke its shape, it is its text."""
    if structure is None:
        return text
    content, _ = unpack(text, structure)
    if content.is_json:
        with suppress(ValueError):
            return json.loads(text)
    return text if content.messages is None else content.messages


def _plain_structure(content: Content) -> str | None:
    """That of a chat whose text is just its ``role: content`` lines, so that no search is needed."""
    if content.messages is None or not is_plain_chat(content.messages):
        return None
    messages, pointers, stop = [], [], -1
    for number, turn in enumerate(content.messages):
        line, begin = f"{turn['role']}: {turn['content']}", stop + 1
        stop = begin + len(line)
        if content.text[begin:stop] != line:
            return None
        if is_long := (size := len(turn["content"])) >= _SHORTEST_POINTED_TO:
            pointers += [([number, "content"], stop - size, stop)]
        messages += [turn | {"content": None} if is_long else turn]
    return msgspec.json.encode({"messages": messages, "pointers": pointers}).decode()


def _without_text(
    value: Any, path: list[str | int], text: str, pointers: list[tuple[list[str | int], int, int]]
) -> Any:
    """``value`` with None in place of each string that ``text`` holds. Where those are is added to ``pointers``."""
    if isinstance(value, dict):
        named = ((storable(key), item) for key, item in value.items())
        return {key: _without_text(item, [*path, key], text, pointers) for key, item in named}
    if isinstance(value, list):
        return [_without_text(item, [*path, index], text, pointers) for index, item in enumerate(value)]
    if not isinstance(value, str):
        return value
    value = storable(value)
    if len(value) < _SHORTEST_POINTED_TO:
        return value
    # Turns come in order, but a turn's fields may not, so search from the last string of an earlier turn.
    earlier = next((start for where, start, _ in reversed(pointers) if where[0] != path[0]), 0)
    if (start := text.find(value, earlier)) < 0:
        return value
    pointers.append((path, start, start + len(value)))
    return None
