"""Keeps one copy of the package in Gradio's reload mode (`gradio app.py`).

At each save, Gradio removes the modules in the app's folder from `sys.modules`. If gpu_dash lies there, the
app would import it again, and get a second engine while the health route stayed on the first.
"""

from __future__ import annotations

import sys
from types import ModuleType

_HOLDER = "_gpu_dash_first_import"
"""A module with no file, which Gradio therefore leaves in `sys.modules`."""


def keep_first_import(package_name: str) -> None:
    """Put the modules of the package's first import back. Call this before the package imports any more."""
    package = sys.modules[package_name]
    holder = sys.modules.setdefault(_HOLDER, ModuleType(_HOLDER))
    first = vars(holder).setdefault(str(package.__file__), package)
    if first is not package:
        _restore(first)


def _restore(module: ModuleType) -> None:
    """Put a module and its submodules back in `sys.modules`.

    Each submodule is an attribute of its package.
    """
    sys.modules[module.__name__] = module
    for name, value in list(vars(module).items()):
        if isinstance(value, ModuleType) and value.__name__ == f"{module.__name__}.{name}":
            _restore(value)
