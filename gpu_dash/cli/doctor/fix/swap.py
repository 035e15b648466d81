"""Swaps `spaces.GPU` for `zerogpu_decorator` in one module.

The new import goes where `spaces` was first imported, or just before, so that it still comes before any use
of CUDA. Only an unconditional import that nothing uses any more is removed.
"""

from __future__ import annotations

import ast
import copy
import functools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from .arguments import Calls
from .names import Import, Names, bindings, is_from_spaces, spaces_imports
from .source import Source

_NAME = "zerogpu_decorator"
_IMPORT = f"from gpu_dash import {_NAME}"


class Remark(NamedTuple):
    """Something that the maintainer should do by hand."""

    line: int
    text: str


class Swap:
    """The swap in one module. `exported` holds the names that other modules import from it."""

    def __init__(self, data: bytes, exported: Collection[str]) -> None:
        self._source, self._exported = Source(data), exported
        self._names = Names(self._source.tree)
        self._nodes = self._names.nodes
        self._calls = Calls(self._nodes)
        self.remarks: list[Remark] = []

    def apply(self, imported_aliases: Collection[str]) -> bytes:
        """Return the new source. `imported_aliases` are the names here of other modules' aliases."""
        self._rewrite_calls_of({*self._names.aliases, *imported_aliases})
        uses = [node for node in self._nodes if isinstance(node, ast.expr) and self._names.is_gpu(node)]
        if swapped := [use for use in uses if self._swap(use)]:
            self._fix_imports(self._unused_names(swapped))
        for line, reason in [*self._names.hidden_uses(), *self._reexports()]:
            self.remarks.append(Remark(line, f"Swap this by hand: {reason}."))
        return self._source.edited()

    def origins(self) -> list[int]:
        return self._source.origins()

    def _rewrite_calls_of(self, aliases: set[str]) -> None:
        for function, call in self._calls.by_function.items():
            if getattr(function, "id", None) in aliases and not self._names.is_gpu(function):
                if obstacle := self._calls.obstacle(call):
                    self.remarks.append(Remark(call.lineno, f"Correct this call: {obstacle}."))
                else:
                    self._calls.rewrite(call, self._source)

    def _swap(self, use: ast.expr) -> bool:
        """Swap one use of `spaces.GPU`, or else say why not. Return whether it was swapped."""
        call = self._calls.by_function.get(use)
        if obstacle := self._name_clash or (call and self._calls.obstacle(call)):
            self.remarks.append(Remark(use.lineno, f"Swap this by hand: {obstacle}."))
            return False
        self._source.replace(use, _NAME)
        if call:
            self._calls.rewrite(call, self._source)
        return True

    @functools.cached_property
    def _name_clash(self) -> str | None:
        ours = {alias for node in self._nodes if _is_our_import(node) for alias in getattr(node, "names", [])}
        is_taken = any(_defined_name(node) == _NAME for node in self._nodes if node not in ours)
        return f"this file has its own {_NAME}" if is_taken else None

    def _unused_names(self, swapped: list[ast.expr]) -> set[str]:
        gone = {node for use in swapped for node in ast.walk(use)}
        names = [node for node in self._nodes if isinstance(node, ast.Name) and node not in gone]
        used = {name.id for name in names if not isinstance(name.ctx, ast.Store)}
        return set() if "*" in self._exported else self._names.bound.keys() - used - set(self._exported)

    def _fix_imports(self, unused: set[str]) -> None:
        is_imported = False
        for statement in self._source.tree.body:
            is_imported |= _is_our_import(statement)
            if spaces_imports(statement):
                self._fix_import(statement, unused, is_imported)
                self.remarks += _unused_fallbacks(statement, unused)
                is_imported = True

    def _fix_import(self, statement: ast.stmt, unused: set[str], is_imported: bool) -> None:
        """Drop the unused names from a top-level statement, and import our decorator unless that is done."""
        if isinstance(statement, Import) and is_from_spaces(statement):
            rest = copy.copy(statement)
            rest.names = [alias for alias in statement.names if (alias.asname or alias.name) not in unused]
            if not rest.names:
                if is_imported:
                    self._source.remove(statement)
                else:
                    self._source.replace(statement, _IMPORT)
                return
            if rest.names != statement.names and statement.lineno == statement.end_lineno:
                self._source.replace(statement, ast.unparse(rest))
        if not is_imported:
            self._source.insert_above(statement, _IMPORT)

    def _reexports(self) -> Iterator[tuple[int, str]]:
        for node in self._names.imports:
            if any(what == "GPU" and name in self._exported for name, what in bindings(node)):
                yield node.lineno, "other modules import GPU from here"


def _unused_fallbacks(statement: ast.stmt, unused: set[str]) -> Iterator[Remark]:
    text = f"{_NAME} runs anywhere, so you can remove this import of spaces, with its fallback or flag."
    for node in spaces_imports(statement):
        if node is not statement and all(name in unused for name, _ in bindings(node)):
            yield Remark(node.lineno, text)


def _is_our_import(node: ast.AST) -> bool:
    is_ours = isinstance(node, ast.ImportFrom) and node.module == "gpu_dash"
    return is_ours and any(_defined_name(alias) == _NAME for alias in getattr(node, "names", []))


def _defined_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id if isinstance(node.ctx, ast.Store) else None
    return getattr(node, "asname", None) or getattr(node, "name", None)
