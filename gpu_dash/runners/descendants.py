"""Ending the programs that a worker has started, such as ffmpeg, and the programs that those started."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import psutil

_MOST_ROUNDS = 10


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
            for child in new:
                with contextlib.suppress(psutil.Error):
                    child.suspend()
    finally:
        for child in stopped:
            with contextlib.suppress(psutil.Error):
                child.kill()


def kill_with_theirs(processes: Iterable[psutil.Process]) -> None:
    """Kill these processes and their descendants. psutil sends no signal to an id that has been reused."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            try:
                process.suspend()
                kill_below(process)
            finally:
                process.kill()
