"""Works out what calls of Python's builtins and standard library do, where a rule needs to know."""

from __future__ import annotations

import datetime
import posixpath
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import environment
from .records import Call, Loop
from .values import (
    ANY_KEY,
    NONE,
    TRUE,
    UNKNOWN,
    Arguments,
    Collection,
    Constant,
    Library,
    Object,
    Partial,
    Value,
    any_item,
    any_value,
    collection,
    compute,
    constant,
    derive,
    join,
    known_items,
    truth,
)

if TYPE_CHECKING:
    from .statements import Executor

_PURE: dict[str, Callable[..., Any]] = {
    "int": int,
    "float": float,
    "str": str,
    "min": min,
    "max": max,
    "round": lambda number: round(number),
    "os.path.join": posixpath.join,
    "os.path.dirname": posixpath.dirname,
    "os.path.abspath": posixpath.normpath,
    "pathlib.Path": posixpath.join,
}
_STRING_METHODS = {"lower", "upper", "strip", "startswith", "endswith"}
_ADDING_METHODS = {"append", "add", "insert", "appendleft", "setdefault"}
_CHANGING_METHODS = {"extend", "update", "pop", "popleft", "popitem", "remove", "discard", "clear"}
_RUNNERS = {"submit": 0, "to_thread": 0, "run_in_threadpool": 0, "run_sync": 0, "run_in_executor": 1}
"""Maps each method that calls a function on a thread to the position of that function."""


def result_of(machine: Executor, call: Call) -> Value | None:
    """Return the result of a call, or None if it is not one that this module knows."""
    if isinstance(call.owner, Collection) and len(call.path) == 1:
        return _collection_method(machine, call.owner, call.method, call.arguments)
    if isinstance(call.owner, Constant) and len(call.path) == 1 and call.method in _STRING_METHODS:
        return compute(getattr(str, call.method), call.owner, *call.arguments.positional)
    if call.name in _PURE and not call.arguments.keywords and call.arguments.rest is None:
        return compute(_PURE[call.name], *call.arguments.positional)
    if call.name.startswith("threading.Event().") and isinstance(call.owner, Object):
        return _event_method(machine, call.owner, call.method)
    if call.name.startswith("argparse.") and isinstance(call.owner, Object):
        return _argparse_method(machine, call.owner, call)
    name, arguments = call.name, call.arguments
    return (
        _look_up_by_name(machine, name, arguments)
        or _wrap_or_convert(name, arguments)
        or _new_collection(name, arguments)
        or _callback(machine, call)
    )


def _look_up_by_name(machine: Executor, name: str, arguments: Arguments) -> Value | None:
    match name, arguments.positional:
        case "os.getenv" | "os.environ.get", (key, *_):
            return environment.variable(key, arguments.get(1, "default"))
        case "importlib.import_module" | "importlib.util.find_spec", (Constant("spaces"),):
            return machine.import_module("spaces")[-1] if name.endswith("module") else TRUE
        case "getattr", (owner, Constant(str(attribute)), *_):
            return machine.get_attribute(owner, attribute)
        case "setattr", (owner, Constant(str(attribute)), value):
            machine.set_attribute(owner, attribute, value, attribute)
            return NONE
        case "hasattr", (owner, Constant(str(attribute))):
            is_there = owner == Library("spaces") or (isinstance(owner, Object) and attribute in owner.slots)
            return TRUE if is_there else derive(owner)
    return None


def _wrap_or_convert(name: str, arguments: Arguments) -> Value | None:
    match name, arguments.positional:
        case "functools.partial", (target, *bound):
            return Partial(target, arguments._replace(positional=tuple(bound)))
        case "functools.wraps()" | "functools.update_wrapper" | "asyncio.run" | "tqdm.tqdm", (value, *_):
            return value
        case "datetime.timedelta", ():
            units = list(arguments.keywords)
            return compute(lambda *amounts: _seconds(units, amounts), *arguments.keywords.values())
        case "bool", (value,):
            return derive(value) if truth(value) is None else Constant(truth(value))
    return None


def _new_collection(name: str, arguments: Arguments) -> Value | None:
    match name, arguments.positional:
        case "dict", () if arguments.rest is None:
            return Collection("dict", slots={**arguments.keywords})  # type: ignore[dict-item]
        case "list" | "set" | "collections.deque", ():
            return collection("list")
        case "collections.defaultdict" | "collections.OrderedDict", _:
            return collection("dict", more=UNKNOWN)
        case "list" | "tuple" | "sorted", (Collection() as items,):
            known = known_items(items)
            return collection("list", known or (), any_item(items) if known is None else None)
        case "range", (Constant(1),):
            return collection("list", [Constant(0)])
    return None


def _seconds(units: list[str], amounts: tuple[float, ...]) -> float:
    return datetime.timedelta(**dict(zip(units, amounts, strict=True))).total_seconds()


def _callback(machine: Executor, call: Call) -> Value | None:
    """Follow a function that the call runs on a thread, or once for each item."""
    arguments = call.arguments
    if call.name == "threading.Thread" and (target := arguments.get(None, "target")):
        given = known_items(arguments.get(None, "args") or collection("tuple"))
        rest = UNKNOWN if given is None or "kwargs" in arguments.keywords else None
        machine.call(target, Arguments(tuple(given or ()), {}, rest))
        return Object(call.name, "instance")
    is_threaded = call.name.startswith(
        ("concurrent.futures.Thread", "asyncio.", "anyio.", "starlette.", "fastapi.")
    )
    if is_threaded and call.method in _RUNNERS and (target := arguments.get(start := _RUNNERS[call.method])):
        result = machine.call(target, arguments._replace(positional=arguments.positional[start + 1 :]))
        return derive(result) if call.method == "submit" else result
    if (call.name == "map" or (is_threaded and call.method == "map")) and arguments.positional:
        target, *iterables = arguments.positional
        with machine.within(loops=(Loop(call.place),)):
            return collection("list", more=machine.call(target, Arguments(tuple(map(any_item, iterables)))))
    return None


def _collection_method(machine: Executor, owner: Collection, method: str, arguments: Arguments) -> Value:
    first = arguments.get(0) or UNKNOWN
    if method in _ADDING_METHODS or method in _CHANGING_METHODS:
        added = arguments.values()[-1] if method in _ADDING_METHODS and arguments.values() else UNKNOWN
        if method in ("update", "clear") and owner.origin == "dict":
            for key in list(owner.slots):
                machine.memory.write(owner, key, UNKNOWN)
        with machine.accumulating(method in ("append", "extend")):
            machine.write(owner, ANY_KEY, added, machine.owner_name)
    elif method == "get":
        if isinstance(first, Constant) and first.value in owner.slots:
            return owner.slots[first.value]
        found = [] if isinstance(first, Constant) or not owner.slots else [any_value(owner, first)]
        return join([*found, *filter(None, [owner.slots.get(ANY_KEY)]), arguments.get(1) or NONE])
    elif method == "values":
        return collection("list", more=any_value(owner))
    elif method == "keys":
        return collection("list", more=any_item(owner))
    elif method == "items":
        return collection("list", more=collection("tuple", [any_item(owner), any_value(owner)]))
    return derive(owner, first)


def _event_method(machine: Executor, event: Object, method: str) -> Value:
    event.slots.setdefault("flag", UNKNOWN)
    if method == "set":
        machine.write(event, "flag", TRUE, machine.owner_name)
    elif method == "is_set":
        machine.read(event, "flag")
    return UNKNOWN


def _argparse_method(machine: Executor, parser: Object, call: Call) -> Value:
    """Keep each option's default on the parser, which stands for its result too. A Space sets none."""
    options = call.arguments.keywords
    if call.method == "add_argument":
        flags = sorted((str(constant(flag)) for flag in call.arguments.positional), key=len)
        name = constant(options.get("dest")) or "".join(flags[-1:]).lstrip("-").replace("-", "_")
        unset = {"store_true": False, "store_false": True}.get(constant(options.get("action")))
        machine.memory.write(parser, name, options.get("default", Constant(unset)))
    return collection("tuple", [parser, UNKNOWN]) if call.method == "parse_known_args" else parser
