"""A lock that threads hold while they use SQLite, and that a fork waits for.

SQLite has mutexes of its own. If a thread held one during a fork, any use of SQLite in the worker would hang.
"""

from __future__ import annotations

import threading
import time
import weakref

_FORK_WAIT_S = 0.5
"""A fork does not wait for a thread that has been in SQLite for longer than this.

Such a thread is waiting for a disk, and holds none of SQLite's mutexes.
"""

_locks: weakref.WeakValueDictionary[int, ForkLock] = weakref.WeakValueDictionary()
_forking_thread = threading.local()


class ForkLock:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._entered_at: list[float] = []
        self._waiting_forks: set[int] = set()
        _locks[id(self)] = self

    def __enter__(self) -> None:
        self._lock.acquire()
        self._entered_at.append(time.monotonic())

    def __exit__(self, *_: object) -> None:
        self._entered_at.pop()
        self._lock.release()

    def let_forks_through(self) -> None:
        """Release the lock until the waiting forks are done. The caller must hold it exactly once.

        This is a progress handler for long statements. SQLite calls it between two instructions, where it
        holds only the connection's own mutex. A fork is safe there, because a worker never uses its parent's
        connection.
        """
        self._entered_at[0] = time.monotonic()
        if self._waiting_forks:
            self._lock.release()
            try:
                while self._waiting_forks:
                    time.sleep(0.001)
            finally:
                self._lock.acquire()
                self._entered_at[0] = time.monotonic()

    def acquire_for_fork(self) -> bool:
        busy_s = time.monotonic() - min(self._entered_at, default=time.monotonic())
        try:
            self._waiting_forks.add(threading.get_ident())
            return self._lock.acquire(timeout=max(0, _FORK_WAIT_S - busy_s))
        finally:
            self._waiting_forks.discard(threading.get_ident())

    def release_after_fork(self) -> None:
        self._lock.release()


def acquire_all() -> None:
    _forking_thread.acquired = []
    for reference in _locks.valuerefs():
        if (lock := reference()) is not None and lock.acquire_for_fork():
            _forking_thread.acquired.append(lock)


def release_all() -> None:
    while _forking_thread.acquired:
        _forking_thread.acquired.pop().release_after_fork()


def reset_after_fork() -> None:
    release_all()
    _locks.clear()
