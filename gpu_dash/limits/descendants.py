"""CallResult the programs that a worker has started, such as ffmpeg, and the programs that those started."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator

import psutil

_MOST_ROUNDS = 10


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


def kill_below(process: psutil.Process) -> None:
    """Kill every descendant of a process that is stopped, or that is this one.

    Each is stopped first. A child that it started between the search and its death could not be found.
    """
    stopped: set[psutil.Process] = set()
    try:
        for _ in range(_MOST_ROUNDS):
            if not (new := set(find(process)) - stopped):
                break
            stopped |= new
            for program in new:
                with contextlib.suppress(psutil.Error):
                    program.suspend()
    finally:
        for program in stopped:
            with contextlib.suppress(psutil.Error):
                program.kill()


@contextlib.contextmanager
def killing(processes: Iterable[psutil.Process]) -> Iterator[None]:
    """Stop these processes and kill their descendants. The processes themselves die when the block ends.

    Whatever waits for one of them is still waiting during the block, and no descendant can be orphaned in it.
    """
    processes = list(processes)
    try:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.suspend()
                kill_below(process)
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()


def kill_with_theirs(processes: Iterable[psutil.Process]) -> None:
    """Kill these processes and their descendants. psutil sends no signal to an id that has been reused."""
    with killing(processes):
        pass
