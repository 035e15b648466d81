"""Follows each kind of statement. Both sides of an undecided branch are followed, and a loop's body once."""

from __future__ import annotations

import ast
import functools
import posixpath
from collections.abc import Callable, Sequence
from typing import Literal

from ..parsing import dotted_name
from ..project import LIBRARIES
from .expressions import Evaluator
from .records import Reach
from .values import (
    ANY_KEY,
    CALLABLES,
    NONE,
    UNKNOWN,
    Arguments,
    Class,
    Collection,
    Constant,
    Function,
    Library,
    Member,
    Object,
    Scope,
    Value,
    alternatives,
    any_item,
    derive,
    known_items,
    name_of,
    truth,
    unwrap,
)

Exit = Literal["return", "raise", "break", "continue"] | None
"""How a block ends. It is None if the code after the block may run."""
_MAX_ANCESTORS = 20


class Executor(Evaluator):
    """Has a method for each kind of statement, named after its class in `ast`."""

    def run(self, block: Sequence[ast.stmt]) -> Exit:
        for node in block:
            self.memory.spend()
            self.line = node.lineno
            method: Callable[[ast.stmt], Exit] | None = getattr(self, f"_{type(node).__name__}", None)
            if method and (ending := method(node)):
                return ending
        return None

    def load_module(self, path: str, name: str = "") -> Scope:
        """Return the variables of the app's module or package at `path`. The first call follows its code."""
        if path not in self.modules:
            file = self.project.app_file if name == "__main__" else self.project.file_of(path)
            module = self.project.module(file or "")
            scope = self.modules[path] = Scope(path, module=module)
            scope.slots |= {"__name__": Constant(name or path.replace("/", ".")), "__file__": Constant(file)}
            with self.within(scope, loops=()):
                self.run(module.tree.body if module else [])
        return self.modules[path]

    def import_module(self, name: str, level: int = 0) -> list[Value]:
        """Return the modules that a dotted name leads through, from the top package to the module itself."""
        parts = name.split(".")
        if parts[0] in LIBRARIES and not level and self.trace.spaces_import is None:
            self.trace.spaces_import = self.here(), len(self.trace.calls)
        path = self.project.locate(name, level, self.here().file)
        if path is None or not (level or self.project.is_own(name, self.here().file)):
            return [Library(parts[0]), Library(name)]
        chain = [self.load_module(path.rsplit("/", up)[0]) for up in reversed(range(len(parts[:20])))]
        for package, part, module in zip(chain, parts[1:], chain[1:], strict=False):
            package.slots.setdefault(part, module)
        return list(chain)

    def _Import(self, node: ast.Import) -> None:
        for alias in node.names:
            modules = self.import_module(alias.name)
            if alias.asname:
                self.set_variable(alias.asname, modules[-1])
            else:
                self.set_variable(alias.name.partition(".")[0], modules[0])

    def _ImportFrom(self, node: ast.ImportFrom) -> None:
        module = self.import_module(node.module or "", node.level)[-1]
        for alias in node.names:
            if alias.name != "*":
                self.set_variable(alias.asname or alias.name, self._import_member(module, alias.name))
            elif isinstance(module, Scope):
                for name, value in list(module.slots.items()):
                    if not str(name).startswith("_"):
                        self.set_variable(str(name), value)

    def _import_member(self, module: Value, name: str) -> Value:
        if isinstance(module, Scope) and name not in module.slots:
            path = posixpath.normpath(f"{module.origin}/{name}")
            return self.load_module(path) if self.project.exists(path) else UNKNOWN
        return self.get_attribute(module, name)

    def _Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def _Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        self.line = node.lineno
        for target in node.targets:
            self.assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.evaluate(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        old, change = self.evaluate(node.target), self.evaluate(node.value)
        new = self.operate(type(node.op), old, change)
        if not isinstance(new, Object) and (self.place.loops or self.place.handler):
            new = derive(old, change)  # It may run any number of times.
        with self.accumulating():
            if isinstance(old, Collection) and old.origin == "list":
                self.write(old, ANY_KEY, any_item(change), dotted_name(node.target))
            else:
                self.assign(node.target, new)

    def _Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            self.assign(target, UNKNOWN)

    def _Global(self, node: ast.Global) -> None:
        self.scope.outer_names |= dict.fromkeys(node.names, list(self.scope.outward())[-1])

    def _Nonlocal(self, node: ast.Nonlocal) -> None:
        for scope in reversed(list(self.scope.outward())[1:]):  # The nearest enclosing scope wins.
            self.scope.outer_names |= {name: scope for name in node.names if name in scope.slots}

    def _Return(self, node: ast.Return) -> Exit:
        value = self.evaluate(node.value) if node.value else NONE
        self.line = node.lineno
        self.give_result(value, self.scope.returned)
        return "return"

    def _Raise(self, node: ast.Raise) -> Exit:
        return "raise"

    def _Break(self, node: ast.Break) -> Exit:
        if self.place.loops:
            self.place.loops[-1].repeats = False
        return "break"

    def _Continue(self, node: ast.Continue) -> Exit:
        return "continue"

    def _If(self, node: ast.If) -> Exit:
        condition = self.evaluate(node.test)
        if (answer := truth(condition)) is not None:
            return self.run(node.body if answer else node.orelse)
        return self._branch(condition, [node.body, node.orelse])

    def _Match(self, node: ast.Match) -> Exit:
        return self._branch(self.evaluate(node.subject), [*(case.body for case in node.cases), []])

    def _branch(self, condition: Value, blocks: Sequence[Sequence[ast.stmt]]) -> Exit:
        """Follow each block, and keep the changes of those after which the app goes on."""
        reach, attempts = self.reach_under(condition), []
        for block in blocks:
            with self.within(reach=reach):
                attempts.append(self.memory.attempt(functools.partial(self.run, block)))
        endings = [ending for ending, _ in attempts]
        going_on = [changes for ending, changes in attempts if ending not in ("return", "raise")]
        self.memory.merge(going_on, condition)
        returning = [changes for ending, changes in attempts if ending == "return"]
        if returning:  # Their changes outlive the call, except to its local variables.
            lasting = [
                {s: value for s, value in each.items() if s[0] is not self.scope} for each in returning
            ]
            self.memory.merge(lasting if len(returning) == len(blocks) else [*lasting, {}])
            self.place = self.place._replace(reach=reach)
        return None if None in endings else next((ending for ending in endings if ending != "raise"), "raise")

    def _For(self, node: ast.For | ast.AsyncFor) -> None:
        iterable = self.evaluate(node.iter)
        if known_items(iterable) != []:
            self.assign(node.target, any_item(iterable))
            self._loop(iterable, node.body)

    _AsyncFor = _For

    def _While(self, node: ast.While) -> None:
        if truth(self.evaluate(node.test)) is not False:
            self._loop(UNKNOWN, node.body)

    def _loop(self, iterable: Value, body: Sequence[ast.stmt]) -> None:
        loop, returns = self.new_loop(iterable), len(self.scope.returned)
        with self.within(loops=(*self.place.loops[-3:], loop)):
            _, changes = self.memory.attempt(lambda: self.run(body))
        self.memory.merge([changes])
        loop.repeats &= len(self.scope.returned) == returns

    def _With(self, node: ast.With | ast.AsyncWith) -> Exit:
        for item in node.items:
            value = self.evaluate(item.context_expr)
            if item.optional_vars:
                self.assign(item.optional_vars, any_item(value) if isinstance(value, Collection) else value)
        return self.run(node.body)

    _AsyncWith = _With

    def _Try(self, node: ast.Try) -> Exit:
        """Assume that the body succeeds, as `import spaces` does on a Space, unless it surely raises."""
        body_reach = Reach.SOMETIMES if any(map(_hides_errors, node.handlers)) else Reach.ALWAYS
        with self.within(reach=max(self.place.reach, body_reach)):
            ending = self.run(node.body)
            reach = self.place.reach
        if reach == Reach.DOUBTFUL:
            self.place = self.place._replace(reach=reach)
        if ending == "raise" and node.handlers:
            ending = self.run(node.handlers[0].body)
        elif ending is None:
            ending = self.run(node.orelse)
        return self.run(node.finalbody) or ending

    _TryStar = _Try

    def _FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        value: Value = self.define(node)
        outer = self.decorator_place
        for decorator in reversed(node.decorator_list):
            self.decorator_place = outer or self.here()._replace(line=decorator.lineno)
            value = self._decorate(value, decorator)
        self.decorator_place = outer
        if not any(dotted_name(decorator).endswith(".setter") for decorator in node.decorator_list):
            self.set_variable(node.name, value)

    _AsyncFunctionDef = _FunctionDef

    def _decorate(self, target: Value, node: ast.expr) -> Value:
        """Apply a decorator. One whose result is unknown is taken to leave the function as it is."""
        decorator, function = self.evaluate(node), unwrap(target)[0]
        self.line, name = node.lineno, name_of(decorator).removeprefix("functools.").replace("cached_", "")
        if isinstance(function, Function) and name in ("staticmethod", "classmethod", "property"):
            function.binding = name
        elif isinstance(function, Function) and name in ("cache", "lru_cache", "lru_cache()"):
            function.cache = Collection("dict")
        elif _may_be_own_callable(result := self.call(decorator, Arguments((target,)))):
            return result
        elif "gpu" in dotted_name(node).lower():  # It may be a GPU decorator from code that was not read.
            return UNKNOWN
        return target

    def _ClassDef(self, node: ast.ClassDef) -> None:
        bases = list(map(self.evaluate, node.bases))
        own = [base for base in bases if isinstance(base, Class)]
        ancestors = list(dict.fromkeys(cls for base in own for cls in (base, *base.ancestors)))
        libraries = [name_of(base) for base in bases if isinstance(base, Library | Member)]
        libraries += [name for base in own for name in base.library_bases]
        cls = Class(
            module=self.scope.module,
            parent=self.scope,
            node=node,
            ancestors=ancestors[:_MAX_ANCESTORS],
            library_bases=libraries[:_MAX_ANCESTORS],
        )
        with self.within(cls):
            self.run(node.body)
        self.set_variable(node.name, cls)


def _may_be_own_callable(value: Value) -> bool:
    return any(isinstance(each, CALLABLES) for each in alternatives(value))


def _hides_errors(handler: ast.ExceptHandler) -> bool:
    """Return whether the app goes on after an error that this `except` catches."""
    return not isinstance(handler.body[-1], ast.Raise)
