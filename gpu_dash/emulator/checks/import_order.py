"""Stops an app that uses CUDA before it imports `spaces`, as a Space does.

The emulator has imported `spaces` before the app starts, so the client's own check cannot see the order.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from .. import notices

_PACKAGES = ("spaces", "gpu_dash")
_STARTING_CUDA = (
    "current_device",
    "synchronize",
    "get_device_capability",
    "get_device_properties",
    "get_device_name",
)
_CLIENTS_ERROR = "CUDA has been initialized before importing the `spaces` package."


def check() -> None:
    order = _ImportOrder()
    # The client calls this for each tensor that it puts on cuda.
    _call_first(importlib.import_module("spaces.zero.torch.patching"), "empty_fake", order.note_start)
    for name in _STARTING_CUDA:
        _call_first(torch.cuda, name, order.note_direct_start)
    _call_first(torch.cuda, "is_available", order.note_is_available)
    order.hook_imports()


def _call_first(module: object, name: str, note: Callable[[], None]) -> None:
    original = getattr(module, name)

    @functools.wraps(original)
    def noting(*args: Any, **kwargs: Any) -> Any:
        note()
        return original(*args, **kwargs)

    setattr(module, name, noting)


class _ImportOrder:
    def __init__(self) -> None:
        self._is_imported = False
        self._started_at: str | None = None
        self._asked_at: str | None = None
        self._hooks = contextlib.ExitStack()

    def note_start(self) -> None:
        if not self._is_imported:
            self._started_at = self._started_at or notices.app_line()

    def note_direct_start(self) -> None:
        """Note a call that the app makes itself. A library makes it only if it has been told of a GPU."""
        if notices.is_app_file(sys._getframe(2).f_code.co_filename):
            self.note_start()

    def note_is_available(self) -> None:
        if not self._is_imported:
            self._asked_at = self._asked_at or notices.app_line()

    def hook_imports(self) -> None:
        for module, name in ((builtins, "__import__"), (importlib, "import_module")):
            hook = functools.partial(self._import, getattr(module, name))
            self._hooks.enter_context(mock.patch.object(module, name, hook))

    def _import(self, original: Callable[..., Any], /, name: str, *args: Any, **kwargs: Any) -> Any:
        if (package := name.partition(".")[0]) in _PACKAGES and not self._is_imported:
            importer = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
            if importer not in (*_PACKAGES, "gradio"):
                self._is_imported = True
                self._hooks.close()
                self._report_early_use(package)
        return original(name, *args, **kwargs)

    def _report_early_use(self, package: str) -> None:
        cure = f"Import {package} first."
        if line := self._started_at:
            raise RuntimeError(f"{_CLIENTS_ERROR} It was used at {line}. {cure}")
        # torch can be set to answer this question without starting CUDA, so it may do no harm on a Space.
        if line := self._asked_at:
            notices.warn(
                f"{line} leads to torch.cuda.is_available() before {package} is imported. A Space can "
                f'stop for that with "{_CLIENTS_ERROR}" {cure}'
            )
