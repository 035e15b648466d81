"""Imports point one way, and what belongs to other libraries stays in its own modules."""

import ast
from pathlib import Path

import pytest

import gpu_dash

PACKAGE = Path(gpu_dash.__file__).parent

LAYERS = [
    "_optional environment errors mailboxes plain_text quantities quota records sigterm",
    "_gradio _spaces admission configuration emulator failures",
    "devices status",
    "calls context doctor settings",
    "functions hardware history options roster",
    "durations lifetime runners sharing",
    "dispatcher insights jobs",
    "placement webhook",
    "engine",
    "allocation reservations updates",
    "manager tasks",
    "dashboard shapes",
    "commands decorator",
    "__init__ cli pytest_plugin",
    "__main__",
]
"""Lowest first. A module or package imports only from the lines above its own."""
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}

USERS = {
    "gradio": {"_spaces", "dashboard"},
    "spaces": {"_spaces"},
    "pynvml": {"devices"},
    "sqlite3": {"history"},
    "plotly": set(),
    "pytest": {"pytest_plugin"},
}


def imports():
    """Each as the importing file's top name, the imported one's, and whether that is ours."""
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((parts[0], alias.name.partition(".")[0], False) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = [*parts[: -node.level or 0], *filter(None, (node.module or "").split("."))]
                yield from ((parts[0], (base or [alias.name])[0], node.level > 0) for alias in node.names)


def test_imports_point_one_way():
    names = {
        path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()
    }
    assert names == LEVEL.keys()
    assert not {(a, b) for a, b, is_ours in imports() if is_ours and a != b and LEVEL[b] >= LEVEL[a]}


@pytest.mark.parametrize("library", USERS)
def test_a_library_is_imported_only_where_it_belongs(library):
    assert {user for user, name, is_ours in imports() if name == library and not is_ours} == USERS[library]
