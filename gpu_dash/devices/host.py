"""RAM: this process's own, and what the container allows it."""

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

_FIGURES = re.compile(rb"RssAnon:\s*(\d+).*?RssShmem:\s*(\d+).*?VmData:\s*(\d+)", re.DOTALL)
_FRESH_S = 0.001
"""A reading costs as much as a short call, and a process can touch only a few MB in this time."""


class _Process:
    def __init__(self) -> None:
        self._latest: tuple[float, float, float | None] = (0, 0, None)
        self._file: int | None = None

    def read(self) -> tuple[float, float, float | None]:
        """The time of the reading, and its two figures."""
        if (now := time.monotonic()) >= self._latest[0] + _FRESH_S:
            if self._file is None:
                with contextlib.suppress(OSError):
                    self._file = os.open("/proc/self/status", os.O_RDONLY)
            if self._file is not None and (match := _FIGURES.search(os.pread(self._file, 4096, 0))):
                self._latest = now, (int(match[1]) + int(match[2])) / 1024, int(match[3]) / 1024
            else:
                self._latest = now, psutil.Process().memory_info().rss / MB, None
        return self._latest

    def expire(self) -> None:
        """Have the next `read` take a new reading."""
        self._latest = (0, *self._latest[1:])


_process = _Process()


def reset_after_fork() -> None:
    global _process
    _process = _Process()


def process_mb() -> float:
    """Anonymous and shared pages. Plain RSS would charge a call for paging in mapped weights."""
    return _process.read()[1]


def data_mb() -> float | None:
    """The address space that RLIMIT_DATA bounds. Only Linux counts mapped memory in it."""
    return _process.read()[2]


def trim() -> None:
    """Hand freed pages back to the kernel. While malloc keeps them, a call that reuses them reads 0 MB.

    glibc passes over the top of a thread's heap, up to 64 MB. Only retuning the app's malloc would free that.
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
    machine = psutil.virtual_memory()
    total, free = machine.total, machine.available
    for group in cgroups.limited():
        total, free = min(total, group.limit), min(free, group.free())
    return Reading("cpu", "RAM", total / MB, (total - free) / MB, free / MB, process_mb())
