"""Hashes a function's code and its GPU, which affect its run time just as its arguments do.

The hash is stored with each call as `setup`. Durations are learned only from calls with the same hash.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from ..core.signature import unwrap_partials

_MAX_FUNCTIONS = 200
_FUNCTION_TYPES = (FunctionType, staticmethod, classmethod, type(functools.cache(len)))


def hash_setup(code: str, gpu_name: str, size: str | None) -> str:
    """Combine a code hash, a GPU name and a ZeroGPU `size` into one short hash."""
    return hashlib.sha256(repr((code, gpu_name, size)).encode()).hexdigest()[:10]


def hash_code(target: Callable[..., Any]) -> str:
    """Return a hash of the function's code, and of the functions in the same file that it refers to.

    Comments and line numbers do not affect the hash.
    """
    digest, found = hashlib.sha256(), [*_unwrap(target)]
    for function in found:
        digest.update(repr(_stable_form(function.__code__, function.__doc__)).encode(errors="replace"))
        for callee in _referenced_functions(function):
            same_file = callee.__code__.co_filename == function.__code__.co_filename
            if same_file and callee not in found and len(found) < _MAX_FUNCTIONS:
                found.append(callee)
    return digest.hexdigest()


def _unwrap(target: Any) -> Iterator[FunctionType]:
    """Yield the Python function behind a partial, wrapper, method or callable object, if there is one."""
    target = unwrap_partials(target)
    if not inspect.isroutine(target) and type(target) not in _FUNCTION_TYPES:
        target = getattr(type(target), "forward", None) or type(target).__call__  # For torch modules.
    with contextlib.suppress(ValueError):  # The `__wrapped__` attributes form a cycle.
        target = inspect.unwrap(target)
    if isinstance(target := getattr(target, "__func__", target), FunctionType):
        yield target


def _referenced_functions(function: FunctionType) -> Iterator[FunctionType]:
    """Yield the functions that this function refers to: globals, sibling methods and closure variables."""
    names = list(_referenced_names(function.__code__))
    values = [function.__globals__.get(name) for name in names]
    if isinstance(owner := function.__globals__.get(function.__qualname__.partition(".")[0]), type):
        values += [inspect.getattr_static(owner, name, None) for name in names]  # Methods of the same class.
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The closure variable has no value yet.
            values.append(cell.cell_contents)
    for value in values:
        if type(value) in _FUNCTION_TYPES:
            yield from _unwrap(value)


def _referenced_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _referenced_names(constant)


def _stable_form(value: object, doc: str | None = None) -> object:
    """Return the parts of a code object or constant to hash, in a form that is equal in every process."""
    if isinstance(value, CodeType):
        constants = value.co_consts[1:] if doc is not None else value.co_consts
        return value.co_code, value.co_names, [_stable_form(constant) for constant in constants]
    # The order of a set changes with each process.
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value
