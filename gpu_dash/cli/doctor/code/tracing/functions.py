"""Follows calls of the app's own functions and classes."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Hashable

from ..project import Project
from .records import Reach
from .statements import Executor
from .values import (
    ANY_KEY,
    CALLABLES,
    INPUT,
    NONE,
    UNKNOWN,
    Arguments,
    Class,
    Collection,
    Constant,
    Function,
    Object,
    Partial,
    Scope,
    Value,
    any_value,
    collection,
    join,
)

_MAX_CALL_DEPTH = 30
_MAX_VISITS = 12
"""A function is followed this many times at most while the app starts, and as often for each handler."""


class Caller(Executor):
    """Enters the app's functions. `stack` has those that are running, each with its variables."""

    def __init__(self, project: Project) -> None:
        super().__init__(project)
        self.visits = Counter[ast.AST]()
        self.stack: list[tuple[Function, Scope]] = []

    def call_function(self, function: Function, arguments: Arguments) -> Value:
        if function.cache is None:
            return self._enter(function, arguments)
        return self._call_cached(function, function.cache, arguments)

    def _enter(self, function: Function, arguments: Arguments) -> Value:
        self.visits[function.node] += 1
        self.trace.entered.add(function)
        is_recursive = any(function is caller for caller, _ in self.stack)
        if is_recursive or len(self.stack) >= _MAX_CALL_DEPTH or self.visits[function.node] > _MAX_VISITS:
            return UNKNOWN
        scope = Scope(module=function.scope.module, parent=function.scope, slots=_bind(function, arguments))
        self.memory.spend(len(scope.slots))
        self.stack.append((function, scope))
        with self.within(scope):
            if isinstance(function.node, ast.Lambda):
                self.line = function.node.lineno
                self.give_result(self.evaluate(function.node.body), scope.returned)
            elif self.run(function.node.body) is None:
                scope.returned.append(NONE)
            decider = INPUT if self.place.reach == Reach.SOMETIMES else UNKNOWN
        self.stack.pop()
        if scope.yielded:
            return collection("generator", more=join(scope.yielded))
        return join(scope.returned, decider)

    def _call_cached(self, function: Function, cache: Collection, arguments: Arguments) -> Value:
        """Call a function that has `functools.cache`. With unknown arguments, any earlier call is a hit."""
        values = arguments.values()
        key = tuple(values) if all(isinstance(value, Constant) for value in values) else ANY_KEY
        if key in cache.slots:
            return cache.slots[key]
        if cache.slots and self.place.handler and (key == ANY_KEY or ANY_KEY in cache.slots):
            return any_value(cache)
        self.memory.write(cache, key, result := self._enter(function, arguments))
        return result

    def initialize(self, instance: Object, cls: Class, arguments: Arguments) -> Value:
        if cls.find("__new__"):  # It is usually a singleton, whose state is not known.
            return UNKNOWN
        if cls.find("__init__"):
            self.call(self.get_attribute(instance, "__init__"), arguments)
            return instance
        self.memory.spend(len(cls.node.body))  # The class is taken for a dataclass.
        fields = [getattr(node.target, "id", "") for node in cls.node.body if isinstance(node, ast.AnnAssign)]
        instance.slots.update(dict.fromkeys(fields, arguments.rest) if arguments.rest else {})
        instance.slots.update([*zip(fields, arguments.positional, strict=False), *arguments.keywords.items()])
        return instance

    def call_super(self) -> Value:
        """Return an object that has the methods of the current class's bases, bound to `self`."""
        if not self.stack:
            return UNKNOWN
        function, scope = self.stack[-1]
        if function.cls is None or not function.parameters:
            return UNKNOWN
        bound, inherited = Arguments((scope.slots[function.parameters[0].arg],)), Object()
        for base in reversed(function.cls.ancestors):
            self.memory.spend(len(base.slots))
            methods = {name: value for name, value in base.slots.items() if isinstance(value, CALLABLES)}
            inherited.slots |= {name: Partial(method, bound) for name, method in methods.items()}
        return inherited


def _bind(function: Function, arguments: Arguments) -> dict[Hashable, Value]:
    """Return the value of each of the function's parameters."""
    signature, (positional, keywords, rest) = function.node.args, arguments
    names = [parameter.arg for parameter in function.parameters if parameter.arg != "gpu_context"]
    every_name = [parameter.arg for parameter in function.parameters + signature.kwonlyargs]
    values: dict[Hashable, Value] = {
        name: keywords.get(name) or rest or function.defaults.get(name, UNKNOWN) for name in every_name
    }
    values.update(zip(names, positional, strict=False))
    if signature.vararg:
        values[signature.vararg.arg] = collection("tuple", positional[len(names) :], rest)
    if signature.kwarg:
        others = collection("dict", more=rest)
        others.slots.update((name, value) for name, value in keywords.items() if name not in values)
        values[signature.kwarg.arg] = others
    return values
