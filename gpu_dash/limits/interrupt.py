"""Raises an exception in another thread, in the user's code only, and at a point where it does no harm.

The sender only hooks the thread's lines. The thread itself then looks at its stack before each line, and
raises when that is safe. So no exception is ever on its way to a thread that has left the user's code.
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

from ..core import clock, failures
from ..devices.block_owners import call
from . import safe_points
from .line_hooks import LineHook

RESEND_S = 0.25
"""How long a thread that has caught an interrupt gets before the next one."""
_EMPTY_LOOP_STEPS = 10
"""A loop such as `while True: pass` never starts work. It takes the exception after this many steps."""
_HOOK_BUDGET_S = 0.003
"""A hooked thread runs many times slower. After this long in the hook, it runs freely until the next tick."""
_REENTRANT_LOCK = type(threading.RLock())


class Interrupt(BaseException):
    """Not an Exception, so that `except Exception` in the user's code lets it through."""


class Interrupter:
    """Interrupts the thread that makes it, while that thread is armed."""

    def __init__(self) -> None:
        self.thread_id = threading.get_ident()
        self.native_id = threading.get_native_id()
        self.armed = False
        self.sent = False
        """Whether an `Interrupt` was sent while the thread was armed."""
        self.raised_at = -math.inf
        """When the thread last took an exception of ours."""
        self.call = call
        """Calls the user's code. The VRAM meter replaces it with a copy that has a name of its own."""
        self._pending: Callable[[], BaseException] | None = None
        self._resend_at = 0.0
        self._outermost: FrameType | None = None
        self._hold = safe_points.Hold()
        self._empty_steps = 0
        self._hooked_s = 0.0
        self._hook = LineHook()
        self._lock = threading.RLock()
        has_clock = hasattr(time, "pthread_getcpuclockid")
        self._cpu_clock = time.pthread_getcpuclockid(self.thread_id) if has_clock else None

    @property
    def has_struck(self) -> bool:
        """Whether the thread was interrupted, or took any other exception of ours."""
        return self.sent or self.raised_at > -math.inf

    def send(self) -> None:
        """Have the thread raise `Interrupt`. Call this at every tick for as long as it should stop."""
        if clock.now() >= self._resend_at:
            self.throw(Interrupt)

    def throw(self, make_error: Callable[[], BaseException]) -> None:
        """Have the thread raise `make_error()` at its next safe point, if it is armed."""
        if self._lock.acquire(blocking=False):  # If it is held, the next tick tries again.
            try:
                if self.armed and (make_error is Interrupt or not self.sent):
                    self.sent = self.sent or make_error is Interrupt
                    self._pending, self._hooked_s = make_error, 0.0
                    self._hook.install(self._before_line, self.frames())
            finally:
                self._lock.release()

    def withdraw(self, make_error: Callable[[], BaseException]) -> None:
        """Take that exception back, if the thread has not raised it yet."""
        with self._lock:
            if self._pending == make_error:
                self._pending = None

    def frames(self) -> list[FrameType]:
        """Where the thread is now, outermost frame first."""
        return self._frames_from(sys._current_frames().get(self.thread_id))[::-1]

    def cpu_s(self) -> float | None:
        """The CPU time that the thread has used, where the system tells."""
        with contextlib.suppress(OSError):  # The thread has ended.
            return None if self._cpu_clock is None else time.clock_gettime(self._cpu_clock)
        return None

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` while armed."""
        self.armed = True
        try:
            return self.call(function, *args)
        finally:
            self.disarm()

    def arm(self, outermost: FrameType) -> None:
        """Arm the thread for a `with` block that runs in this frame."""
        self._outermost, self.armed = outermost, True

    def disarm(self) -> None:
        self.armed = False
        with self._lock:
            self._pending = self._outermost = None
            self._hook.remove()
        if self.raised_at > -math.inf:
            _release_stranded_locks()

    def _frames_from(self, frame: FrameType | None) -> list[FrameType]:
        frames = []
        while frame is not None and frame.f_code is not Interrupter.run.__code__:
            frames.append(frame)
            frame = None if frame is self._outermost else frame.f_back
        return frames

    def _before_line(self, frame: FrameType) -> None:
        if not self.armed or failures.is_ours(frame.f_code.co_filename):
            return
        now = clock.now()
        if self._pending is not None:
            if self._hold.applies(self._frames_from(frame), now):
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
    """Release the import lock, logging's and tqdm's, which a hold that ran out can leave with this thread."""
    handlers = [reference() for reference in list(getattr(logging, "_handlerList", ()))]
    locks = [getattr(logging, "_lock", None), *(getattr(handler, "lock", None) for handler in handlers)]
    releases = [lock.release for lock in locks if isinstance(lock, _REENTRANT_LOCK)]
    of_tqdm = getattr(sys.modules.get("tqdm.std"), "TqdmDefaultWriteLock", None)
    releases += [lock.release for name in ("th_lock", "mp_lock") if (lock := getattr(of_tqdm, name, None))]
    for release in (_imp.release_lock, *releases):
        with contextlib.suppress(RuntimeError, AssertionError):  # This thread is not the owner any more.
            while True:
                release()
