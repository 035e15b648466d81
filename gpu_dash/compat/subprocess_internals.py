"""The patch of `subprocess.Popen`, through which gpu_dash learns of each subprocess that a call starts."""

from __future__ import annotations

import functools
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

StartHook = Callable[[Any, bool], AbstractContextManager[object]]


@functools.cache
def add_start_hook(hook: StartHook) -> None:
    """Run each `Popen.__init__` inside `with hook(popen, started_by_asyncio)`. A hook is added only once."""
    original = subprocess.Popen.__init__

    @functools.wraps(original)
    def start(popen: Any, *args: Any, **kwargs: Any) -> None:
        with hook(popen, sys._getframe(1).f_globals.get("__name__", "").startswith("asyncio.")):
            original(popen, *args, **kwargs)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign,assignment]


def is_abandoned(popen: Any) -> bool:
    """Return whether the app has dropped its last reference to a `Popen` whose process still runs.

    `subprocess` keeps such objects in a private list until their processes end.
    """
    return popen in (getattr(subprocess, "_active", None) or ())
