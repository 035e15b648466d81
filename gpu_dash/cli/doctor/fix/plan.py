"""Works out the swap in all of the app's modules, some of which may get `spaces.GPU` from others."""

from __future__ import annotations

import ast
import bisect
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ..code.parsing import Module
from ..code.project import Project
from .names import Names
from .patch import Change
from .swap import Swap


class Plan:
    """The changes to make. If they `will_be_written`, the remarks give the lines of the changed files."""

    def __init__(self, folder: Path, project: Project, will_be_written: bool) -> None:
        self.changes: dict[str, Change] = {}
        self.remarks = [
            f"{found.file}:{found.line or 1}: Not swapped. {found.text}" for found in project.findings
        ]
        self._folder, self._will_be_written = folder, will_be_written
        aliases = {
            module.file: Names(module.tree).aliases for module in project.modules if "GPU" in module.source
        }
        exported, imported_aliases = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        for module in project.modules:
            for file, alias in _own_imports(project, module):
                exported[file].add(alias.name)
                if alias.name in aliases.get(file, ()):
                    imported_aliases[module.file].add(alias.asname or alias.name)
        for file in dict.fromkeys([*aliases, *imported_aliases]):
            self._swap(file, exported[file], imported_aliases[file])

    def _swap(self, file: str, exported: set[str], imported_aliases: set[str]) -> None:
        path = (self._folder / file).resolve()
        try:
            if not path.is_relative_to(self._folder):
                raise ValueError("it is outside this folder")
            swap = Swap(before := path.read_bytes(), exported)
            after = swap.apply(imported_aliases)
        except (OSError, SyntaxError, ValueError, RecursionError) as error:
            self.remarks.append(f"{file}:1: Swap this file by hand. It could not be rewritten: {error}.")
            return
        origins = swap.origins()
        if after != before:
            target = path.relative_to(self._folder).as_posix()  # A link stays a link.
            self.changes[target] = Change(target, before, after, origins)
        for line, text in sorted(swap.remarks):
            shown = bisect.bisect_left(origins, line) if self._will_be_written else line
            self.remarks.append(f"{file}:{shown}: {text}")


def _own_imports(project: Project, module: Module) -> Iterator[tuple[str, ast.alias]]:
    """Yield each name that a module imports from one of the app's files, after that file."""
    for node in ast.walk(module.tree):
        if isinstance(node, ast.ImportFrom):
            path = project.locate(node.module or "", node.level, module.file)
            if file := path and project.file_of(path):
                yield from ((file, alias) for alias in node.names)
