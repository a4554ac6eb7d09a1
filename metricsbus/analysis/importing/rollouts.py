"""Checks each row of the files, and turns it into a ``FileRow``."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from metricsbus.analysis.importing.files import Row, is_untyped, number_in_name, read_rows
from metricsbus.analysis.importing.forms import VERL_UID, FileRow, Form, is_from_dataset
from metricsbus.analysis.text import excerpt
from metricsbus.text.content import is_chat

_INTEGER = re.compile("[-+]?(0|[1-9][0-9]{0,17})")
_FLOAT = re.compile(r"[-+]?([0-9]*\.[0-9]+(e[-+]?[0-9]+)?|[0-9]e[-+][0-9]+|nan|inf)", re.IGNORECASE)
#: A decimal comma, unless it may as well separate thousands, as in 1,250.
_DECIMAL_COMMA = re.compile("(?!-?[1-9][0-9]{0,2},[0-9]{3}$)-?[0-9]+,[0-9]+")
#: One of the parts that ``datasets`` cuts a table into.
_SHARD = re.compile(r"-[0-9]+-of-[0-9]+")


def read_rollouts(form: Form, files: Sequence[Path]) -> Iterator[tuple[Path, FileRow]]:
    homes: dict[int, Path] = {}
    has_steps = form.step is not None or form.steps_in_names
    for file in files:
        fallback = number_in_name(file) if form.steps_in_names else None
        for place, row in read_rows(file):
            where = f"{file}, {place}"
            prompt, completion = _texts(form, row, where, is_untyped(file))
            if is_untyped(file):
                row = {name: cell if is_from_dataset(name) else _typed(cell) for name, cell in row.items()}
            step = _step(row.pop(form.step or "", fallback), where) if has_steps else 0
            if has_steps and homes.setdefault(step, file) != file and not _SHARD.search(file.stem):
                raise ValueError(f"step {step} is in both {homes[step]} and {file}; import one run at a time.")
            cells = {name: cell for name, cell in row.items() if name not in form.dropped}
            yield file, FileRow(where, step, prompt, completion, *_group(form, row, where), cells)


def _texts(form: Form, row: Row, where: str, untyped: bool) -> tuple[Any, Any]:
    """Takes the prompt and the completion out of the row."""
    found: dict[str, Any] = {}
    for name in dict.fromkeys((form.prompt, form.completion)):
        if name not in row:
            raise ValueError(f"{where} has no column {name!r}. It has: {excerpt(', '.join(row), 200)}.")
        value = _chat_in(row.pop(name) or "") if untyped else row.pop(name)
        if value is None and name != form.prompt:  # a rollout that failed
            value = ""
        if not isinstance(value, str | list):
            raise ValueError(f"{where}: {name!r} must be text or a chat, not {excerpt(repr(value), 40)}.")
        found[name] = list(map(_with_calls, value)) if isinstance(value, list) and is_chat(value) else value
    prompt, completion = found[form.prompt], found[form.completion]
    if form.prompt != form.completion:
        return prompt, completion
    if not is_chat(prompt):
        raise ValueError(f"{where}: {form.prompt!r} holds both the prompt and the completion, so it must be a chat.")
    first = next((index for index, turn in enumerate(prompt) if turn["role"] == "assistant"), len(prompt))
    return prompt[:first] or "", prompt[first:] or ""


def _with_calls(message: dict[str, Any]) -> dict[str, Any]:
    """verifiers saves each tool call as JSON text."""
    with suppress(ValueError):
        if calls := message.get("tool_calls"):
            return message | {"tool_calls": [json.loads(call) if isinstance(call, str) else call for call in calls]}
    return message


def _chat_in(cell: str) -> Any:
    """A CSV holds a chat as JSON, or as pandas prints a list."""
    for parse in (json.loads, ast.literal_eval) if cell.startswith("[{") else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if is_chat(value := parse(cell)):
                return value
    return cell


def _typed(cell: str | None) -> Any:
    text = (cell or "").strip()
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text) or _DECIMAL_COMMA.fullmatch(text):
        return float(text.replace(",", "."))
    return {"": None, "true": True, "false": False}.get(text.lower(), cell)


def _step(value: Any, where: str) -> int:
    if value is None:
        raise ValueError(f"{where} has no step.")
    step = _typed(value) if isinstance(value, str) else value
    if type(step) not in (int, float) or not 0 <= step < 2**53 or step != int(step):
        raise ValueError(f"{where}: the step must be a whole number from 0 up, not {excerpt(repr(value), 40)}.")
    return int(step)


def _group(form: Form, row: Row, where: str) -> tuple[str | None, tuple[str, int] | None]:
    if form.group is None:
        return None, None
    if (value := row.get(form.group)) is None:
        raise ValueError(f"{where} has no {form.group!r}, which names its group.")
    if form.program == "verl" and (uid := VERL_UID.fullmatch(str(value))):
        return uid[1], (uid[2], int(uid[3]))
    return ascii(value), None
