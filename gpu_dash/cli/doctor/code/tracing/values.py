"""What the tracer knows about each value of the app. Whatever it cannot work out is `UNKNOWN`."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..parsing import Module

_MAX_ALTERNATIVES = 12
_MAX_CONTENTS = 200
_MAX_WRAPPERS = 20
_MAX_CONSTANT = 1000
"""Longer strings are not computed with, so that no chain of operations can grow one without limit."""
ANY_KEY = "<any>"
"""The slot that holds the items of a collection whose keys are unknown."""
next_serial = itertools.count().__next__


class Value:
    is_input = False
    """Whether the value depends on what a visitor sent."""


@dataclass(frozen=True)
class Unknown(Value):
    is_input: bool = False


@dataclass(frozen=True)
class Constant(Value):
    value: Any


@dataclass(frozen=True)
class Choice(Value):
    """One of several values, depending on a branch that could go either way."""

    alternatives: tuple[Value, ...]
    is_input: bool = False


@dataclass(frozen=True)
class Library(Value):
    """A builtin, or something imported from outside the app, such as `torch.cuda.is_available`."""

    name: str


@dataclass(frozen=True)
class Member(Value):
    """An attribute whose value is unknown, such as `pipe.vae.decode`. The path has the names after `pipe`."""

    owner: Value
    path: tuple[str, ...]


@dataclass(eq=False)
class Object(Value):
    """Something with attributes or items that can change. Only `Memory` changes its slots."""

    origin: str = ""
    """The library call that returned it."""
    kind: Literal["", "instance", "model", "tensor"] = ""
    """It is empty if the object could be anything, even None."""
    cls: Class | None = None
    is_input: bool = False
    slots: dict[Hashable, Value] = field(default_factory=dict, repr=False)
    serial: int = field(default_factory=next_serial)
    """Objects are numbered in the order of their creation."""


Slot = tuple[Object, Hashable]
"""One variable, attribute or item: the object that has it, and its key."""


class Collection(Object):
    """A list, tuple, set, dict or generator. Its `origin` says which."""


@dataclass(eq=False, kw_only=True)
class Scope(Object):
    """The variables of a module, a class or one call of a function."""

    module: Module | None
    parent: Scope | None = None
    outer_names: dict[str, Scope] = field(default_factory=dict)
    """The scope of each name that was declared `global` or `nonlocal`."""
    returned: list[Value] = field(default_factory=list)
    yielded: list[Value] = field(default_factory=list)

    def outward(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent


@dataclass(eq=False, kw_only=True)
class Class(Scope):
    node: ast.ClassDef
    ancestors: list[Class]
    library_bases: list[str]

    def find(self, name: str) -> Value | None:
        """Return the attribute `name` of this class, or of the first ancestor that has it."""
        return next((cls.slots[name] for cls in [self, *self.ancestors] if name in cls.slots), None)


@dataclass(eq=False)
class Function(Value):
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    scope: Scope
    defaults: dict[str, Value]
    cls: Class | None = None
    binding: str = ""
    """It is "staticmethod", "classmethod" or "property" if the function has that decorator."""
    cache: Collection | None = None
    """The results that `functools.cache` has kept."""

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "a lambda")

    @functools.cached_property
    def is_generator(self) -> bool:
        return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(self.node))

    @functools.cached_property
    def attributes(self) -> set[str]:
        """The names of the attributes and methods that it uses."""
        return {node.attr for node in ast.walk(self.node) if isinstance(node, ast.Attribute)}

    @property
    def parameters(self) -> list[ast.arg]:
        """The parameters that can be given by position."""
        return self.node.args.posonlyargs + self.node.args.args


class Arguments(NamedTuple):
    positional: tuple[Value, ...] = ()
    keywords: dict[str, Value] = {}  # noqa: RUF012 (It is never changed.)
    rest: Value | None = None
    """What `*args` or `**kwargs` of an unknown length holds."""

    def get(self, position: int | None, *names: str) -> Value | None:
        """Return the argument at `position`, or else the first of these keywords that is given."""
        if position is not None and position < len(self.positional):
            return self.positional[position]
        return next((self.keywords[name] for name in names if name in self.keywords), None)

    def followed_by(self, more: Arguments) -> Arguments:
        return Arguments(
            self.positional + more.positional, self.keywords | more.keywords, self.rest or more.rest
        )

    def values(self) -> list[Value]:
        return [*self.positional, *self.keywords.values(), *filter(None, [self.rest])]


@dataclass(eq=False)
class Partial(Value):
    """A bound method, or the result of `functools.partial`."""

    target: Value
    arguments: Arguments


@dataclass(eq=False)
class GpuFunction(Value):
    """The result of `spaces.GPU` or `zerogpu_decorator`."""

    target: Value
    options: Arguments
    is_ours: bool
    file: str
    line: int

    @property
    def name(self) -> str:
        return name_of(self.target)


UNKNOWN, INPUT = Unknown(), Unknown(is_input=True)
NONE, TRUE, FALSE = Constant(None), Constant(True), Constant(False)
CALLABLES = (Function, Partial, GpuFunction)


def alternatives(value: Value) -> tuple[Value, ...]:
    """Return the values that a choice stands for, or else the value alone."""
    return value.alternatives if isinstance(value, Choice) else (value,)


def join(values: Iterable[Value], by: Value = UNKNOWN) -> Value:
    """Return a value that stands for any one of `values`. `by` is what decides which one it is."""
    values = list(values)
    found = tuple(dict.fromkeys(each for value in values for each in alternatives(value)))
    if len(found) > _MAX_ALTERNATIVES:
        return derive(by, *values)
    if len(found) > 1:
        return Choice(found, any(map(depends_on_input, [by, *values])))
    return found[0] if found else UNKNOWN


def depends_on_input(value: Value) -> bool:
    return (value.owner if isinstance(value, Member) else value).is_input


def derive(*values: Value) -> Unknown:
    """Return the unknown result of an operation on `values`."""
    return INPUT if any(map(depends_on_input, values)) else UNKNOWN


def constant(value: Value | None, default: Any = None) -> Any:
    """Return the Python value of a constant, or `default` for any other value."""
    return value.value if isinstance(value, Constant) else default


def compute(operation: Callable[..., Any], *operands: Value) -> Value:
    """Apply a harmless operation of Python's to small constants. Other operands give an unknown result."""
    choices = [alternatives(operand) for operand in operands]
    is_known = all(isinstance(o, Constant) and is_small(o.value) for choice in choices for o in choice)
    if not is_known or sum(len(choice) > 1 for choice in choices) > 1:
        return derive(*operands)
    try:
        results = [operation(*map(constant, row)) for row in itertools.product(*choices)]
    except (ArithmeticError, AttributeError, TypeError, ValueError):
        return UNKNOWN
    return join(map(Constant, results), derive(*operands)) if all(map(is_small, results)) else UNKNOWN


def is_small(value: object) -> bool:
    if isinstance(value, int | float):
        return abs(value) < 1e12
    return value is None or (isinstance(value, str) and len(value) <= _MAX_CONSTANT)


def truth(value: Value) -> bool | None:
    """Return what `bool(value)` gives, or None if that is unknown."""
    match value:
        case Constant(known):
            return bool(known)
        case Choice(found):
            answers = set(map(truth, found))
            return answers.pop() if len(answers) == 1 else None
        case Collection():
            return None if ANY_KEY in value.slots else bool(value.slots)
        case Object(kind="tensor"):
            return None
    return True if exists(value) else None


def exists(value: Value) -> bool:
    """Return whether the value is surely an object other than None."""
    if isinstance(value, Library):
        return "." not in value.name
    return isinstance(value, (*CALLABLES, Collection, Scope)) or (
        isinstance(value, Object) and value.kind != ""
    )


def collection(origin: str, items: Iterable[Value] = (), more: Value | None = None) -> Collection:
    """Return a new collection of `items`, followed by any number of `more`."""
    slots: dict[Hashable, Value] = dict(enumerate(items))
    if more is not None:
        slots[ANY_KEY] = more
    return Collection(origin, slots=slots, is_input=more is not None and depends_on_input(more))


def known_items(value: Value | None) -> list[Value] | None:
    """Return what iterating over the value gives, if all of that is known."""
    if not isinstance(value, Collection) or ANY_KEY in value.slots or len(value.slots) > _MAX_CONTENTS:
        return None
    return list(map(Constant, value.slots) if value.origin == "dict" else value.slots.values())


def any_value(container: Collection, key: Value = UNKNOWN) -> Value:
    """Return what looking up an unknown key gives."""
    return join(container.slots.values(), key) if len(container.slots) <= _MAX_CONTENTS else derive(key)


def any_item(value: Value) -> Value:
    """Return what one step of iterating over the value gives."""
    if isinstance(value, Choice):
        return join(map(any_item, value.alternatives))
    if isinstance(value, Collection) and value.origin != "dict":
        return any_value(value)
    return join(items) if (items := known_items(value)) else derive(value)


def contents(values: Iterable[Value], only_certain: bool = False) -> list[Value]:
    """Return the values and what they hold, as pickle would find it. `only_certain` leaves choices closed."""
    found = list(dict.fromkeys(itertools.islice(values, _MAX_CONTENTS)))
    seen = set(found)
    for value in found:  # The list grows as it is read.
        for part in itertools.islice(_parts(value, only_certain), _MAX_CONTENTS - len(found)):
            if part not in seen:
                seen.add(part)
                found.append(part)
    return found


def _parts(value: Value, only_certain: bool) -> Iterable[Value]:
    match value:
        case Choice(found) if not only_certain:
            return found
        case Partial(_, arguments):
            return arguments.values()
        case Scope():
            return ()
        case Collection(slots=slots) if only_certain and ANY_KEY in slots:
            return [slots[ANY_KEY]]  # Its other items may have been replaced or removed.
        case Object(cls=Class() as cls) if cls.find("__getstate__") or cls.find("__reduce__"):
            return ()
        case Object():
            return value.slots.values()
    return ()


def unwrap(value: Value) -> tuple[Value, int]:
    """Return the function behind bound methods and GPU decorators, and how many arguments are bound."""
    bound = 0
    for _ in range(_MAX_WRAPPERS):
        if not isinstance(value, Partial | GpuFunction):
            break
        bound += len(value.arguments.positional) if isinstance(value, Partial) else 0
        value = value.target
    return value, bound


def name_of(value: Value) -> str:
    """Return a function's name, or a library's dotted name, such as "gradio.Button().click"."""
    match unwrap(value)[0]:
        case Function() | Library() as named:
            return named.name
        case Member(owner, path):
            return ".".join([name_of(owner), *path])
        case Class(node=node):
            return node.name
        case Object(origin):
            return origin[:100] + "()"
    return "?"
