"""Ends the programs that a stopped call is waiting for, such as ffmpeg, with their own children.

A program that the app keeps for other calls, such as a model server, must stay. So a program is killed only
if the call is blocked on it, or if nothing holds its `Popen` any more once the call has ended.
"""

from __future__ import annotations

import contextlib
import subprocess
import sys
import traceback
import weakref
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import psutil

from ..compat import subprocess_internals
from ..devices import child_ram
from . import descendants
from .interrupt import Interrupter

_WAITS_FOR_A_PID = {"system", "waitpid", "wait4"}
_RUNNERS = {"run", "call"}

_OF_CALL: ContextVar[Programs | None] = ContextVar("gpu_dash_programs", default=None)


class Programs:
    """The programs that one call has started through `subprocess`."""

    def __init__(self) -> None:
        self._started: dict[weakref.ref[Any], bool] = {}
        """Whether asyncio started each one."""
        self._held_at_stop: dict[weakref.ref[Any], set[psutil.Process]] = {}
        self._outer: Programs | None = None

    def begin(self) -> None:
        subprocess_internals.add_start_hook(_add_to_current_call)
        self._outer = _OF_CALL.get()
        _OF_CALL.set(self)

    def add(self, program: Any, by_asyncio: bool) -> None:
        self._started = {known: value for known, value in self._started.items() if known() is not None}
        self._started[weakref.ref(program)] = by_asyncio

    def waited_for(self, thread: Interrupter) -> list[psutil.Process]:
        """List what a stopped call is blocked on, and note the other programs that it still holds.

        Call this before the interrupt. That may end a program, whose children could then not be found.
        """
        if not child_ram.may_exist():
            return []
        argument, pids = _system_call_argument(thread), set()
        frames = thread.frames() if argument else []
        if frames and _WAITS_FOR_A_PID.intersection(frames[-1].f_code.co_names):
            pids.add(argument)
        in_a_wait = _in_a_wait(thread) if self._started else []
        for reference, by_asyncio in self._started.copy().items():
            if (program := reference()) is None or program.returncode is not None:
                continue
            if by_asyncio or program in in_a_wait or argument in _pipes_of(program):
                pids.add(program.pid)
            elif not subprocess_internals.is_abandoned(program):
                known = self._held_at_stop.get(reference, set())  # They may be orphans by now.
                self._held_at_stop[reference] = known.union(_family(program.pid))
        return [program for program in map(_child, pids) if program is not None]

    def end(self) -> None:
        """Kill each program that only the stopped call held, and the children of each that it has ended."""
        if _OF_CALL.get() is self:
            _OF_CALL.set(self._outer)
        for reference, family in self._held_at_stop.copy().items():
            if (
                (program := reference()) is None
                or program.returncode is not None
                or subprocess_internals.is_abandoned(program)
            ):
                descendants.kill_with_theirs(family)


def _child(pid: int | None) -> psutil.Process | None:
    with contextlib.suppress(OverflowError):  # A system call's argument may be an address.
        return descendants.child(pid)
    return None


def _family(pid: int) -> list[psutil.Process]:
    program = _child(pid)
    return [] if program is None else [program, *descendants.find(program)]


def _in_a_wait(thread: Interrupter) -> list[object]:
    """The programs whose methods this thread is in, and those of any thread that is in `subprocess.run`."""
    found: list[object] = []
    for thread_id, innermost in sys._current_frames().items():
        is_the_calls = thread_id == thread.thread_id and thread.armed
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_globals is vars(subprocess) and (is_the_calls or frame.f_code.co_name in _RUNNERS):
                found += [value for value in frame.f_locals.values() if isinstance(value, subprocess.Popen)]
    return found


def _pipes_of(program: Any) -> list[int]:
    numbers = []
    for pipe in filter(None, (program.stdin, program.stdout, program.stderr)):
        with contextlib.suppress(ValueError):  # It is closed.
            numbers.append(pipe.fileno())
    return numbers


def _system_call_argument(thread: Interrupter) -> int | None:
    """On Linux, the first argument of the system call that the thread is blocked in: a pipe, or a pid."""
    with contextlib.suppress(OSError, IndexError):  # The thread is running, or this is another system.
        argument = int(Path(f"/proc/self/task/{thread.native_id}/syscall").read_text().split()[1], 16)
        return argument if thread.armed else None
    return None


def _add_to_current_call(program: Any, by_asyncio: bool) -> None:
    if (programs := _OF_CALL.get()) is not None:
        programs.add(program, by_asyncio)
