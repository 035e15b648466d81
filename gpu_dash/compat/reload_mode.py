"""Keeps one copy of the package in Gradio's reload mode (`gradio app.py`).

At each save, Gradio removes the modules in the app's folder from `sys.modules`. If gpu_dash is located in
that folder, the app would import it again and create a second `Engine`. New calls would then go to the second
engine, while the health route still reported on the first engine.
"""

from __future__ import annotations

import sys
from types import ModuleType

_HOLDER = "_gpu_dash_first_import"
"""The name of a module that holds the first import. It has no file, so Gradio never removes it."""


def keep_first_import(package_name: str) -> None:
    """If the package was imported before, put the modules of that first import back in `sys.modules`.

    Call this before the package imports its other submodules.
    """
    package = sys.modules[package_name]
    holder = sys.modules.setdefault(_HOLDER, ModuleType(_HOLDER))
    first = vars(holder).setdefault(str(package.__file__), package)
    if first is not package:
        _restore(first)


def _restore(module: ModuleType) -> None:
    """Put a module and its submodules back in `sys.modules`.

    The submodules can still be found, because each is an attribute of its package.
    """
    sys.modules[module.__name__] = module
    for name, value in list(vars(module).items()):
        if isinstance(value, ModuleType) and value.__name__ == f"{module.__name__}.{name}":
            _restore(value)
