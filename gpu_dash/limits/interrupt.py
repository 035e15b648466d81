"""Raises an exception in another thread, only in the user's code and only at a safe point.

The sender only installs a hook that runs before each line of the target thread. In that hook, the thread
looks at its own stack, and raises if that is safe. So an exception can never arrive after the thread has left
the user's code.
"""

from __future__ import annotations

import _imp
import contextlib
import logging
import math
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..core import clock, thread_stacks
from ..core.source_files import is_gpu_dash_file
from ..devices.block_owners import call
from . import safe_points
from .line_hooks import LineHook

RESEND_S = 0.25
"""How long a thread that has caught an interrupt may run before it is interrupted again."""
_EMPTY_LOOP_STEPS = 10
"""A loop such as `while True: pass` has no safe instruction, so raise anyway after this many steps."""
_HOOK_BUDGET_S = 0.003
"""The most time that a thread spends in the line hook for each watchdog tick.

The hook makes the thread many times slower, so after this many seconds it is removed until the next tick.
"""
_REENTRANT_LOCK = type(threading.RLock())


class Interrupt(BaseException):
    """Stops a call.

    It is not an `Exception`, so that `except Exception` in the user's code lets it through.
    """


class Interrupter:
    """Lets other threads interrupt the thread that created this object.

    The thread is "armed" while it runs the user's code, and can be interrupted only then.
    """

    def __init__(self) -> None:
        self.thread_id = threading.get_ident()
        self.native_id = threading.get_native_id()
        self.armed = False
        self.sent = False
        """Whether an `Interrupt` was sent while the thread was armed."""
        self.raised_at = -math.inf
        """When the thread last raised an exception from `send` or `throw`."""
        self.call = call
        """The function that calls the user's code.

        On a GPU, it is replaced by a copy with a unique name. That name in an allocation's stack shows which
        call owns the VRAM.
        """
        self._pending: Callable[[], BaseException] | None = None
        self._resend_at = 0.0
        self._outermost: FrameType | None = None
        self._delay = safe_points.CleanupDelay()
        self._empty_steps = 0
        self._hooked_s = 0.0
        self._hook = LineHook()
        self._lock = threading.RLock()
        has_clock = hasattr(time, "pthread_getcpuclockid")
        self._cpu_clock = time.pthread_getcpuclockid(self.thread_id) if has_clock else None

    @property
    def was_interrupted(self) -> bool:
        """Whether an `Interrupt` was sent to the thread, or the thread raised an exception from `throw`."""
        return self.sent or self.raised_at > -math.inf

    def send(self) -> None:
        """Make the thread raise `Interrupt`.

        Call this at every watchdog tick until the thread has stopped.
        """
        if clock.now() >= self._resend_at:
            self.throw(Interrupt)

    def throw(self, make_error: Callable[[], BaseException]) -> None:
        """Make the thread raise `make_error()` at its next safe point, if it is running the user's code."""
        if self._lock.acquire(blocking=False):  # If the lock is held, the next tick tries again.
            try:
                if self.armed and (make_error is Interrupt or not self.sent):
                    self.sent = self.sent or make_error is Interrupt
                    self._pending, self._hooked_s = make_error, 0.0
                    self._hook.install(self._before_line, self.frames())
            finally:
                self._lock.release()

    def withdraw(self, make_error: Callable[[], BaseException]) -> None:
        """Cancel an earlier `throw(make_error)`, if the thread has not raised the exception yet."""
        with self._lock:
            if self._pending == make_error:
                self._pending = None

    def frames(self) -> list[FrameType]:
        """Return the thread's current stack inside the call, outermost frame first."""
        return self._frames_from(thread_stacks.innermost_frames().get(self.thread_id))[::-1]

    def running_frames(self) -> list[FrameType]:
        """Return `frames`, or nothing while the thread is not running the user's code."""
        frames = self.frames() if self.armed else []
        try:
            return frames if self.armed else []
        finally:
            # On the call's own thread, the list has this frame. That cycle would keep the call's memory.
            del frames

    def cpu_s(self) -> float | None:
        """Return the CPU time that the thread has used, or `None` if the system does not report it."""
        with contextlib.suppress(OSError):  # The thread has ended.
            return None if self._cpu_clock is None else time.clock_gettime(self._cpu_clock)
        return None

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function`, and allow interrupts while it runs."""
        self.armed = True
        try:
            return self.call(function, *args)
        finally:
            self.disarm()

    def arm(self, outermost: FrameType) -> None:
        """Allow interrupts until `disarm`, for a `with` block that runs in the frame `outermost`."""
        self._outermost, self.armed = outermost, True

    def disarm(self) -> None:
        self.armed = False
        with self._lock:
            self._pending = self._outermost = None
            self._hook.remove()
        if self.raised_at > -math.inf:
            _release_stranded_locks()

    def _frames_from(self, innermost: FrameType | None) -> list[FrameType]:
        frames = []
        for frame in thread_stacks.outwards_from(innermost):
            if frame.f_code is Interrupter.run.__code__:
                break
            frames.append(frame)
            if frame is self._outermost:
                break
        return frames

    def _before_line(self, frame: FrameType) -> None:
        """Raise the pending exception if this is a safe point. This runs on the target thread."""
        if not self.armed or is_gpu_dash_file(frame.f_code.co_filename):
            return
        now = clock.now()
        if self._pending is not None:
            if self._delay.applies(self._frames_from(frame), now):
                self._hooked_s += clock.now() - now
                if self._hooked_s > _HOOK_BUDGET_S:
                    with self._lock:
                        self._hook.remove()
                return
            if not safe_points.starts_work(frame) and self._empty_steps < _EMPTY_LOOP_STEPS:
                self._empty_steps += 1
                return
        with self._lock:
            make_error, self._pending = self._pending, None
            self._hook.remove()
            if make_error is not None:
                self.raised_at, self._empty_steps = now, 0
                self._resend_at = now + RESEND_S if make_error is Interrupt else 0.0
                raise make_error()


def _release_stranded_locks() -> None:
    """Release the locks of the import system, logging and tqdm, if this thread still holds them.

    A lock can stay held when clean-up code runs longer than `safe_points.CLEANUP_DELAY_S`, and is then
    interrupted.
    """
    handlers = [reference() for reference in list(getattr(logging, "_handlerList", ()))]
    locks = [getattr(logging, "_lock", None), *(getattr(handler, "lock", None) for handler in handlers)]
    releases = [lock.release for lock in locks if isinstance(lock, _REENTRANT_LOCK)]
    tqdm_lock = getattr(sys.modules.get("tqdm.std"), "TqdmDefaultWriteLock", None)
    releases += [lock.release for name in ("th_lock", "mp_lock") if (lock := getattr(tqdm_lock, name, None))]
    for release in (_imp.release_lock, *releases):
        with contextlib.suppress(RuntimeError, AssertionError):  # This thread is not the owner any more.
            while True:
                release()
