"""Prints the emulator's own warnings, from the web server's process or from a worker."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback

from ..core.source_files import is_gpu_dash_file, is_library_file
from ..core.text import printable

_said: set[str] = set()


def warn(text: str) -> None:
    """Print a warning, unless this process has already printed it."""
    if text not in _said:
        _said.add(text)
        # A forked worker could wait for ever on the lock of `sys.stderr`.
        with contextlib.suppress(OSError):
            os.write(2, f"* Emulator: {printable(text)}\n".encode(errors="backslashreplace"))


def app_line() -> str:
    """Return the innermost running line of the app's own code, such as "app.py:12"."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if is_app_file(path := frame.f_code.co_filename):
            return f"{os.path.basename(path)}:{line}"
    return "a library's own thread"


def is_app_file(path: str) -> bool:
    return not (is_library_file(path) or is_gpu_dash_file(path))


def is_called_by_app() -> bool:
    """Return whether the function that calls this one was itself called by the app's own code."""
    return is_app_file(sys._getframe(2).f_code.co_filename)
