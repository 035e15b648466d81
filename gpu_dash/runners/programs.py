"""Finds the programs that a stopped call is waiting for. Only their death can end that wait.

A program that the app keeps for other calls, such as a model server, must stay. So a program counts only if
it began during the call, and the call's stack or its blocked system call leads to it.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import psutil

from ..devices import children
from . import descendants

_WAITING_MODULES = ("subprocess", "asyncio.subprocess", "multiprocessing.process")
_WAITS_FOR_A_PID = {"system", "waitpid", "wait4"}
_MOST_MEMBERS = 100
_CLOCK_STEP_S = 0.02
"""The kernel gives a process's start in steps of 0.01 s."""


def waited_for(frames: list[FrameType], native_id: int | None, started_at: float) -> list[psutil.Process]:
    """The programs that a call waits for, with all their descendants. `started_at` is monotonic."""
    if not frames or not children.may_exist():
        return []
    in_a_wait = [frame for frame in frames if frame.f_globals.get("__name__") in _WAITING_MODULES]
    pids = _pids_in(frame.f_locals for frame in in_a_wait)
    if held := _pids_in(frame.f_locals for frame in frames) - pids:
        pids |= held - _pids_in(frame.f_globals for frame in frames)
    if native_id is not None:
        pids |= _blocked_on(native_id, frames[-1])
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            program = descendants.child(pid)
            if program is not None and _age_s(program) <= time.monotonic() - started_at:
                found += [program, *descendants.find(program)]
    return found


def _age_s(program: psutil.Process) -> float:
    if sys.platform == "linux":  # The boot time is known only to the second, so it is taken out again.
        now = time.clock_gettime(time.CLOCK_BOOTTIME) + psutil.boot_time()
    else:
        now = time.time()
    return now - program.create_time() - _CLOCK_STEP_S


def _pids_in(namespaces: Iterable[Any]) -> set[int]:
    """The ids of the process objects among these variables, their items and their attributes."""
    kinds: tuple[type, ...] = (subprocess.Popen,)
    for module, name in (("asyncio.subprocess", "Process"), ("multiprocessing.process", "BaseProcess")):
        if (kind := getattr(sys.modules.get(module), name, None)) is not None:
            kinds += (kind,)
    pids = set()
    for namespace in namespaces:
        for value in _with_members(list(namespace.values())):
            if issubclass(type(value), kinds):
                with contextlib.suppress(AttributeError, ValueError):  # It is not started yet, or closed.
                    pids.add(value.pid)
    return pids - {None}


def _with_members(values: list[Any]) -> Iterator[Any]:
    for value in values:
        yield value
        with contextlib.suppress(AttributeError, RuntimeError):  # It has no attributes, or they changed.
            if type(value) in (list, tuple, set):
                yield from itertools.islice(value, _MOST_MEMBERS)
            elif not issubclass(type(value), type | ModuleType):
                members = value if type(value) is dict else object.__getattribute__(value, "__dict__")
                yield from itertools.islice(members.values(), _MOST_MEMBERS)


def _blocked_on(native_id: int, innermost: FrameType) -> set[int]:
    """On Linux, the child that a system call waits for, as in `os.system`, or whose pipe it uses."""
    try:
        argument = int(Path(f"/proc/self/task/{native_id}/syscall").read_text().split()[1], 16)
        may_be_pid = _WAITS_FOR_A_PID.intersection(innermost.f_code.co_names)
        if may_be_pid and argument in [child.pid for child in psutil.Process().children()]:
            return {argument}
        pipe = os.readlink(f"/proc/self/fd/{argument}")
    except (OSError, IndexError, psutil.Error):  # The thread is running, or waits for something else.
        return set()
    if argument <= 2 or not pipe.startswith("pipe:"):
        return set()
    return {child.pid for child in psutil.Process().children() if pipe in _standard_streams(child.pid)}


def _standard_streams(pid: int) -> Iterator[str]:
    for number in range(3):
        with contextlib.suppress(OSError):
            yield os.readlink(f"/proc/{pid}/fd/{number}")
