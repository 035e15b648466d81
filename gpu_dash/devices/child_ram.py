"""Measures the RAM of a worker's subprocesses, including their descendants."""

from __future__ import annotations

import contextlib
import os
import time

import psutil

from .base import MB

_MIN_INTERVAL_S = 0.03
_INTERVAL_FACTOR = 5
"""The interval between readings is at least this many times the duration of the last reading.

Reading a large process's memory use takes milliseconds, so this limits the CPU time spent on readings.
"""


def may_have_children() -> bool:
    """Return False if this process certainly has no children. This is much faster than listing them."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    except AttributeError:  # This system has no `waitid`.
        pass
    return True


class ChildrenMeter:
    """Measures how much the subprocesses' RAM has grown since the meter was created."""

    def __init__(self) -> None:
        self.used_mb = 0.0
        self._before = self._last = _descendant_sizes()
        self._due_at = 0.0

    def sample(self) -> None:
        began = time.monotonic()
        if began < self._due_at:
            return
        sizes_now = _descendant_sizes()
        # Between `vfork` and `exec` a child briefly appears to use all of its parent's memory. To ignore that
        # spike, take the lower of the last two readings.
        confirmed = {pid: min(size, self._last.get(pid, 0)) for pid, size in sizes_now.items()}
        self.used_mb = sum(max(0, size - self._before.get(pid, 0)) for pid, size in confirmed.items()) / MB
        self._last = sizes_now
        self._due_at = (
            began + max(_MIN_INTERVAL_S, _INTERVAL_FACTOR * (time.monotonic() - began)) if sizes_now else 0.0
        )


def _descendant_sizes() -> dict[int, int]:
    """Return each descendant's RAM in bytes, by pid. Shared pages and mapped files are not counted."""
    sizes = {}
    for child in psutil.Process().children(recursive=True) if may_have_children() else ():
        with contextlib.suppress(psutil.Error):
            memory = child.memory_full_info()
            sizes[child.pid] = min(memory.uss, memory.rss - getattr(memory, "shared", 0))
    return sizes
