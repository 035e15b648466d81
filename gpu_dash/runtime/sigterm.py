"""Doing something first when SIGTERM comes, and then what would have happened anyway."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_WAIT_S = 5.0


class _Handler:
    def __init__(self, first: Callable[[bool], None], earlier: Any) -> None:
        self.earlier = earlier
        self._first = first

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A handler that the app set later may call this one. The app then decides whether to exit.
        is_in_charge = signal.getsignal(number) is self
        # Process 1 ignores the signal by default.
        is_fatal = is_in_charge and self.earlier == signal.SIG_DFL and os.getpid() != 1
        try:
            # On a thread, as the code that the signal interrupted may hold a lock that it needs.
            first = threading.Thread(target=self._first, args=(is_fatal,), name="gpu-dash-exit", daemon=True)
            with contextlib.suppress(RuntimeError):  # No thread can start while the interpreter exits.
                first.start()
                first.join(_WAIT_S)
        finally:
            if callable(self.earlier):
                self.earlier(number, frame)
            elif is_fatal:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)


def precede(first: Callable[[bool], None]) -> None:
    """`first` is told whether the signal is about to end the process. Only the main thread can set this."""
    earlier = signal.getsignal(signal.SIGTERM)
    # None stands for a handler that was set in C, which we could not call.
    if earlier is not None and not isinstance(earlier, _Handler):
        with contextlib.suppress(ValueError):
            signal.signal(signal.SIGTERM, _Handler(first, earlier))


def _leave_to_parent() -> None:
    if isinstance(handler := signal.getsignal(signal.SIGTERM), _Handler):
        with contextlib.suppress(ValueError):
            signal.signal(signal.SIGTERM, handler.earlier)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
