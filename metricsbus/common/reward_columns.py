"""Finds the dataset columns that a reward function names.

It reads bytecode, since a lambda, or a function typed at a prompt, has no source that can be found reliably.
"""

import dis
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

#: What trainers pass to a reward function besides the dataset's columns.
_TRAINER_ARGUMENTS = frozenset(
    {"prompt", "prompts", "completion", "completions", "completion_ids"}
    | {"trainer_state", "log_extra", "log_metric", "environments"}
)
_MAX_WRAPPERS = 12
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_STACK_EFFECTS = {"LOAD_FAST": 1, "STORE_FAST": -1}
_UNKNOWN = object()


def named_columns(function: Any) -> tuple[str, ...]:
    """The names under which ``function`` asks for columns. A dataset need not have them all.

    ``def f(completions, answer, **kwargs)`` names ``answer``, and also ``level`` if it reads ``kwargs["level"]`` or
    ``kwargs.get("level")``. So does a partial or a wrapper of ``f``, or an object that is called like it.
    """
    names: dict[str, None] = {}
    with suppress(Exception):  # code that cannot be read must not stop training; the names found so far stand
        for name in _names(function, (), {}, ()):
            names[name] = None
    return tuple(name for name in names if name not in _TRAINER_ARGUMENTS)


def uses_kwargs(function: Any) -> bool:
    """Whether it does anything with its ``**kwargs``, and so may read columns that it does not name."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or (kwargs := inspect.getargs(code).varkw) is None:
        return False
    loads = [one for block in _blocks(code, kwargs) for one in block if one.opname.startswith(_VARIABLE_LOADS)]
    return any(load.argval == kwargs for load in loads)


def _names(function: Any, args: tuple[Any, ...], keywords: Mapping[str, Any], outer: tuple[int, ...]) -> Iterator[str]:
    """``args`` and ``keywords`` are bound already. ``outer`` has the ids of the callables that led here."""
    if id(function) in outer or len(outer) > _MAX_WRAPPERS or not callable(function) or isinstance(function, type):
        return
    outer = (*outer, id(function))
    if isinstance(function, partial):
        yield from _names(function.func, (*function.args, *args), {**function.keywords, **keywords}, outer)
    elif isinstance(function, MethodType):
        yield from _names(function.__func__, (function.__self__, *args), keywords, outer)
    elif isinstance(function, FunctionType):
        yield from _names_in_function(function, args, keywords, outer)
    elif not hasattr(function, "named_parameters"):  # a trainer gives a torch module no columns
        call = inspect.getattr_static(type(function), "__call__", None)
        if isinstance(call, FunctionType):
            yield from _names(MethodType(call, function), args, keywords, outer)
    if not isinstance(function, MethodType):
        yield from _names(_attribute(function, "__wrapped__"), args, keywords, outer)


def _names_in_function(
    function: FunctionType, args: tuple[Any, ...], keywords: Mapping[str, Any], outer: tuple[int, ...]
) -> Iterator[str]:
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    yield from code.co_varnames[max(len(args[: code.co_argcount]), code.co_posonlyargcount) : code.co_argcount]
    yield from code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    kwargs = inspect.getargs(code).varkw
    if kwargs is None:
        return
    # A local variable hides the global of its name, and its value is unknown.
    variables = function.__globals__ | dict.fromkeys((*code.co_varnames, *code.co_cellvars), _UNKNOWN)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            variables[name] = _UNKNOWN
    variables.update(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    variables.update({**(function.__kwdefaults__ or {}), **keywords})
    variables.update(zip(positional, args, strict=False))

    blocks = list(_blocks(code, kwargs))
    for block in blocks:
        for index, instruction in enumerate(block):
            if not (instruction.opname.startswith(_VARIABLE_LOADS) and instruction.argval == kwargs):
                continue
            following = block[index + 1]
            if following.opname == "DICT_MERGE":  # as in f(**kwargs)
                callee = _value_at(block, _start_of_call(block, index), variables)[0]
                for one in _listed_functions(blocks, variables) if callee is _UNKNOWN else [callee]:
                    yield from _names(one, (), keywords, outer)
            elif following.opname in _ATTRIBUTE_LOADS and following.argval in ("get", "pop"):
                if isinstance(key := _value_at(block, index + 2, variables)[0], str):
                    yield key
            else:
                key, end = _value_at(block, index + 1, variables)
                if isinstance(key, str) and (block[end].opname == "BINARY_SUBSCR" or block[end].argrepr == "[]"):
                    yield key


def _blocks(code: CodeType, variable: str) -> Iterator[list[dis.Instruction]]:
    """The instructions of a function, and of the comprehensions and inner functions that share its ``variable``."""
    instructions = []
    for one in dis.get_instructions(code):
        # From Python 3.13 on, one instruction may load two variables.
        if one.opname.count("LOAD_FAST") == 2:
            instructions += [one._replace(opname="LOAD_FAST", argval=name) for name in one.argval]
        elif one.opname == "STORE_FAST_LOAD_FAST":
            store, load = one._replace(opname="STORE_FAST"), one._replace(opname="LOAD_FAST", argval=one.argval[1])
            instructions += [store, load]
        elif one.opname != "EXTENDED_ARG":
            instructions.append(one)
    yield instructions
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and variable in constant.co_freevars:
            yield from _blocks(constant, variable)


def _value_at(block: Sequence[dis.Instruction], index: int, variables: Mapping[str, Any]) -> tuple[Any, int]:
    """The value of the constant, the variable or the ``a.b.c`` that starts at ``index``, and where that ends."""
    while block[index].opname == "PUSH_NULL":
        index += 1
    first, value = block[index], _UNKNOWN
    if first.opname == "LOAD_CONST":
        value = first.argval
    elif first.opname.startswith(_VARIABLE_LOADS):
        value = variables.get(first.argval, _UNKNOWN)
    while value is not _UNKNOWN and block[index + 1].opname in _ATTRIBUTE_LOADS:
        index += 1
        value = _attribute(value, block[index].argval)
    return value, index + 1


def _attribute(owner: Any, name: str) -> Any:
    """It runs no property of the user's."""
    value = inspect.getattr_static(owner, name, _UNKNOWN)
    is_method = isinstance(value, FunctionType) and value is inspect.getattr_static(type(owner), name, None)
    if is_method or isinstance(value, staticmethod | classmethod) or inspect.ismemberdescriptor(value):
        return getattr(owner, name, _UNKNOWN)
    return value


def _start_of_call(block: Sequence[dis.Instruction], inside: int) -> int:
    """Where the call starts that has the instruction ``inside`` among its arguments."""
    index = next((n for n in range(inside, len(block)) if block[n].opname == "CALL_FUNCTION_EX"), 0)
    pushed = 0
    # A whole expression leaves one value on the stack.
    while index > 0:
        one = block[index]
        pushed += _STACK_EFFECTS.get(one.opname) or dis.stack_effect(one.opcode, one.arg, jump=False)
        if pushed >= 1:
            break
        index -= 1
    return index


def _listed_functions(blocks: Sequence[Sequence[dis.Instruction]], variables: Mapping[str, Any]) -> Iterator[Any]:
    """What a loop variable may stand for, as in ``for f, weight in self.parts: f(**kwargs)``."""
    for block in blocks:
        for index, instruction in enumerate(block):
            if instruction.opname.startswith(_VARIABLE_LOADS):
                value = variables.get(instruction.argval, _UNKNOWN)
                yield from _items(value)
                while block[index + 1].opname in _ATTRIBUTE_LOADS and value is not _UNKNOWN:
                    index += 1
                    yield from _items(value := _attribute(value, block[index].argval))


def _items(value: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict) and depth < 2:
        for item in value.values() if isinstance(value, dict) else value:
            yield from [item] if callable(item) else _items(item, depth + 1)
