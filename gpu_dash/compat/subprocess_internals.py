"""The patch of `subprocess.Popen`, through which gpu_dash learns of each subprocess that a call starts."""

from __future__ import annotations

import functools
import subprocess
import sys
from collections.abc import Callable
from typing import Any


@functools.cache
def add_start_hook(hook: Callable[[Any, bool], None]) -> None:
    """Call `hook(popen, started_by_asyncio)` after each subprocess starts. A hook is added only once."""
    original = subprocess.Popen.__init__

    @functools.wraps(original)
    def start(popen: Any, *args: Any, **kwargs: Any) -> None:
        original(popen, *args, **kwargs)
        hook(popen, sys._getframe(1).f_globals.get("__name__", "").startswith("asyncio."))

    subprocess.Popen.__init__ = start  # type: ignore[method-assign,assignment]


def is_abandoned(popen: Any) -> bool:
    """Return whether the app has dropped its last reference to a `Popen` whose process still runs.

    `subprocess` keeps such objects in a private list until their processes end.
    """
    return popen in (getattr(subprocess, "_active", None) or ())
