"""RAM: this process's own, and what the container allows it."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from .base import MB, Reading

_OWN_PAGES = re.compile(rb"RssAnon:\s*(\d+).*?RssShmem:\s*(\d+)", re.DOTALL)

# By cgroup version: the files of the limit and the usage, and the prefix of the totals in memory.stat.
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_V2 = ("memory.max", "memory.current", "")


def process_mb() -> float:
    """Anonymous and shared pages. Plain RSS would charge a call for paging in mapped weights."""
    status = _status_file(os.getpid())
    match = status is not None and _OWN_PAGES.search(os.pread(status, 4096, 0))
    if match:
        return (int(match[1]) + int(match[2])) / 1024
    return psutil.Process().memory_info().rss / MB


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
    for limit, used in cgroup_limits():
        total, free = min(total, limit), min(free, max(0, limit - used))
    return Reading("cpu", "RAM", total / MB, process_mb(), free / MB)


def cgroup_limits(root: Path = Path("/")) -> Iterator[tuple[int, int]]:
    """The limit and usage, in bytes, of each cgroup that bounds this process. Page cache counts as free."""
    for folder, (limit_file, usage_file, prefix) in _cgroups(root):
        try:
            limit = int((folder / limit_file).read_text())
            usage = int((folder / usage_file).read_text())
            stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            cache = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
        except (OSError, ValueError):  # No limit here is spelled "max".
            continue
        yield limit, usage - cache


def _cgroups(root: Path) -> Iterator[tuple[Path, tuple[str, str, str]]]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        # A container may see its own group at the mount's root, and any ancestor may set the limit.
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            yield mount / group, _V1 if controllers else _V2
