"""Doing something first when SIGTERM comes, and then what would have happened anyway."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any


class _Handler:
    def __init__(self, first: Callable[[bool], None], earlier: Any) -> None:
        self.earlier = earlier
        self._first = first

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self._first(self.earlier == signal.SIG_DFL)
        finally:
            if callable(self.earlier):
                self.earlier(number, frame)
            elif self.earlier == signal.SIG_DFL:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)


def precede(first: Callable[[bool], None]) -> None:
    """`first` is told whether the signal is about to end the process. Only the main thread can set this."""
    earlier = signal.getsignal(signal.SIGTERM)
    if earlier is not None and not isinstance(
        earlier, _Handler
    ):  # None is one set in C, which we cannot call.
        with contextlib.suppress(ValueError):
            signal.signal(signal.SIGTERM, _Handler(first, earlier))


def _leave_to_parent() -> None:
    if isinstance(handler := signal.getsignal(signal.SIGTERM), _Handler):
        with contextlib.suppress(ValueError):
            signal.signal(signal.SIGTERM, handler.earlier)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
