"""What a text cell holds: plain text, a chat or other data, with its images and who wrote which part."""

import hashlib
import io
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

#: The longer side of a stored image, in pixels.
THUMBNAIL_SIDE = 256
_MAX_DEPTH = 16
_MEDIA = ("image", "image_url", "video", "audio")
#: The fields that a chat's media block may have besides its type. With any other, a dict is just data.
_MEDIA_FIELDS = {"type", "url", "path", "text", *_MEDIA}
_REASONING = ("reasoning_content", "thinking")
_PLAIN_FIELDS = {"role", "content"}
_SORTED_JSON = json.JSONEncoder(sort_keys=True)

Span = tuple[int, int]


@dataclass(frozen=True)
class Content:
    """One cell, whole and redacted."""

    #: Text as it is, a chat as a conversation, and anything else as JSON.
    text: str
    #: Set for a chat. A picture in it is ``{"type": "image", "hash": ...}``.
    messages: list[dict[str, Any]] | None = None
    #: The ranges of ``text``, in a completion, that a tool or an environment wrote rather than the model.
    environment: tuple[Span, ...] = ()
    #: JPEG thumbnails by hash.
    images: Mapping[str, bytes] = field(default_factory=dict)
    #: Whether ``text`` is the JSON of a list or a dict, and not a string that happens to look like one.
    is_json: bool = field(default=False, compare=False)

    def marked(self) -> str:
        """The text for a table. A chat names its speakers already, so only plain text needs marks."""
        if self.messages is not None or not self.environment:
            return self.text
        parts, end = [], 0
        for start, stop in self.environment:
            parts += [self.text[end:start], "[environment: ", self.text[start:stop], "]"]
            end = stop
        return "".join([*parts, self.text[end:]])


def content_of(value: Any, redact: Callable[[str], str], generated: bool = False) -> Content:
    """Any value as a cell. In ``generated`` content, the turns that are not the assistant's are the environment's."""
    if isinstance(value, str):
        return Content(redact(str.__str__(value)))
    images: dict[str, bytes] = {}
    data = _json_data(value, redact, images)
    if _is_picture(data):
        return Content(redact(_block_text(data)), images=images)
    if not is_chat(data):
        return Content(redact(_json(data)), images=images, is_json=True)
    turns = [_turn_text(message) for message in data]
    whole = "\n".join(turns)
    # A rule may look across fields, as at "user: ...". Then the messages would still hold what it removes.
    if (safe := redact(whole)) != whole:
        return Content(safe, images=images)
    spans, start = [], 0
    for message, turn in zip(data, turns, strict=True):
        if generated and message["role"] != "assistant":
            spans.append((start, start + len(turn)))
        start += len(turn) + 1
    return Content(whole, data, tuple(spans), images)


def is_plain_chat(value: Any) -> bool:
    """Whether it is a chat of nothing but roles and text, as most are. Those take a short path everywhere."""
    if type(value) is not list or not value:
        return False
    for turn in value:
        if type(turn) is not dict or {*turn} != _PLAIN_FIELDS or {type(turn["role"]), type(turn["content"])} != {str}:
            return False
    return True


def plain_content(value: Any, generated: bool = False) -> Content | None:
    """What ``content_of`` gives if there is nothing to redact. None unless the value is text or a plain chat."""
    if type(value) is str:
        return Content(value)
    if not is_plain_chat(value) or (generated and {turn["role"] for turn in value} != {"assistant"}):
        return None
    return Content("\n".join([f"{turn['role']}: {turn['content']}" for turn in value]), list(map(dict, value)))


def prompt_id(prompt: Any, images: Any = None) -> str:
    """A hash of the prompt's content and its pictures, before redaction. It is the same in every run."""
    if images is not None and (images := _listed(images)):
        prompt = [prompt, *images]
    if not isinstance(prompt, str):
        prompt = _SORTED_JSON.encode(prompt if is_plain_chat(prompt) else _without_nones(_json_data(prompt, str, None)))
    return hashlib.blake2b(prompt.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def task_id(row: Mapping[str, Any]) -> str:
    """The ``prompt_id`` of a dataset's whole row, for a task that its prompt alone does not tell from others."""
    return prompt_id({"task": row})


def with_images(prompt: Any, images: Any) -> Any:
    """The prompt as a chat that holds its dataset row's pictures: at its placeholders, or else before its text."""
    waiting = _listed(images)
    if not waiting or not (isinstance(prompt, str) or is_chat(prompt)):
        return prompt

    def filled(block: Any) -> Any:
        is_placeholder = _is_media(block) and block["type"] == "image" and block.get("image") is None
        return {"type": "image", "image": waiting.pop(0)} if is_placeholder and waiting else block

    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    chat: list[dict[str, Any]] = [dict(turn) for turn in turns]
    for turn in chat:
        if isinstance(turn.get("content"), list):
            turn["content"] = [filled(block) for block in turn["content"]]
    if waiting:
        turn = next((turn for turn in chat if turn["role"] == "user"), chat[0])
        turn["content"] = [*({"type": "image", "image": image} for image in waiting), *_listed(turn.get("content"))]
    return chat


def _listed(value: Any) -> list[Any]:
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if item is not None]


def is_chat(value: Any) -> bool:
    def is_message(item: Any) -> bool:
        if not (isinstance(item, Mapping) and isinstance(item.get("role"), str)):
            return False
        has_body = any(name in item for name in ("content", "tool_calls", *_REASONING))
        return has_body and isinstance(item.get("tool_calls") or [], list)

    return isinstance(value, list | tuple) and len(value) > 0 and all(map(is_message, value))


@dataclass(frozen=True)
class ToolCall:
    name: str
    failed: bool


def tool_calls(messages: Sequence[Mapping[str, Any]]) -> list[ToolCall]:
    """A chat's calls in order. A result answers the call with its id, or else the earliest open call of its tool."""
    names: list[str] = []
    waiting: dict[int, Any] = {}
    failed: set[int] = set()
    for message in messages:
        if message["role"] == "assistant":
            waiting.clear()
        for call in message.get("tool_calls") or ():
            waiting[len(names)] = call.get("id") if isinstance(call, Mapping) else None
            names.append(str(_function(call).get("name")))
        if message["role"] == "tool" and waiting:
            by_id = [n for n, given in waiting.items() if given is not None and given == message.get("tool_call_id")]
            by_name = [n for n in waiting if names[n] == message.get("name")]
            answered = (by_id or by_name or list(waiting))[0]
            del waiting[answered]
            if is_tool_error(message):
                failed.add(answered)
    return [ToolCall(name, number in failed) for number, name in enumerate(names)]


def is_tool_error(message: Mapping[str, Any]) -> bool:
    """Whether a tool's result is ``{"error": ...}``, as TRL writes a failure, or starts with ``Error``."""
    result = message.get("content")
    if isinstance(result, Mapping):
        return bool(result.get("error"))
    return isinstance(result, str) and result.startswith(("Error", "{'error': '", "{'error': \"", '{"error": "'))


def calls_in(completion: Any) -> list[ToolCall]:
    return (
        []
        if type(completion) is str or is_plain_chat(completion) or not is_chat(completion)
        else tool_calls(completion)
    )


def count_turns(completion: Any) -> int:
    """The assistant's. Plain text is one turn."""
    if type(completion) is str or not (is_plain_chat(completion) or is_chat(completion)):
        return 1
    return [message["role"] for message in completion].count("assistant")


def conversation_counts(completion: Any) -> dict[str, int]:
    """The columns ``turns``, ``tool_calls`` and ``tool_errors``."""
    calls = calls_in(completion)
    return {"turns": count_turns(completion), "tool_calls": len(calls), "tool_errors": sum(c.failed for c in calls)}


def cut(text: str, limit: int) -> str:
    """Keep both ends: a prompt's question and a completion's answer come last."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[: limit - half]} [... {len(text) - limit:,} characters cut ...] {text[len(text) - half :]}"


def _json_data(value: Any, redact: Callable[[str], str], images: dict[str, bytes] | None, depth: int = 0) -> Any:
    """The value in JSON's types, with each string redacted. Thumbnails are added to ``images``."""
    if isinstance(value, str):
        return redact(str.__str__(value))
    if value is None or type(value) in (bool, int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if depth > _MAX_DEPTH:
        return "..."
    if hasattr(value, "getpixel"):
        return _picture(value, images)
    if isinstance(value, Mapping):
        if value.keys() == {"bytes", "path"}:  # an image that `datasets` has not decoded
            return {"type": "image"}
        if "content" in value and "role" in value and isinstance(value["content"], list):
            value = {**value, "content": [_without_payload(block) for block in value["content"]]}
        return {redact(str(key)): _json_data(item, redact, images, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_data(item, redact, images, depth + 1) for item in value]
    if hasattr(value, "tolist") and hasattr(value, "shape"):
        if len(value.shape) > 1:
            return f"[array {'x'.join(map(str, value.shape))}]"
        return _json_data(value.tolist(), redact, images, depth + 1)
    return f"[{len(value)} bytes]" if isinstance(value, bytes) else redact(str(value))


def _is_media(block: Any) -> bool:
    if not (isinstance(block, Mapping) and isinstance(block.get("type"), str) and block["type"] in _MEDIA):
        return False
    return all(name in _MEDIA_FIELDS or item is None for name, item in block.items()) and not block.get("text")


def _without_payload(block: Any) -> Any:
    """A media block as its picture, or else as its type alone: a data URL can be megabytes long."""
    if not _is_media(block):
        return block
    return block["image"] if hasattr(block.get("image"), "getpixel") else {"type": block["type"].removesuffix("_url")}


def _picture(image: Any, images: dict[str, bytes] | None) -> dict[str, Any]:
    # In a GIF or a small PNG, the pixels are only indices into a palette.
    pixels = image.tobytes() + bytes(image.getpalette() or ())
    name = hashlib.blake2b(repr(image.size).encode() + pixels, digest_size=16).hexdigest()
    if images is not None and name not in images:
        small, encoded = image.convert("RGB"), io.BytesIO()
        small.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        small.save(encoded, "JPEG", quality=85)
        images[name] = encoded.getvalue()
    return {"type": "image", "hash": name, "width": image.width, "height": image.height}


def _is_picture(block: Any) -> bool:
    return isinstance(block, dict) and block.keys() == {"type", "hash", "width", "height"}


def _without_nones(data: Any) -> Any:
    """Arrow gives each message the fields of all the others in its dataset, as None."""
    if isinstance(data, dict):
        return {key: _without_nones(item) for key, item in data.items() if item is not None}
    return [_without_nones(item) for item in data] if isinstance(data, list) else data


def _json(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False)


def _function(call: Any) -> Mapping[str, Any]:
    if not isinstance(call, Mapping):
        return {"name": call}
    return call["function"] if isinstance(call.get("function"), Mapping) else call


def _block_text(block: Any) -> str:
    if isinstance(block, str):
        return block
    if _is_picture(block):
        return f"[image {block['width']}x{block['height']}]"
    if _is_media(block):
        return f"[{block['type']}]"
    fields = _without_nones(block) if isinstance(block, dict) else {}
    is_text = fields.keys() == {"type", "text"} and fields["type"] == "text" and isinstance(fields["text"], str)
    return fields["text"] if is_text else _json(block)


def _turn_text(message: Mapping[str, Any]) -> str:
    lines = [f"[thinks] {message[name]}" for name in _REASONING if message.get(name)]
    content = message.get("content")
    blocks = content if isinstance(content, list) else [content]
    lines += [_block_text(block) for block in blocks if block is not None and block != ""]
    for function in map(_function, message.get("tool_calls") or ()):
        arguments = function.get("arguments") or ""
        lines.append(f"[calls {function.get('name')}({arguments if isinstance(arguments, str) else _json(arguments)})]")
    speaker = f"{message['role']} ({message['name']})" if message.get("name") else message["role"]
    return f"{speaker}: " + "\n".join(lines)
