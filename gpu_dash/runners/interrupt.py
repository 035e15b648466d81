"""Raising an exception in another thread, so that it can land only in the user's code.

The thread is armed just around that code. The sender tests `armed` and sends under a lock. To disarm,
the thread clears the flag with a plain store, passes through the lock to wait out a sender that saw it
set, and calls an empty function, where a pending interrupt is raised. An interrupt can cut those steps
short, so enclosing handlers repeat them. A flag alone loses this race within a few thousand calls.
"""

from __future__ import annotations

import _imp
import contextlib
import ctypes
import logging
import sys
import threading
from collections.abc import Callable, Generator
from types import FrameType
from typing import Any

# A prototype of our own: the one on `ctypes.pythonapi` is shared with other libraries.
_raise_in_thread = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


class Interrupt(BaseException):
    """Not an Exception, so that `except Exception` in the user's code lets it through."""


def _absorb() -> None:
    pass


class Interrupter:
    """Made on the thread that it interrupts."""

    def __init__(self) -> None:
        self.thread_id = threading.get_ident()
        self.armed = False
        self.sent = False
        self._lock = threading.RLock()

    def send(self) -> None:
        # The thread takes the lock only after disarming, so a held lock means there is nothing to do.
        if self._lock.acquire(blocking=False):
            try:
                if self.armed:
                    self.sent = True
                    _raise_in_thread(self.thread_id, Interrupt)
            finally:
                self._lock.release()

    def frames(self) -> list[FrameType]:
        """Where the function is now, outermost frame first."""
        frames, frame = [], sys._current_frames().get(self.thread_id)
        while frame is not None and frame.f_code is not Interrupter.run.__code__:
            frames.append(frame)
            frame = frame.f_back
        return frames[::-1]

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` while armed. Once this returns or raises, no interrupt is pending."""
        try:
            try:
                try:
                    self.armed = True
                    return function(*args)
                finally:
                    self.armed = False
                    self._drain()
            except Interrupt:
                self.armed = False
                self._drain()
                raise
        except Interrupt:
            self.armed = False
            self._drain()
            raise
        finally:
            if self.sent:
                _release_stranded_locks()

    def disarm_on_resume(self, item: object) -> Generator[object, object, None]:
        """The same steps for a `with` block: yields `item` before it, and disarms when resumed after it."""
        try:
            try:
                try:
                    yield item
                finally:
                    self.armed = False
                    self._drain()
            except Interrupt:
                self.armed = False
                self._drain()
        except Interrupt:
            self.armed = False
            self._drain()
        if self.sent:
            _release_stranded_locks()

    def _drain(self) -> None:
        with self._lock:
            pass
        _absorb()


def _release_stranded_locks() -> None:
    """An interrupt between an acquire and its `try` leaves the lock held. Free the interpreter's own."""
    handlers = [reference() for reference in list(getattr(logging, "_handlerList", ()))]
    locks = [getattr(logging, "_lock", None), *(getattr(handler, "lock", None) for handler in handlers)]
    reentrant = type(threading.RLock())
    for release in (_imp.release_lock, *(lock.release for lock in locks if isinstance(lock, reentrant))):
        with contextlib.suppress(RuntimeError):  # Raised as soon as this thread is not the owner.
            while True:
                release()
