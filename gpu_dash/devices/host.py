"""RAM: this process's own, and what the container allows it."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Callable

import psutil

from . import cgroups
from .base import MB, Reading

_OWN_PAGES = re.compile(rb"RssAnon:\s*(\d+).*?RssShmem:\s*(\d+)", re.DOTALL)
_DATA = re.compile(rb"VmData:\s*(\d+)")


def process_mb() -> float:
    """Anonymous and shared pages. Plain RSS would charge a call for paging in mapped weights."""
    if match := _OWN_PAGES.search(_status()):
        return (int(match[1]) + int(match[2])) / 1024
    return psutil.Process().memory_info().rss / MB


def data_mb() -> float | None:
    """The address space that RLIMIT_DATA bounds. Only Linux counts mapped memory in it."""
    match = _DATA.search(_status())
    return None if match is None else int(match[1]) / 1024


def _status() -> bytes:
    file = _status_file(os.getpid())
    return b"" if file is None else os.pread(file, 4096, 0)


@functools.cache
def _status_file(pid: int) -> int | None:
    try:
        return os.open("/proc/self/status", os.O_RDONLY)
    except OSError:
        return None


def trim() -> None:
    """Hand freed pages back to the kernel. While malloc keeps them, a call that reuses them reads 0 MB."""
    if (malloc_trim := _malloc_trim()) is not None:
        malloc_trim(0)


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
    return Reading("cpu", "RAM", total / MB, process_mb(), free / MB)
