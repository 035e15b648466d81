"""Finds and kills the descendants of a process, such as an ffmpeg that a worker has started."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator

import psutil

_MAX_ROUNDS = 10


def child(pid: float | None) -> psutil.Process | None:
    """Return the living child of this process that has this id, if there is one."""
    with contextlib.suppress(psutil.Error):
        if pid is not None and (process := psutil.Process(int(pid))).ppid() == os.getpid():
            return process
    return None


def find(process: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error, OSError):
        found: list[psutil.Process] = process.children(recursive=True)
        return found
    return []


def kill_descendants(process: psutil.Process) -> None:
    """Kill every descendant of `process`, which must be suspended or be the current process.

    Each descendant is suspended first. Otherwise it could start a child after the search, and that child
    would be missed.
    """
    stopped: set[psutil.Process] = set()
    try:
        for _ in range(_MAX_ROUNDS):
            if not (new := set(find(process)) - stopped):
                break
            stopped |= new
            for descendant in new:
                with contextlib.suppress(psutil.Error):
                    descendant.suspend()
    finally:
        for descendant in stopped:
            with contextlib.suppress(psutil.Error):
                descendant.kill()


@contextlib.contextmanager
def killing(processes: Iterable[psutil.Process]) -> Iterator[None]:
    """Suspend these processes and kill their descendants, then kill the processes when the block ends.

    With this order, code that waits for one of the processes keeps waiting during the block. Also, no
    descendant loses its parent, which would make it impossible to find.
    """
    processes = list(processes)
    try:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.suspend()
                kill_descendants(process)
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()


def kill_with_descendants(processes: Iterable[psutil.Process]) -> None:
    """Kill these processes and their descendants. psutil never signals a pid that has been reused."""
    with killing(processes):
        pass
