"""Sends signals to a child process, with no risk of hitting another process.

Once a child has been reaped (its exit status collected), its pid may be given to any process. So the parent
waits for the child's exit without reaping it, sends the last signal, and only then reaps it.
"""

from __future__ import annotations

import contextlib
import os
import time

import psutil

LOWEST_PID = 2
"""The lowest pid to signal. Pid 1 is init, and 0 or less can mean our own group or every process."""
_POLL_S = 0.02


def signal_process(pid: int, number: int) -> None:
    """Send a signal to a process, if it exists. Ignore a pid below 2 (see `LOWEST_PID`)."""
    if pid >= LOWEST_PID:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def signal_group(leader: int, number: int) -> None:
    """Send a signal to a process group, if it exists. Ignore a group id below 2 (see `LOWEST_PID`)."""
    if leader >= LOWEST_PID:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, number)


def has_exited(child: int) -> bool:
    """Return whether a child has exited, without reaping it. Raises ChildProcessError if it was reaped."""
    if hasattr(os, "waitid"):
        return os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT | os.WNOHANG) is not None
    try:  # macOS has waitid only from Python 3.13.
        return psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    except psutil.ZombieProcess:
        return True
    except psutil.NoSuchProcess:
        raise ChildProcessError(child) from None


def wait_for_exit(child: int, timeout_s: float | None = None) -> bool:
    """Wait until `has_exited(child)`. Returns `False` if the time runs out first."""
    if timeout_s is None and hasattr(os, "waitid"):
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        return True
    began = time.monotonic()
    while not has_exited(child):
        if timeout_s is not None and time.monotonic() - began >= timeout_s:
            return False
        time.sleep(_POLL_S)
    return True
