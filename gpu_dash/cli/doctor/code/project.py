"""Finds and parses the app's own modules, by following its imports as Python would."""

from __future__ import annotations

import ast
import os
import posixpath
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from .. import Finding
from . import imports
from .parsing import INSTALL_THEM, Module, Parser

LIBRARIES = ("gpu_dash", "spaces")
"""These packages are never read, even if the app's folder has a copy."""
_MAX_ROOTS = 16
_MAX_IMPORTS = 10_000
_MAX_PASSES = 3
_MAX_NAME_PARTS = 20


class Import(NamedTuple):
    """An import of a module that is not the app's own."""

    name: str
    """The module's full dotted name."""
    file: str
    line: int
    is_certain: bool
    """Whether the import surely runs when the app starts."""


class _Statement(NamedTuple):
    """One module that an import statement names. `level` counts the dots of a relative import."""

    name: str
    level: int
    members: list[str]
    module: Module
    line: int
    is_certain: bool


class Project:
    """The app's file, and the app's own modules that it imports directly or indirectly.

    If `app_file` is not a regular file, the project has no modules and no findings.
    """

    def __init__(self, folder: Path, app_file: str) -> None:
        self.app_file = posixpath.normpath(app_file)
        self.modules: list[Module] = []
        """The modules that could be parsed, with the app's file first."""
        self.findings: list[Finding] = []
        """One finding for each file that could not be parsed."""
        self.has_unknown_paths = False
        """Whether `sys.path` gets a folder that is not here, so an "external" import may come from it."""
        self.folder = folder
        self._roots = list(dict.fromkeys([posixpath.dirname(self.app_file) or ".", "."]))
        self._parser = Parser(folder)
        self._parsed: dict[str, Module | None] = {}
        self._listings: dict[str, set[str]] = {}
        self._found_roots: dict[tuple[str, int], str | None] = {}
        self._paths: set[str] = set()
        self._statements: list[_Statement] = []
        self._certain_files = {self.app_file}
        """The files that are surely imported when the app starts."""
        started_s = time.thread_time()
        if os.path.isfile(folder / app_file):
            self._read_all()
        self.parse_s = time.thread_time() - started_s
        """The CPU seconds that reading took."""

    def external_imports(self) -> Iterator[Import]:
        for statement in self._statements:
            top = statement.name.partition(".")[0]
            if not (statement.level or self._files(statement) or (top == "gpu_dash" and self._has(".", top))):
                is_certain = statement.is_certain and statement.module.file in self._certain_files
                yield Import(statement.name, statement.module.file, statement.line, is_certain)

    def module(self, file: str) -> Module | None:
        return self._parsed.get(file)

    def locate(self, name: str, level: int, importer: str) -> str | None:
        """Return the path, without ".py", of the app's own module or package that `importer` calls `name`."""
        parts = name.split(".") if name else []
        if level:
            return posixpath.normpath(posixpath.join(importer, *[".."] * level, *parts))
        if parts[0] in LIBRARIES or len(parts) > _MAX_NAME_PARTS:
            return None
        return posixpath.normpath(posixpath.join(root, *parts)) if (root := self._root_of(parts[0])) else None

    def _root_of(self, top: str) -> str | None:
        """Return the folder on `sys.path` that has this name. A package without __init__.py comes last."""
        if (key := (top, len(self._roots))) not in self._found_roots:
            roots = [root for root in self._roots if self._has(root, top, top + ".py")]
            self._found_roots[key] = min(
                roots, key=lambda root: self.file_of(f"{root}/{top}") is None, default=None
            )
        return self._found_roots[key]

    def is_own(self, name: str, importer: str) -> bool:
        """Return whether an absolute import is of the app's code, which a folder of data is not."""
        path = self.locate(name, 0, importer)
        return path is not None and (
            self.exists(path) or self.file_of(path.rsplit("/", name.count("."))[0]) is not None
        )

    def exists(self, path: str) -> bool:
        """Return whether `path` is a module that the app imports, or a package with one."""
        return path in self._paths

    def file_of(self, path: str) -> str | None:
        """Return the file that holds the code of the module or package at `path`."""
        for file in (posixpath.join(path, "__init__.py"), path + ".py"):
            folder, name = posixpath.split(file)
            if self._has(folder or ".", name):
                return posixpath.normpath(file)
        return None

    def _has(self, folder: str, *names: str) -> bool:
        if folder not in self._listings:
            try:
                is_inside = not folder.startswith(("..", "/"))
                self._listings[folder] = set(os.listdir(self.folder / folder) if is_inside else ())
            except (OSError, ValueError):
                self._listings[folder] = set()
        return not self._listings[folder].isdisjoint(names)

    def _files(self, statement: _Statement) -> list[str]:
        """Return the app's files that a statement runs: its module, the packages above it, and submodules."""
        path = self.locate(statement.name, statement.level, statement.module.file)
        if path is None:
            return []
        above = [
            path.rsplit("/", up)[0] for up in range(min(statement.name.count("."), _MAX_NAME_PARTS), -1, -1)
        ]
        below = [
            posixpath.join(path, member)
            for member in statement.members
            if self._has(path, member, member + ".py")
        ]
        return [file for file in map(self.file_of, above + below) if file]

    def _read_all(self) -> None:
        self._read(self.app_file)
        for _ in range(_MAX_PASSES):  # A new folder on `sys.path` can resolve an earlier import.
            roots = len(self._roots)
            for statement in self._statements:  # The list grows as modules are read.
                for file in self._files(statement):
                    self._read(file)
            if roots == len(self._roots):
                break
        self._find_certain_files()
        self.findings += [
            found if found.file in self._certain_files else found.at_most_warning()
            for found in self._parser.findings
        ]

    def _read(self, file: str) -> None:
        if file in self._parsed:
            return
        self._paths.update([file.removesuffix(".py"), *map(str, PurePosixPath(file).parents)])
        module = self._parsed[file] = self._parser.parse(file)
        if module is None:
            return
        self.modules.append(module)
        for folder in imports.added_folders(module):
            self._add_root(folder)
        for statement in _import_statements(module, is_main=file == self.app_file):
            if len(self._statements) == _MAX_IMPORTS:
                self._refuse_more_imports(statement)
                break
            self._statements.append(statement)

    def _refuse_more_imports(self, statement: _Statement) -> None:
        if not self.findings:
            text = f"The app has over {_MAX_IMPORTS:,} imports, so the later ones were not checked."
            self.findings.append(
                Finding("note", text, INSTALL_THEM, "code-not-checked", statement.module.file, statement.line)
            )

    def _add_root(self, folder: str | None) -> None:
        root = None if folder is None else posixpath.normpath(folder.removeprefix("/home/user/app/"))
        if root is None or len(self._roots) == _MAX_ROOTS or not os.path.isdir(self.folder / root):
            self.has_unknown_paths = True
        elif root not in self._roots:
            self._roots.append(root)

    def _find_certain_files(self) -> None:
        imported = defaultdict[str, list[str]](list)
        for statement in self._statements:
            if statement.is_certain:
                imported[statement.module.file] += self._files(statement)
        pending = [self.app_file]
        while pending:
            files = imported.pop(pending.pop(), [])
            self._certain_files.update(files)
            pending += files


def _import_statements(module: Module, is_main: bool) -> Iterator[_Statement]:
    for node, is_certain in imports.statements(module.tree.body, is_main):
        if isinstance(node, ast.Import):
            yield from (
                _Statement(alias.name, 0, [], module, node.lineno, is_certain) for alias in node.names
            )
        elif isinstance(node, ast.ImportFrom):
            members = list(dict.fromkeys(alias.name for alias in node.names))
            yield _Statement(node.module or "", node.level, members, module, node.lineno, is_certain)
