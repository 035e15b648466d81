"""The state of a trace, and how it reads and writes variables, attributes and items."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from ..project import Project
from .memory import Memory
from .records import Access, Place, Reach, Trace
from .values import (
    ANY_KEY,
    CALLABLES,
    NONE,
    UNKNOWN,
    Arguments,
    Choice,
    Class,
    Collection,
    Constant,
    Function,
    Library,
    Member,
    Object,
    Partial,
    Scope,
    Unknown,
    Value,
    alternatives,
    any_value,
    constant,
    depends_on_input,
    derive,
    join,
    next_serial,
    unwrap,
)

_MAX_PATH = 8
_MAX_NAME = 200


class Machine(abc.ABC):
    """The lowest layer of the tracer. `Tracer`, the highest, has the two abstract methods."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self.trace = Trace()
        self.memory = Memory(project.parse_s)
        self.scope = Scope(module=None)
        self.modules: dict[str, Scope] = {}
        self.place = Place()
        """The circumstances of the code that runs. `here` adds the line."""
        self.line = 0
        self.decorator_place: Place | None = None
        """The line of the `@` that is being applied."""
        self._is_accumulating = False

    @abc.abstractmethod
    def call(self, callee: Value, arguments: Arguments) -> Value:
        """Follow a call of any value, and return its result."""

    @abc.abstractmethod
    def give_result(self, value: Value, results: list[Value]) -> None:
        """Add a value that the running function returns or yields to its `results`."""

    def here(self) -> Place:
        return self.place._replace(file=self.scope.module.file if self.scope.module else "", line=self.line)

    @contextlib.contextmanager
    def within(self, scope: Scope | None = None, **circumstances: Any) -> Iterator[None]:
        """Run a block in another scope, or with other fields of `Place`. Both are restored after it."""
        outer = self.scope, self.place, self.line
        self.scope = scope or self.scope
        self.place = self.place._replace(**circumstances) if circumstances else self.place
        yield  # After an error the trace ends, and `here` says where.
        self.scope, self.place, self.line = outer

    def reach_under(self, condition: Value) -> Reach:
        """Return how sure it is that code runs, if it depends on a condition that could go either way."""
        return max(self.place.reach, Reach.SOMETIMES if depends_on_input(condition) else Reach.DOUBTFUL)

    def either(self, condition: Value, actions: Sequence[Callable[[], Value]]) -> Value:
        """Run each of several actions, of which the app runs one, and combine their effects and results."""
        with self.within(reach=self.reach_under(condition)):
            attempts = [self.memory.attempt(action) for action in actions]
        self.memory.merge([changes for _, changes in attempts], condition)
        return join((result for result, _ in attempts), condition)

    def read(self, target: Object, key: Hashable) -> Value:
        """Return a slot's value, and record the read if it is for a visitor."""
        value = target.slots[key]
        if self.place.handler is not None:
            if target is not self.scope:
                self.trace.reads.append(Access(target, key, "", self.here(), next_serial()))
            if isinstance(value, Collection):  # Any use of a collection may read its items.
                self.trace.reads.append(Access(value, ANY_KEY, "", self.here(), next_serial()))
        return value

    def write(self, target: Object, key: Hashable, value: Value, label: str) -> None:
        """Set a slot, and record the write if it is for a visitor. `label` is what the code calls it."""
        is_change = isinstance(value, Unknown) or key == ANY_KEY or target.slots.get(key) != value
        if (self.place.handler or self.place.gpu_call) and target is not self.scope:
            slot = ANY_KEY if isinstance(target, Collection) else key
            access = Access(
                target, slot, label, self.here(), next_serial(), value, self._is_accumulating, is_change
            )
            self.trace.writes.append(access)
        if key == ANY_KEY and key in target.slots:
            value = join([target.slots[key], value])
        self.memory.write(target, key, value)

    @contextlib.contextmanager
    def accumulating(self, is_accumulating: bool = True) -> Iterator[None]:
        """Record the block's writes as adding to what was there, as `+=` and `append` do."""
        self._is_accumulating = is_accumulating
        yield
        self._is_accumulating = False

    def get_variable(self, name: str) -> Value:
        scope: Scope | None = self.scope.outer_names.get(name, self.scope)
        while scope is not None and name not in scope.slots:
            scope = scope.parent
        return Library(name) if scope is None else self.read(scope, name)

    def set_variable(self, name: str, value: Value) -> None:
        self.write(self.scope.outer_names.get(name, self.scope), name, value, name)

    def get_attribute(self, owner: Value, name: str) -> Value:
        match owner:
            case Library(parent):
                return Library(f"{parent}.{name}") if len(parent) < _MAX_NAME else UNKNOWN
            case Member(root, path):
                return Member(root, (*path, name)) if len(path) < _MAX_PATH else derive(root)
            case Choice(found):
                return join((self.get_attribute(option, name) for option in found if option != NONE), owner)
            case Object() if name in owner.slots and not isinstance(owner, Collection | Class):
                return self.read(owner, name)
            case (Class() as cls) | Object(cls=Class() as cls) if (attribute := cls.find(name)) is not None:
                return self.bind(self.read(cls, name) if name in cls.slots else attribute, owner, cls)
        return Member(owner, (name,))

    def bind(self, attribute: Value, owner: Value, cls: Class) -> Value:
        """Return a class's attribute as it looks from `owner`, which is the class or an instance of it."""
        if not isinstance(attribute, CALLABLES) or isinstance(attribute, Partial):
            return attribute
        function = unwrap(attribute)[0]
        binding = function.binding if isinstance(function, Function) else ""
        if binding == "staticmethod" or (owner is cls and binding != "classmethod"):
            return attribute
        method = Partial(attribute, Arguments((cls if binding == "classmethod" else owner,)))
        return self.call(method, Arguments()) if binding == "property" else method

    def set_attribute(self, owner: Value, name: str, value: Value, label: str) -> None:
        for target in alternatives(owner):
            if isinstance(target, Object):
                self.write(target, name, value, label)

    def get_item(self, container: Value, key: Value) -> Value:
        match container, key:
            case Choice(found), _:
                return join((self.get_item(option, key) for option in found if option != NONE), container)
            case Collection(slots=slots), Constant(known) if known in slots:
                return slots[known]
            case Collection(slots=slots, origin="dict"), Constant():
                return slots.get(ANY_KEY, UNKNOWN)
            case Collection() as items, _:
                value = any_value(items, key)
                return derive(key) if value == UNKNOWN else value
        return derive(container, key)

    def set_item(self, container: Value, key: Value, value: Value, label: str) -> None:
        for target in alternatives(container):
            if isinstance(target, Collection):
                for each in alternatives(key):
                    self.write(target, constant(each, ANY_KEY), value, label)
