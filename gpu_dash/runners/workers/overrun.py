"""What is kept of a call that outlasts its ZeroGPU reservation: its stack, and the programs that it started.

The platform kills the worker with no warning, at the reservation's end or some time after. So from shortly
before that end, both are noted again and again. Nothing here stops a call, which may yet finish.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Iterator

import psutil

from ...core import failures
from ...core.call_state import Status
from ...limits import descendants, watchdog
from ...limits.interrupt import Interrupter
from . import serialization

GRANT_LAG_S = 1.0
"""A reservation starts at the scheduler. We hear of it at most this much later."""
_PROGRAMS_EVERY_S = 0.25


def _wait_s(status: Status, now: float) -> float:
    """Return how long it is until the worker could be killed."""
    return (status.reserved_until or math.inf) - GRANT_LAG_S - now


@contextlib.contextmanager
def noting_stack(call_id: str, status: Status, interrupter: Interrupter) -> Iterator[None]:
    """In a worker, keep the function's stack in a file for as long as the worker could be killed."""
    if status.reserved_until is None:
        yield
        return
    note = _StackNote(call_id, status, interrupter)
    watchdog.watch(note.check)
    try:
        yield
    finally:
        watchdog.unwatch(note.check)
        note.close()


class _StackNote:
    def __init__(self, call_id: str, status: Status, interrupter: Interrupter) -> None:
        self._call_id, self._status, self._interrupter = call_id, status, interrupter
        self._lock = threading.Lock()
        self._written: str | None = None
        self._closed = False

    def check(self, now: float) -> float:
        if (wait_s := _wait_s(self._status, now)) > 0:
            return wait_s
        frames = self._interrupter.frames()
        stack = failures.frames_at(frames) if self._interrupter.armed else None
        with self._lock, contextlib.suppress(OSError):
            if stack is not None and stack != self._written and not self._closed:
                self._written = stack
                draft = serialization.write(stack.encode(), self._call_id)
                os.replace(draft, _path(self._call_id))  # A kill cannot leave half of it.
        return math.inf

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._written is not None:
                serialization.discard(_path(self._call_id))


def last_stack(call_id: str) -> str | None:
    """Return the stack that the call's worker last noted, if it noted one."""
    with contextlib.suppress(OSError), open(_path(call_id), encoding="utf-8", errors="replace") as file:
        return file.read()
    return None


def _path(call_id: str) -> str:
    return serialization.path_of(call_id, "stack")


class Programs:
    """In the web process, follows the programs of a worker. Once it is dead, they cannot be found."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self._found: set[psutil.Process] = set()
        self._looked_at = -math.inf

    def check(self, now: float) -> float:
        is_due = _wait_s(self._status, now) <= 0 and now >= self._looked_at + _PROGRAMS_EVERY_S
        if is_due and (worker := descendants.child(self._status.pid)) is not None:
            running = {program for program in self._found if program.is_running()}
            self._found = running.union(descendants.find(worker))
            self._looked_at = now
        return math.inf

    def kill(self) -> None:
        descendants.kill_with_theirs(self._found)
