"""Short hashes that tell whether two runs had the same reward function, or the same dataset. Neither ever raises."""

import ast
import functools
import hashlib
import inspect
import json
import re
import sys
import sysconfig
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from metricsbus.text.credentials import names_a_credential

#: A dataset of up to ``_BLOCKS * _BLOCK_ROWS`` rows is read whole; of a longer one, that many evenly spaced blocks.
_BLOCKS, _BLOCK_ROWS = 64, 64
#: No further block is read after this much.
_MAX_BYTES = 32 * 2**20
#: Columns that a trainer derives with its tokenizer or its reference model.
_DERIVED = re.compile(r"(.+_)?(input|prompt|chosen|rejected|completion|position|token_type)_ids|.+_masks?|ref_.*logps")
_CONSTANTS = (bool, int, float, str, bytes, type(None))


def _hash(parts: Iterable[bytes]) -> str:
    return hashlib.blake2b(b"\0".join(parts), digest_size=8).hexdigest()


def dataset_fingerprint(dataset: Any) -> str | None:
    """A hash of the number of rows and their content. In a dataset that is read whole, their order does not count.

    None for a stream or a class of the user's: reading one may download data, use it up, or draw random numbers.
    """
    try:
        if _is_arrow(dataset):
            names = [name for name in dataset.column_names if not _DERIVED.fullmatch(name)] or dataset.column_names
            # This format skips the user's transform, and leaves pictures undecoded.
            dataset = dataset.with_format("arrow", columns=names)
        elif type(dataset) not in (list, tuple):
            return None
        hashes, size = [], 0
        for start in range(0, len(dataset), max(_BLOCK_ROWS, -(-len(dataset) // _BLOCKS))):
            block = dataset[start : start + _BLOCK_ROWS]
            for row in block if isinstance(block, list | tuple) else block.to_pylist():
                data = json.dumps(row, default=_plain, sort_keys=True).encode()
                hashes.append(_hash([data]).encode())
                size += len(data)
            if size > _MAX_BYTES:
                break
        return _hash([b"%d" % len(dataset), *sorted(hashes)])
    except Exception:  # rows may hold anything
        return None


def _is_arrow(dataset: Any) -> bool:
    return "datasets" in sys.modules and isinstance(dataset, sys.modules["datasets"].Dataset)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytes):
        return value.hex()
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def code_fingerprint(function: Any) -> str | None:
    """A hash of a function, the constants that it uses, and the user's helpers that it calls; of a model, its name.

    Comments, docstrings and layout do not count.
    """
    try:
        if (name := getattr(getattr(function, "config", None), "name_or_path", None)) is not None:
            return _hash([name.encode()])
        return _hash(part.encode(errors="backslashreplace") for part in _callable_parts(function, set()))
    except Exception:  # a callable may be anything
        return None


def _callable_parts(function: Any, visited: set[int]) -> Iterator[str]:
    if id(function) in visited:
        return
    visited.add(id(function))
    if isinstance(function, functools.partial):
        yield from _callable_parts(function.func, visited)
        yield from _value_parts({str(n): x for n, x in enumerate(function.args)} | function.keywords, visited)
    elif isinstance(function, FunctionType):
        yield _source(function)
        values = {name: function.__globals__[name] for name in _names(function.__code__) & function.__globals__.keys()}
        values |= {**inspect.getclosurevars(function).nonlocals, **(function.__kwdefaults__ or {})}
        yield from _value_parts(values | {str(n): x for n, x in enumerate(function.__defaults__ or ())}, visited)
    elif hasattr(function, "__wrapped__"):
        yield from _callable_parts(function.__wrapped__, visited)
    else:
        owner = getattr(function, "__self__", function)
        method = getattr(function, "__func__", type(function).__call__)
        if not isinstance(method, FunctionType):
            yield getattr(function, "__qualname__", type(function).__qualname__)
            return
        yield from _method_parts(method, owner, visited)


def _method_parts(method: FunctionType, owner: Any, visited: set[int]) -> Iterator[str]:
    """With the attributes and the other methods that it uses."""
    yield from _callable_parts(method, visited)
    for name in sorted(_names(method.__code__)):
        value = inspect.getattr_static(owner, name, None)
        if _is_users_function(value) and isinstance(value, FunctionType) and id(value) not in visited:
            yield from _method_parts(value, owner, visited)
        elif value is not None:
            yield from _value_parts({name: value}, visited)


def _value_parts(values: Mapping[str, Any], visited: set[int]) -> Iterator[str]:
    """Lists, dicts and other objects are passed over: they may be state, such as a cache or a client."""
    for name, value in sorted(values.items()):
        if _is_constant(value):
            if not (isinstance(value, str) and names_a_credential(name)):
                yield f"{name}={value!r}"
        elif isinstance(value, re.Pattern):
            yield f"{name}={value.pattern!r},{value.flags}"
        elif isinstance(value, functools.partial) or _is_users_function(value):
            yield from _callable_parts(value, visited)


def _is_constant(value: Any) -> bool:
    return type(value) in _CONSTANTS or (type(value) is tuple and all(map(_is_constant, value)))


def _is_users_function(value: Any) -> bool:
    function = inspect.getattr_static(value, "__wrapped__", value)
    if not isinstance(function, FunctionType):
        return False
    path = function.__code__.co_filename
    return "-packages" not in path and not path.startswith((sysconfig.get_path("stdlib"), "<frozen"))


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _source(function: FunctionType) -> str:
    """Its body, which unlike bytecode is the same in every Python. A lambda has no source apart from its line's."""
    code = function.__code__
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return _bytecode(code)
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) or node.name != code.co_name:
        return _bytecode(code)
    return "\n".join(map(ast.unparse, node.body[1:] if ast.get_docstring(node) else node.body))


def _bytecode(value: Any) -> str:
    if isinstance(value, CodeType):
        return repr((value.co_code, value.co_names, [_bytecode(constant) for constant in value.co_consts]))
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)
