"""Measures RAM: how much this process uses, and how much the machine or container has free."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import time
from collections.abc import Callable

import psutil

from . import cgroups
from .base import MB, Reading

_STATUS_FIELDS = re.compile(rb"RssAnon:\s*(\d+).*?RssShmem:\s*(\d+).*?VmData:\s*(\d+)", re.DOTALL)
_MAX_AGE_S = 0.001
"""How long a reading is reused.

Taking a reading costs as much time as a whole short call. Reuse is safe, because a process's RAM can grow by
only a few MB within `_MAX_AGE_S`.
"""


class _ProcessMemory:
    """Reads this process's memory use from /proc, or from psutil where there is no /proc."""

    def __init__(self) -> None:
        self._latest: tuple[float, float, float | None] = (0, 0, None)
        self._file: int | None = None

    def read(self) -> tuple[float, float, float | None]:
        """Return the time of the reading, and the values of `process_mb` and `data_mb`."""
        if (now := time.monotonic()) >= self._latest[0] + _MAX_AGE_S:
            if self._file is None:
                with contextlib.suppress(OSError):
                    self._file = os.open("/proc/self/status", os.O_RDONLY)
            if self._file is not None and (match := _STATUS_FIELDS.search(os.pread(self._file, 4096, 0))):
                self._latest = now, (int(match[1]) + int(match[2])) / 1024, int(match[3]) / 1024
            else:
                self._latest = now, psutil.Process().memory_info().rss / MB, None
        return self._latest

    def expire(self) -> None:
        """Make the next `read` take a new reading."""
        self._latest = (0, *self._latest[1:])


_process = _ProcessMemory()


def reset_after_fork() -> None:
    global _process
    _process = _ProcessMemory()


def process_mb() -> float:
    """Return the size of this process's anonymous and shared pages.

    Plain RSS also includes memory-mapped weights, so reading them from disk would count as the call's memory.
    """
    return _process.read()[1]


def data_mb() -> float | None:
    """Return the size of the address space that RLIMIT_DATA limits, or `None` if not on Linux.

    Only Linux counts mapped memory toward that limit.
    """
    return _process.read()[2]


def trim() -> None:
    """Make malloc return its freed pages to the operating system.

    While malloc keeps those pages, a call can reuse them without growing the process, and is measured as 0
    MB.

    glibc does not release the top of a thread's heap, up to 64 MB. Releasing that too would mean changing the
    app's malloc settings.
    """
    if (malloc_trim := _malloc_trim()) is not None:
        malloc_trim(0)
        _process.expire()


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    try:
        return ctypes.CDLL("libc.so.6").malloc_trim
    except (OSError, AttributeError):
        return None


def read() -> Reading:
    """Return a reading of the machine's RAM, with total and free RAM capped by the container's limits."""
    machine = psutil.virtual_memory()
    total, free = machine.total, machine.available
    for group in cgroups.find_limits():
        total, free = min(total, group.limit), min(free, group.free())
    return Reading("cpu", "RAM", total / MB, (total - free) / MB, free / MB, process_mb())
