"""Finds the app's own source files, and the git commit that they were checked out from."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from ...core.source_files import is_app_file

_MAX_FILES = 1000
_IMPORT = re.compile(
    r"^[ \t]*(?:from[ \t]+([.\w]+)[ \t]+)?import[ \t]+(\([\w\s,]*|[\w., \t*]+)", re.MULTILINE
)
"""Finds imports without `ast`, which is far slower, and would repeat the file's syntax warnings."""
_COMMIT = re.compile(r"[0-9a-f]{40,64}")


def app_globals(modules: Sequence[object]) -> dict[Path, dict[str, Any]]:
    """Return the global variables of each of the app's own modules, by the module's file."""
    found = {}
    for module in modules:
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module.
            file = names.get("__file__")
            if isinstance(file, str) and file.endswith(".py") and is_app_file(file) and os.path.isfile(file):
                found[Path(os.path.abspath(file))] = names
    return found


def hash_files(imported: Sequence[Path]) -> dict[str, str]:
    """Return a hash of each of these files, and of the app's files that they import, by relative path.

    Imports are followed so that a module counts even if a function imports it only when it runs.
    """
    folders = {os.path.join(os.path.abspath(entry), "") for entry in sys.path if isinstance(entry, str)}
    roots = sorted(filter(is_app_file, folders), reverse=True)
    files = sorted(map(str, imported))
    seen, hashes, finder = set(files), {}, _ModuleFinder(roots)
    for file in files:
        with contextlib.suppress(OSError):
            name = next(
                (file[len(root) :] for root in roots if file.startswith(root)), os.path.basename(file)
            )
            hashes[name.replace(os.sep, "/")], modules = _read(file, os.stat(file).st_mtime_ns)
            for other in (other for module in modules for other in finder.files_of(module, file)):
                if other not in seen and len(files) < _MAX_FILES and is_app_file(other):
                    seen.add(other)
                    files.append(other)
    return hashes


@functools.lru_cache(_MAX_FILES)
def _read(file: str, modified_ns: int) -> tuple[str, list[str]]:
    """Return a file's hash, and the dotted names that it imports. A relative name keeps its leading dots."""
    source = Path(file).read_text(encoding="utf-8", errors="surrogateescape")
    modules = {
        package + "." * (bool(package) and not package.endswith(".")) + name
        for package, names in _IMPORT.findall(source)
        for name in re.findall(r"(?:^\(?|,)\s*([\w.]+)", names) or [""]
    }
    return hashlib.sha256(source.encode(errors="surrogateescape")).hexdigest()[:12], sorted(modules)


class _ModuleFinder:
    """Finds the files of modules without importing them. It lists each folder only once."""

    def __init__(self, roots: Sequence[str]) -> None:
        self._roots = roots
        self._listings: dict[str, set[str]] = {}
        self._searched: set[str] = set()

    def files_of(self, module: str, importer: str) -> Iterator[str]:
        """Yield the files that importing `module` would run, unless it has been looked for before."""
        if level := len(module) - len(module.lstrip(".")):
            yield from self._files_along(os.path.normpath(os.path.join(importer, *[".."] * level)), module)
        elif module not in self._searched:
            self._searched.add(module)
            yield from (file for root in self._roots for file in self._files_along(root, module))

    def _files_along(self, folder: str, module: str) -> Iterator[str]:
        for part in filter(None, module.split(".")):
            if f"{part}.py" in self._listing(folder):
                yield os.path.join(folder, f"{part}.py")
            if part not in self._listing(folder):
                return
            if "__init__.py" in self._listing(folder := os.path.join(folder, part)):
                yield os.path.join(folder, "__init__.py")

    def _listing(self, folder: str) -> set[str]:
        if folder not in self._listings:
            self._listings[folder] = set()
            with contextlib.suppress(OSError):
                self._listings[folder] = set(os.listdir(folder))
        return self._listings[folder]


def commit(folder: Path) -> str | None:
    """Return the commit of the git checkout that contains `folder`, if there is one.

    It does not run git, because a worker that was forked meanwhile would keep git's output pipe open.
    """
    with contextlib.suppress(OSError, StopIteration, UnicodeError):
        git = next(path for parent in (folder, *folder.parents) if (path := parent / ".git").exists())
        if git.is_file():  # A worktree or a submodule.
            git = git.parent / git.read_text().removeprefix("gitdir:").strip()
        head = (git / "HEAD").read_text().strip()
        if (ref := head.removeprefix("ref:").strip()) != head:
            if (git / "commondir").exists():
                git /= (git / "commondir").read_text().strip()
            if (git / ref).exists():
                head = (git / ref).read_text().strip()
            else:
                packed = (git / "packed-refs").read_text().splitlines()
                head = next(line for line in packed if line.endswith(f" {ref}")).partition(" ")[0]
        return head if _COMMIT.fullmatch(head) else None
    return None
