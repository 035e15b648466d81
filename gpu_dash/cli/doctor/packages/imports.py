"""Finds imports that nothing installs on the Space.

Only the packages in `catalog` are understood. Any other package may install anything, under any name. So the
level of a finding falls, down to silence, with each thing that is not known.
"""

from __future__ import annotations

import ast
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from .. import Finding
from ..code.project import Import, Project
from ..files import shorten
from ..runtime import Runtime
from . import catalog, releases
from .requirements import FILE, Entry, Requirements

_RULE = "missing-requirement"
_SAMPLE_URL = "HOST/OWNER"
_IN_SOME_PYTHONS = """__main__ aifc asynchat asyncore audioop binhex cgi cgitb chunk crypt distutils imghdr
    imp lib2to3 mailcap nis nntplib pipes smtpd sndhdr sunau telnetlib tomllib uu xdrlib"""
_STANDARD = sys.stdlib_module_names.union(_IN_SOME_PYTHONS.split())
_NOT_IN_PYTHON = {"3.10": {"tomllib"}, "3.12": {"asynchat", "asyncore", "binhex", "imp", "smtpd"}}
_INSTALLS_AT_START = re.compile(
    r"""\bpip3?\b["', ]+install\b|\bgit\b["', ]+clone\b|setup\.py\b|\w\.sh\b|sys\.modules\["""
)
_IMPORT_NAMES = {"cv2": "cv2", "pil": "PIL", "skimage": "skimage", "sklearn": "sklearn", "yaml": "yaml"}
"""Import names that people list by mistake, and that pip cannot install."""


def check(project: Project, folder: Path, entries: Sequence[Entry], runtime: Runtime) -> Iterator[Finding]:
    yield from _check_names(entries)
    entries = [*entries, *Requirements(folder, runtime.python, "pre-requirements.txt").entries]
    first_imports: dict[str, Import] = {}
    for each in sorted(project.external_imports(), key=lambda each: not each.is_certain):
        first_imports.setdefault(each.name.partition(".")[0], each)
    if (ours := first_imports.pop("gpu_dash", None)) and not _installs_gpu_dash(folder, entries):
        text = f"{ours.file} imports gpu_dash, but requirements.txt does not install it, so the import fails."
        cure = "Add its git URL, as in `gpu-dash @ git+https://…`, or copy the gpu_dash folder here."
        if any(_SAMPLE_URL in entry.text for entry in entries):
            cure = f"Replace {_SAMPLE_URL} in its git URL with the place of gpu_dash's repository."
        yield Finding("problem", text, cure, _RULE, ours.file, ours.line)
    environment = _Environment(entries, runtime, project)
    yield from _check_copy_of_gpu_dash(project, folder, environment)
    deferred = _imports_in_functions(project)
    for module, each in first_imports.items():
        finding = environment.check_import(module, each)
        if finding and each.is_certain:
            yield finding
        elif finding and finding.level == "problem" and (each.file, each.line) in deferred:
            yield finding.at_most_warning()


def _imports_in_functions(project: Project) -> set[tuple[str, int]]:
    """Return the imports that run whenever a function of the app's main file does, under no `try` or `if`."""
    return {
        (module.file, statement.lineno)
        for module in project.modules[:1]
        for function in module.tree.body
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef)
        for statement in function.body
        if isinstance(statement, ast.Import | ast.ImportFrom)
    }


def _check_copy_of_gpu_dash(project: Project, folder: Path, environment: _Environment) -> Iterator[Finding]:
    missing = ", ".join(
        sorted(catalog.with_dependencies(["gpu-dash"]) - {"gpu-dash"} - environment.installed)
    )
    if (
        missing
        and os.path.isdir(folder / "gpu_dash")
        and any("gpu_dash" in each.source for each in project.modules)
    ):
        text = f"The gpu_dash folder needs {missing}. Without them, the dashboard or its metrics fail."
        yield Finding("warning", text, "Add them to requirements.txt.", _RULE, FILE, 1)


def installs_gpu_dash(folder: Path) -> bool:
    return _installs_gpu_dash(folder, Requirements(folder, "3.10.0").entries)


def _installs_gpu_dash(folder: Path, entries: Sequence[Entry]) -> bool:
    """A repository may have any name, so any URL counts, except a known package's and the docs' sample."""
    return os.path.isdir(folder / "gpu_dash") or any(
        entry.name == "gpu-dash"
        or (entry.url and _SAMPLE_URL not in entry.url and not catalog.is_known(entry.name))
        for entry in entries
    )


def _check_names(entries: Sequence[Entry]) -> Iterator[Finding]:
    for entry in entries:
        if entry.name in _IMPORT_NAMES and not entry.url and not entry.specifier:
            cure = f"Write {catalog.providers(_IMPORT_NAMES[entry.name])[0]}."
            yield entry.problem("invalid-requirement", "the name of an import, so the build fails", cure)


class _Environment:
    """What is installed on the Space, as far as that is known."""

    def __init__(self, entries: Sequence[Entry], runtime: Runtime, project: Project) -> None:
        gradios = releases.installed_with("gradio", runtime.gradio, runtime.python)
        names = [*catalog.IMAGE, *(canonicalize_name(each.name) for each in gradios)]
        self.installed = catalog.with_dependencies(names + [entry.name for entry in entries])
        self._unknown = [
            entry.name or entry.text
            for entry in entries
            if entry.name not in names and (entry.extras or not catalog.is_known(entry.name))
        ]
        self._python = runtime.python.rpartition(".")[0]
        self._has_unknown_paths = project.has_unknown_paths
        for module in project.modules:
            if _INSTALLS_AT_START.search(module.source):
                self._unknown.append(f"a command in {module.file}")
                self.installed |= catalog.with_dependencies(_words_in_strings(module.tree))

    def check_import(self, module: str, where: Import) -> Finding | None:
        """Return a finding if a module that the app imports may not be installed."""
        fails = "the app fails at its start" if where.is_certain else "this function fails when it is called"
        packages, start = catalog.providers(module), f"{where.file} imports {shorten(module)}"
        place = (_RULE, where.file, where.line)
        if module in _NOT_IN_PYTHON.get(self._python, ()):
            text = f"{start}, which Python {self._python} does not have, so {fails}."
            return Finding("problem", text, "Change python_version, or use another module.", *place)
        if module in _STANDARD or not self.installed.isdisjoint(packages):
            return None
        text = f"{start}, but requirements.txt does not list it"
        if catalog.is_known(packages[0]):
            cure = f"Add {packages[0]} to requirements.txt."
            if not self._unknown:
                return Finding("problem", f"{text}, so {fails}.", cure, *place)
            others = shorten(", ".join(self._unknown))
            return Finding(
                "note", f"{text}. The app starts only if one of these installs it: {others}.", cure, *place
            )
        if self._unknown or self._has_unknown_paths:
            return None
        cure = "Add the package that provides it to requirements.txt, or add the module to this folder."
        return Finding("warning", f"{text}, so the app will probably fail at its start.", cure, *place)


def _words_in_strings(tree: ast.AST) -> set[str]:
    """Return whatever could be a package's name in a module's commands."""
    strings = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    words = {word for text in strings if isinstance(text, str) for word in re.findall(r"[\w-]+", text)}
    return set(map(canonicalize_name, words))
