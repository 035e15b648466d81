"""Finds the app's own source files, and the git commit that they were checked out from."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from ...profiling.stacks import is_app_file

_MAX_FILES = 1000
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([.\w]+)[ \t]+)?import[ \t]+(\([\w\s,]*|[\w., \t]+)", re.MULTILINE)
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
    folders = {Path(os.path.abspath(entry)) for entry in sys.path if isinstance(entry, str)}
    roots = sorted((folder for folder in folders if is_app_file(f"{folder}{os.sep}")), reverse=True)
    files, seen, hashes = sorted(imported), set(imported), {}
    for file in files:
        with contextlib.suppress(OSError):
            source = file.read_text(encoding="utf-8", errors="surrogateescape")
            name = next((file.relative_to(root) for root in roots if root in file.parents), Path(file.name))
            hashes[name.as_posix()] = hashlib.sha256(ascii(source).encode()).hexdigest()[:12]
            for other in _imported_files(source, file, roots):
                if other not in seen and len(files) < _MAX_FILES and is_app_file(str(other)):
                    seen.add(other)
                    files.append(other)
    return hashes


def _imported_files(source: str, file: Path, roots: Sequence[Path]) -> Iterator[Path]:
    for package, names in _IMPORT.findall(source):
        level = len(package) - len(package.lstrip("."))
        for root in list(file.parents)[level - 1 : level] if level else roots:
            for name in re.findall(r"(?:^\(?|,)\s*([\w.]+)", names) or [""]:
                yield from _files_along(root, f"{package}.{name}")


def _files_along(folder: Path, module: str) -> Iterator[Path]:
    """Yield the files that importing a dotted name from `folder` would run."""
    for part in filter(None, module.split(".")):
        folder /= part
        yield from (Path(file) for file in (f"{folder}.py", folder / "__init__.py") if os.path.isfile(file))
        if not os.path.isdir(folder):
            break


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
