"""A short name for what a function's time depends on besides its arguments: its code, and the card."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

_MOST_FUNCTIONS = 200
_FUNCTION_TYPES = (FunctionType, staticmethod, classmethod, type(functools.cache(len)))


def name(code: str, card: str, size: str | None) -> str:
    return hashlib.sha256(repr((code, card, size)).encode()).hexdigest()[:10]


def code_of(target: Callable[..., Any]) -> str:
    """It covers the functions of its file that this one names, but not comments or line numbers."""
    digest, found = hashlib.sha256(), [*_functions_in(target)]
    for function in found:
        digest.update(repr(_essence(function.__code__, function.__doc__)).encode(errors="replace"))
        for callee in _named_by(function):
            same_file = callee.__code__.co_filename == function.__code__.co_filename
            if same_file and callee not in found and len(found) < _MOST_FUNCTIONS:
                found.append(callee)
    return digest.hexdigest()


def _functions_in(target: Any) -> Iterator[FunctionType]:
    while isinstance(target, functools.partial):
        target = target.func
    if not inspect.isroutine(target) and type(target) not in _FUNCTION_TYPES:
        target = getattr(type(target), "forward", None) or type(target).__call__  # As torch's modules have.
    with contextlib.suppress(ValueError):  # Its wrappers form a loop.
        target = inspect.unwrap(target)
    if isinstance(target := getattr(target, "__func__", target), FunctionType):
        yield target


def _named_by(function: FunctionType) -> Iterator[FunctionType]:
    names = list(_names(function.__code__))
    values = [function.__globals__.get(name) for name in names]
    if isinstance(owner := function.__globals__.get(function.__qualname__.partition(".")[0]), type):
        values += [inspect.getattr_static(owner, name, None) for name in names]  # Its class's other methods.
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is empty.
            values.append(cell.cell_contents)
    for value in values:
        if type(value) in _FUNCTION_TYPES:
            yield from _functions_in(value)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _essence(value: object, doc: str | None = None) -> object:
    if isinstance(value, CodeType):
        constants = value.co_consts[1:] if doc is not None else value.co_consts
        return value.co_code, value.co_names, [_essence(constant) for constant in constants]
    # The order of a set changes with each process.
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value
