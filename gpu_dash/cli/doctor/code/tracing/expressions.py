"""Works out the value of each kind of expression."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ..parsing import dotted_name
from . import environment
from .machine import Machine
from .records import Loop
from .values import (
    ANY_KEY,
    FALSE,
    NONE,
    TRUE,
    UNKNOWN,
    Arguments,
    Class,
    Collection,
    Constant,
    Function,
    Library,
    Object,
    Scope,
    Value,
    alternatives,
    any_item,
    collection,
    compute,
    constant,
    derive,
    exists,
    is_small,
    join,
    known_items,
    truth,
)

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: lambda a, b: (a + 0) * (b + 0),  # Repeating a string could fill the memory.
    ast.Div: lambda a, b: f"{a}/{b}" if isinstance(a, str) else a / b,  # A `Path` is kept as a string.
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.Is: operator.eq,
    ast.In: lambda a, b: a in b,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_OPPOSITES: dict[type, type] = {ast.NotEq: ast.Eq, ast.IsNot: ast.Is, ast.NotIn: ast.In}
_Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp


class Evaluator(Machine):
    """Has a method for each kind of expression, named after its class in `ast`."""

    owner_name = ""
    """What the code calls the object whose method is being called."""

    def evaluate(self, node: ast.expr) -> Value:
        self.memory.spend()
        method: Callable[[ast.expr], Value] = getattr(self, f"_{type(node).__name__}", self._other)
        return method(node)

    def assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(name):
                self.set_variable(name, value)
            case ast.Attribute(owner, name):
                self.set_attribute(self.evaluate(owner), name, value, dotted_name(target))
            case ast.Subscript(container, key):
                self.set_item(self.evaluate(container), self.evaluate(key), value, dotted_name(container))
            case ast.Starred(inner):
                self.assign(inner, derive(value))
            case ast.Tuple(parts) | ast.List(parts):
                for index, part in enumerate(parts):
                    self.assign(part, _unpack(value, index, len(parts)))

    def define(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> Function:
        """Return the function that a `def` or a lambda creates."""
        signature = node.args
        positional = reversed(signature.posonlyargs + signature.args)
        pairs = [
            *zip(positional, reversed(signature.defaults), strict=False),
            *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
        ]
        defaults = {parameter.arg: self.evaluate(default) for parameter, default in pairs if default}
        if isinstance(self.scope, Class) and self.scope.parent:
            return Function(node, self.scope.parent, defaults, self.scope)
        return Function(node, self.scope, defaults)

    def operate(self, kind: type, *operands: Value) -> Value:
        """Return the result of an operator. `kind` is its class in `ast`."""
        if any(isinstance(operand, Object) and operand.kind == "tensor" for operand in operands):
            return self.call(Library("torch.operator"), Arguments(operands))
        return compute(_OPERATORS[kind], *operands) if kind in _OPERATORS else derive(*operands)

    def new_loop(self, iterable: Value) -> Loop:
        items = known_items(iterable)
        return Loop(self.here(), repeats=items is None or len(items) > 1)

    def _other(self, node: ast.expr) -> Value:
        return derive(
            *(self.evaluate(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
        )

    def _Constant(self, node: ast.Constant) -> Value:
        return Constant(node.value) if is_small(node.value) else Object(kind="instance")

    def _Name(self, node: ast.Name) -> Value:
        return self.get_variable(node.id)

    def _Attribute(self, node: ast.Attribute) -> Value:
        owner = self.evaluate(node.value)
        value = self.get_attribute(owner, node.attr)
        return environment.known_attribute(value) or value

    def _Subscript(self, node: ast.Subscript) -> Value:
        container, key = self.evaluate(node.value), self.evaluate(node.slice)
        if container == Library("os.environ"):
            return environment.variable(key)
        if isinstance(tensor := getattr(container, "owner", container), Object) and tensor.kind == "tensor":
            return self.call(self.get_attribute(container, "__getitem__"), Arguments((key,)))
        return derive(container) if isinstance(node.slice, ast.Slice) else self.get_item(container, key)

    def _Call(self, node: ast.Call) -> Value:
        callee, arguments = self.evaluate(node.func), self._arguments(node)
        self.line, self.owner_name = node.lineno, ""
        if isinstance(node.func, ast.Attribute):  # In a chain of calls, each method may have its own line.
            self.line, self.owner_name = node.func.end_lineno or node.lineno, dotted_name(node.func.value)
        return self.call(callee, arguments)

    def _arguments(self, node: ast.Call) -> Arguments:
        positional, rest = self._items(node.args)
        keywords: dict[str, Value] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            if keyword.arg:
                keywords[keyword.arg] = value
            elif isinstance(value, Collection) and known_items(value) is not None:
                keywords |= {key: item for key, item in value.slots.items() if isinstance(key, str)}
            else:
                rest = derive(value)
        self.memory.spend(len(keywords))
        return Arguments(tuple(positional), keywords, rest)

    def _items(self, nodes: Sequence[ast.expr]) -> tuple[list[Value], Value | None]:
        """Return the leading items whose positions are known, and what the others hold."""
        known: list[Value] = []
        others: list[Value] = []
        for node in nodes:
            value = self.evaluate(node.value if isinstance(node, ast.Starred) else node)
            items = known_items(value) if isinstance(node, ast.Starred) else [value]
            self.memory.spend(len(items or ()))
            if items is None:
                others.append(any_item(value))
            else:
                (others if others else known).extend(items)
        return known, join(others) if others else None

    def _List(self, node: ast.List | ast.Tuple | ast.Set) -> Value:
        return collection(type(node).__name__.lower(), *self._items(node.elts))

    _Tuple = _Set = _List

    def _Dict(self, node: ast.Dict) -> Value:
        result = Collection("dict")
        for key, value in zip(node.keys, node.values, strict=True):
            slot = constant(self.evaluate(key), ANY_KEY) if key else ANY_KEY  # `**other` has no key.
            item = self.evaluate(value)
            result.slots[slot] = item if key else derive(item)
        return result

    def _ListComp(self, node: _Comprehension) -> Value:
        with self.within(Scope(module=self.scope.module, parent=self.scope)):
            for clause in node.generators:
                iterable, self.line = self.evaluate(clause.iter), clause.iter.lineno
                self.assign(clause.target, any_item(iterable))
                self.place = self.place._replace(loops=(*self.place.loops[-3:], self.new_loop(iterable)))
                for condition in clause.ifs:
                    self.evaluate(condition)
            if isinstance(node, ast.DictComp):
                return collection("dict", more=self.evaluate(node.value))
            kind = "generator" if isinstance(node, ast.GeneratorExp) else "list"
            return collection(kind, more=self.evaluate(node.elt))

    _SetComp = _GeneratorExp = _DictComp = _ListComp

    def _JoinedStr(self, node: ast.JoinedStr) -> Value:
        return compute(lambda *parts: "".join(map(str, parts)), *map(self.evaluate, node.values))

    def _FormattedValue(self, node: ast.FormattedValue) -> Value:
        value = self.evaluate(node.value)
        return derive(value) if node.format_spec else value

    def _BinOp(self, node: ast.BinOp) -> Value:
        return self.operate(type(node.op), self.evaluate(node.left), self.evaluate(node.right))

    def _UnaryOp(self, node: ast.UnaryOp) -> Value:
        value = self.evaluate(node.operand)
        return _negate(value) if isinstance(node.op, ast.Not) else self.operate(type(node.op), value)

    def _BoolOp(self, node: ast.BoolOp) -> Value:
        decisive, undecided = isinstance(node.op, ast.Or), list[Value]()
        with self.within():
            for part in node.values:
                value = self.evaluate(part)
                if truth(value) is False and not decisive:
                    return value
                if truth(value) is decisive or part is node.values[-1]:
                    break
                if truth(value) is None:
                    undecided += [each for each in alternatives(value) if truth(each) in (None, decisive)]
                    self.place = self.place._replace(reach=self.reach_under(value))
        return join([*undecided, value])

    def _Compare(self, node: ast.Compare) -> Value:
        left, *rights = map(self.evaluate, [node.left, *node.comparators])
        if len(rights) > 1:
            return derive(left, *rights)
        kind = type(node.ops[0])
        if kind in (ast.In, ast.NotIn):
            self.trace.searched.add(rights[0])
        result = join(
            (_compare(_OPPOSITES.get(kind, kind), each, rights[0]) for each in alternatives(left)), left
        )
        return _negate(result) if kind in _OPPOSITES else result

    def _IfExp(self, node: ast.IfExp) -> Value:
        condition = self.evaluate(node.test)
        if (answer := truth(condition)) is not None:
            return self.evaluate(node.body if answer else node.orelse)
        return self.either(
            condition, [functools.partial(self.evaluate, side) for side in (node.body, node.orelse)]
        )

    def _NamedExpr(self, node: ast.NamedExpr) -> Value:
        value = self.evaluate(node.value)
        self.assign(node.target, value)
        return value

    def _Lambda(self, node: ast.Lambda) -> Value:
        return self.define(node)

    def _Await(self, node: ast.Await) -> Value:
        return self.evaluate(node.value)

    def _Yield(self, node: ast.Yield | ast.YieldFrom) -> Value:
        value = self.evaluate(node.value) if node.value else NONE
        self.line = node.lineno
        self.give_result(any_item(value) if isinstance(node, ast.YieldFrom) else value, self.scope.yielded)
        return UNKNOWN

    _YieldFrom = _Yield


def _unpack(value: Value, index: int, count: int) -> Value:
    """Return what the name at `index` gets, when the value is assigned to `count` names."""
    unpacked = []
    for each in alternatives(value):
        items = known_items(each)
        unpacked.append(items[index] if items and len(items) == count else derive(each))
    return join(unpacked, value)


def _negate(value: Value) -> Value:
    answer = truth(value)
    return derive(value) if answer is None else Constant(not answer)


def _compare(kind: type, left: Value, right: Value) -> Value:
    if kind in (ast.Is, ast.Eq) and right == NONE and exists(left):
        return FALSE
    if kind is ast.In and right == Library("os.environ"):
        return TRUE if truth(environment.variable(left)) else UNKNOWN
    keys = right.slots if isinstance(right, Collection) and right.origin == "dict" else {}
    if kind is ast.In and isinstance(left, Constant) and left.value in keys:
        return TRUE
    if kind is ast.In and (items := known_items(right)) is not None:
        return compute(lambda item, *known: item in known, left, *items) if items else FALSE
    return compute(_OPERATORS[kind], left, right)
