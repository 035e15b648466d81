"""The RAM of the programs that a worker has started, and of their own children."""

from __future__ import annotations

import contextlib
import os
import time

import psutil

from .base import MB

_REST_S = 0.03
_REST_FACTOR = 5
"""Reading a large process takes milliseconds, so the next reading waits this many times as long."""


def may_exist() -> bool:
    """Whether this process may have children. Asking is far cheaper than listing them."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    except AttributeError:  # This system has no `waitid`.
        pass
    return True


class ChildrenMeter:
    """Measures how much the children have grown since it was made."""

    def __init__(self) -> None:
        self.used_mb = 0.0
        self._before = self._last = _read()
        self._due_at = 0.0

    def sample(self) -> None:
        began = time.monotonic()
        if began < self._due_at:
            return
        now = _read()
        # Between `vfork` and `exec` a child shows all of its parent's pages, so one reading is not enough.
        steady = {pid: min(size, self._last.get(pid, 0)) for pid, size in now.items()}
        self.used_mb = sum(max(0, size - self._before.get(pid, 0)) for pid, size in steady.items()) / MB
        self._last = now
        self._due_at = began + max(_REST_S, _REST_FACTOR * (time.monotonic() - began)) if now else 0.0


def _read() -> dict[int, int]:
    """The bytes of each descendant, without the pages that it shares with its parent or maps from files."""
    sizes = {}
    for child in psutil.Process().children(recursive=True) if may_exist() else ():
        with contextlib.suppress(psutil.Error):
            memory = child.memory_full_info()
            sizes[child.pid] = min(memory.uss, memory.rss - getattr(memory, "shared", 0))
    return sizes
