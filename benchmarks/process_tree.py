"""Measures the memory of a tree of processes, and kills the tree before the machine runs short."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import psutil

from gpu_dash.devices import host
from gpu_dash.devices.base import MB

_CHECK_EVERY_S = 0.5


class OutOfRoom(Exception):
    pass


def members(root: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return [root, *root.children(recursive=True)]
    return []


def memory_mb(root: psutil.Process) -> float:
    """Return the tree's PSS, in which a page that forked workers share counts once."""
    total = 0
    for process in members(root):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / MB


@contextlib.contextmanager
def guarded(root: psutil.Process, most_mb: float, least_free_mb: float) -> Iterator[None]:
    """Kill the tree if it passes `most_mb`, or if free RAM falls under `least_free_mb`.

    The block then ends with `OutOfRoom`, whatever the kill made it raise.
    """
    ended, reasons = threading.Event(), list[str]()

    def watch() -> None:
        while not ended.wait(_CHECK_EVERY_S):
            used_mb, free_mb = memory_mb(root), host.read().free_mb or 0
            if used_mb > most_mb or free_mb < least_free_mb:
                reasons.append(f"Stopped: the processes used {used_mb:,.0f} MB, with {free_mb:,.0f} MB free.")
                ended.set()
                for process in members(root):
                    with contextlib.suppress(psutil.Error):
                        process.kill()

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
        if reasons:
            raise OutOfRoom(reasons[0])
