"""A lock around the use of SQLite that a fork waits for.

SQLite has mutexes of its own. If a thread held one at a fork, the worker would hang in any use of SQLite.
"""

from __future__ import annotations

import threading
import time
import weakref

_FORK_WAIT_S = 0.5
"""A thread that has been in SQLite for longer is waiting for a disk, and holds none of its mutexes."""

_gates: weakref.WeakValueDictionary[int, ForkLock] = weakref.WeakValueDictionary()
_forking = threading.local()


class ForkLock:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.entered_at: list[float] = []
        _gates[id(self)] = self

    def __enter__(self) -> None:
        self.lock.acquire()
        self.entered_at.append(time.monotonic())

    def __exit__(self, *_: object) -> None:
        self.entered_at.pop()
        self.lock.release()


def acquire_all() -> None:
    _forking.shut = []
    for reference in _gates.valuerefs():
        if (gate := reference()) is not None:
            busy_s = time.monotonic() - min(gate.entered_at, default=time.monotonic())
            if gate.lock.acquire(timeout=max(0, _FORK_WAIT_S - busy_s)):
                _forking.shut.append(gate)


def release_all() -> None:
    while _forking.shut:
        _forking.shut.pop().lock.release()


def reset_after_fork() -> None:
    release_all()
    _gates.clear()
