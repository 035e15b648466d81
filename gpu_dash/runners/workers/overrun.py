"""Saves the stack and the list of subprocesses of a call that may run past its ZeroGPU reservation.

The platform kills the worker with no warning, when the reservation ends or some time later. So the stack and
the list are saved repeatedly, starting shortly before the reservation ends. The stack shows where the call
was, and the list says which subprocesses to kill. Nothing here stops the call, which may still finish.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Iterator

import psutil

from ...core import tracebacks
from ...core.call_state import Status
from ...limits import descendants, watchdog
from ...limits.interrupt import Interrupter
from . import serialization

GRANT_LAG_S = 1.0
"""The longest delay between ZeroGPU's scheduler starting a reservation and this process learning of it."""
_SUBPROCESS_POLL_S = 0.25


def _wait_s(status: Status, now: float) -> float:
    """Return the seconds until the platform could kill the worker."""
    return (status.reserved_until or math.inf) - GRANT_LAG_S - now


@contextlib.contextmanager
def saving_stack(call_id: str, status: Status, interrupter: Interrupter) -> Iterator[None]:
    """In a worker, keep the function's stack in a file for as long as the worker could be killed."""
    if status.reserved_until is None:
        yield
        return
    saver = _StackSaver(call_id, status, interrupter)
    watchdog.watch(saver.check)
    try:
        yield
    finally:
        watchdog.unwatch(saver.check)
        saver.close()


class _StackSaver:
    def __init__(self, call_id: str, status: Status, interrupter: Interrupter) -> None:
        self._call_id, self._status, self._interrupter = call_id, status, interrupter
        self._lock = threading.Lock()
        self._written: str | None = None
        self._closed = False

    def check(self, now: float) -> float:
        if (wait_s := _wait_s(self._status, now)) > 0:
            return wait_s
        frames = self._interrupter.frames()
        stack = tracebacks.format_stack(frames) if self._interrupter.armed else None
        with self._lock, contextlib.suppress(OSError):
            if stack is not None and stack != self._written and not self._closed:
                self._written = stack
                draft = serialization.write(stack.encode(), self._call_id)
                # The rename is atomic, so a kill cannot leave half a file.
                os.replace(draft, _path(self._call_id))
        return math.inf

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._written is not None:
                serialization.discard(_path(self._call_id))


def last_stack(call_id: str) -> str | None:
    """Return the stack that the call's worker last saved, if it saved one."""
    with contextlib.suppress(OSError), open(_path(call_id), encoding="utf-8", errors="replace") as file:
        return file.read()
    return None


def _path(call_id: str) -> str:
    return serialization.path_of(call_id, "stack")


class Subprocesses:
    """Tracks a worker's subprocesses from the web process. They cannot be found once the worker is dead."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self._found: set[psutil.Process] = set()
        self._looked_at = -math.inf

    def check(self, now: float) -> float:
        is_due = _wait_s(self._status, now) <= 0 and now >= self._looked_at + _SUBPROCESS_POLL_S
        if is_due and (worker := descendants.child(self._status.pid)) is not None:
            running = {process for process in self._found if process.is_running()}
            self._found = running.union(descendants.find(worker))
            self._looked_at = now
        return math.inf

    def kill(self) -> None:
        descendants.kill_with_descendants(self._found)
