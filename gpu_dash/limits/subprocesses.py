"""Kills the subprocesses that a stopped call is waiting for, such as ffmpeg, and their descendants.

A subprocess that the app keeps for other calls, such as a model server, must stay. So a subprocess is killed
only if the call is blocked on it, or if nothing refers to its `Popen` once the call has ended.
"""

from __future__ import annotations

import contextlib
import subprocess
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import psutil

from ..compat import subprocess_internals
from ..core import thread_stacks
from ..devices import child_ram
from . import descendants
from .interrupt import Interrupter

_WAITS_FOR_A_PID = {"system", "waitpid", "wait4"}
_BLOCKING_FUNCTIONS = {"run", "call"}

_CURRENT: ContextVar[Subprocesses | None] = ContextVar("gpu_dash_subprocesses", default=None)


class Subprocesses:
    """The subprocesses that one call has started through `subprocess.Popen`."""

    def __init__(self) -> None:
        self._started: dict[weakref.ref[Any], bool] = {}
        """For each `Popen`, whether asyncio started it."""
        self._held_at_stop: dict[weakref.ref[Any], set[psutil.Process]] = {}
        self._is_stopping = False
        self._outer: Subprocesses | None = None

    def begin(self) -> None:
        subprocess_internals.add_start_hook(_add_to_current_call)
        self._outer = _CURRENT.get()
        _CURRENT.set(self)

    @contextlib.contextmanager
    def starting(self, popen: Any, by_asyncio: bool) -> Iterator[None]:
        """Add the subprocess that this block starts.

        `waited_for` cannot see it until the block ends. If the call is stopped meanwhile, save it for `end`.
        """
        began_before_stop, is_complete = not self._is_stopping, False
        try:
            yield
            self.add(popen, by_asyncio)
            is_complete = True
        finally:
            was_missed = self._is_stopping and (began_before_stop or not is_complete)
            if was_missed and getattr(popen, "pid", None) and popen.returncode is None:
                self._held_at_stop[weakref.ref(popen)] = set(_with_descendants(popen.pid))

    def add(self, popen: Any, by_asyncio: bool) -> None:
        self._started = {known: value for known, value in self._started.items() if known() is not None}
        self._started[weakref.ref(popen)] = by_asyncio

    def waited_for(self, thread: Interrupter) -> list[psutil.Process]:
        """Return the subprocesses that a stopped call is blocked on. Save its other subprocesses for `end`.

        Call this before the interrupt, which may end a subprocess. The children of a subprocess cannot be
        found once it has ended.
        """
        self._is_stopping = True
        if not child_ram.may_have_children():
            return []
        argument, pids = _system_call_argument(thread), set()
        frames = thread.frames() if argument else []
        if frames and _WAITS_FOR_A_PID.intersection(frames[-1].f_code.co_names):
            pids.add(argument)
        waited_for = _popens_waited_for(thread) if self._started else []
        for reference, by_asyncio in self._started.copy().items():
            if (popen := reference()) is None or popen.returncode is not None:
                continue
            if by_asyncio or popen in waited_for or argument in _pipes_of(popen):
                pids.add(popen.pid)
            elif not subprocess_internals.is_abandoned(popen):
                # Keep the descendants found earlier, which may be orphans by now.
                known = self._held_at_stop.get(reference, set())
                self._held_at_stop[reference] = known.union(_with_descendants(popen.pid))
        return [process for process in map(_child, pids) if process is not None]

    def end(self) -> None:
        """Kill the stopped call's subprocesses whose `Popen` nothing refers to any more.

        For a subprocess that has already exited, kill the descendants that it left running.
        """
        if _CURRENT.get() is self:
            _CURRENT.set(self._outer)
        for reference, family in self._held_at_stop.copy().items():
            if (
                (popen := reference()) is None
                or popen.returncode is not None
                or subprocess_internals.is_abandoned(popen)
            ):
                descendants.kill_with_descendants(family)


def _child(pid: int | None) -> psutil.Process | None:
    # A system call's argument may be a memory address, too large for a pid.
    with contextlib.suppress(OverflowError):
        return descendants.child(pid)
    return None


def _with_descendants(pid: int) -> list[psutil.Process]:
    process = _child(pid)
    return [] if process is None else [process, *descendants.find(process)]


def _popens_waited_for(thread: Interrupter) -> list[object]:
    """Return each `Popen` that this thread is waiting on, or that any thread has in `subprocess.run`."""
    found: list[object] = []
    for thread_id, innermost in thread_stacks.innermost_frames().items():
        is_call_thread = thread_id == thread.thread_id and thread.armed
        for frame in thread_stacks.outwards_from(innermost):
            if frame.f_globals is vars(subprocess) and (
                is_call_thread or frame.f_code.co_name in _BLOCKING_FUNCTIONS
            ):
                found += [value for value in frame.f_locals.values() if isinstance(value, subprocess.Popen)]
    return found


def _pipes_of(popen: Any) -> list[int]:
    numbers = []
    for pipe in filter(None, (popen.stdin, popen.stdout, popen.stderr)):
        with contextlib.suppress(ValueError):  # It is closed.
            numbers.append(pipe.fileno())
    return numbers


def _system_call_argument(thread: Interrupter) -> int | None:
    """Return the first argument of the system call that the thread is blocked in, such as a pipe or a pid."""
    with contextlib.suppress(OSError, IndexError):  # The thread is not blocked, or this is not Linux.
        argument = int(Path(f"/proc/self/task/{thread.native_id}/syscall").read_text().split()[1], 16)
        return argument if thread.armed else None
    return None


def _add_to_current_call(popen: Any, by_asyncio: bool) -> contextlib.AbstractContextManager[None]:
    subprocesses = _CURRENT.get()
    return contextlib.nullcontext() if subprocesses is None else subprocesses.starting(popen, by_asyncio)
