"""Reads the stacks of other threads without crashing Python 3.11.

Python 3.11 creates a frame object only when it is asked for one, and that can start a garbage collection. A
finalizer can then let the other thread return or end while its stack is half read, and the process crashes.
"""

from __future__ import annotations

import functools
import gc
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeVar, cast

T = TypeVar("T")


def innermost_frames() -> dict[int, FrameType]:
    """Return each thread's innermost frame, by thread id."""
    # The result refers to this frame, so a local variable would make a cycle that keeps every stack alive.
    return _without_collecting(sys._current_frames)


def outwards_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame, and then each of its callers."""
    while frame is not None:
        yield frame
        frame = _without_collecting(functools.partial(getattr, frame, "f_back"))


def _without_collecting(builtin: Callable[[], T]) -> T:
    if sys.version_info[:2] == (3, 11) and gc.isenabled():
        # No Python code runs between these three calls, so no other thread or fork sees the collector off.
        return cast(T, list(map(operator.call, (gc.disable, builtin, gc.enable)))[1])
    return builtin()
