"""Imports point one way, and what belongs to other libraries stays in its own modules."""

import ast
import functools
import re
from pathlib import Path

import pytest
from support.processes import ROOT

PACKAGE = ROOT / "gpu_dash"

ORDER = [
    "errors",
    "core",
    "compat",
    "devices emulator",
    "profiling",
    "config limits",
    "history runners",
    "durations scheduling",
    "insights jobs",
    "runtime",
    "manager",
    "dashboard decorator",
    "__init__ cli",
    "__main__ pytest_plugin",
]
"""Lowest first. A package imports only from the lines above its own."""
LEVEL = {name: level for level, names in enumerate(ORDER) for name in names.split()}

USERS = {
    "gradio": {"compat", "dashboard"},
    "spaces": {"compat"},
    "pynvml": {"devices"},
    "sqlite3": {"history"},
    "plotly": set(),
    "pytest": {"pytest_plugin"},
}


@functools.cache
def sources():
    """List each source file's path inside the package, and the nodes of its syntax tree."""
    paths = PACKAGE.rglob("*.py")
    return [(path.relative_to(PACKAGE), list(ast.walk(ast.parse(path.read_bytes())))) for path in paths]


def imports():
    """Yield the importing package, the imported one, and whether that is ours."""
    for path, nodes in sources():
        parts = path.with_suffix("").parts
        for node in nodes:
            if isinstance(node, ast.Import):
                yield from ((parts[0], alias.name.partition(".")[0], False) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = [*parts[: -node.level or 0], *filter(None, (node.module or "").split("."))]
                yield from ((parts[0], (base or [alias.name])[0], node.level > 0) for alias in node.names)


def files_that_call(name):
    return {
        path.as_posix()
        for path, nodes in sources()
        for node in nodes
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == name
    }


def test_imports_point_one_way():
    names = {
        path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()
    }
    assert names == LEVEL.keys()
    assert not {(a, b) for a, b, is_ours in imports() if is_ours and a != b and LEVEL[b] >= LEVEL[a]}


@pytest.mark.parametrize("library", USERS)
def test_a_library_is_imported_only_where_it_belongs(library):
    assert {user for user, name, is_ours in imports() if name == library and not is_ours} == USERS[library]


def test_only_the_lifecycle_changes_a_calls_state():
    assert files_that_call("move_to") == {"runtime/lifecycle.py"}


def test_every_fork_hook_is_in_the_one_list():
    assert files_that_call("register_at_fork") == {"runtime/fork_hooks.py"}
    listed = (PACKAGE / "runtime/fork_hooks.py").read_text(encoding="utf-8")
    resetting = [
        path.stem
        for path, nodes in sources()
        if any(getattr(node, "name", None) == "reset_after_fork" for node in nodes)
    ]
    assert resetting and [name for name in resetting if f" {name}.reset_after_fork," not in listed] == []


def test_other_libraries_are_patched_only_in_compat_and_the_emulator():
    patching = set()
    for path, nodes in sources():
        libraries = {"torch", "gradio", "spaces"}
        libraries |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        for node in nodes:
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                target = ast.unparse(node)
                if re.match(r"\w+", target)[0] in libraries and not re.fullmatch(r"sys\.\w+", target):
                    patching.add(path.parts[0])
    assert patching == {"compat", "emulator"}


def test_the_architecture_page_lists_every_package_and_every_module_of_compat():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    names = [f"`{path.parent.name}/`" for path in PACKAGE.glob("*/__init__.py")]
    names += [f"`{path.stem}`" for path in (PACKAGE / "compat").glob("[a-z]*.py")]
    assert [name for name in names if name not in page] == []


def test_the_folders_of_tests_mirror_the_packages():
    folders = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}
    by_what_they_need = {Path("gpu"), Path("dashboard/browser"), Path("upgrade")}
    assert {folder for folder in folders if not (PACKAGE / folder).is_dir()} == by_what_they_need
