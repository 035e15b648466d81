"""Reads the stacks of other threads without crashing Python 3.11.

Python 3.11 creates a frame object only when it is asked for one, and that can start a garbage collection. A
finalizer can then let the other thread return or end while its stack is half read, and the process crashes.
"""

from __future__ import annotations

import functools
import gc
import itertools
import operator
import sys
from collections.abc import Callable
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any, TypeVar, cast

T = TypeVar("T")

_FRAME_AND_AWAITED: dict[type, tuple[str, str]] = {
    GeneratorType: ("gi_frame", "gi_yieldfrom"),
    CoroutineType: ("cr_frame", "cr_await"),
    AsyncGeneratorType: ("ag_frame", "ag_await"),
}


def innermost_frames() -> dict[int, FrameType]:
    """Return each thread's innermost frame, by thread id."""
    # The result refers to this frame, so a local variable would make a cycle that keeps every stack alive.
    return _without_collecting(sys._current_frames)


def outwards_from(frame: FrameType | None) -> list[FrameType]:
    """Return a frame, and then each of its callers. No other thread runs meanwhile."""
    callers: Any = itertools.accumulate(itertools.repeat("f_back"), getattr, initial=frame)
    return _without_collecting(functools.partial(list, itertools.takewhile(bool, callers)))


def suspended_frames(link: object) -> list[FrameType]:
    """Return the frames of a generator or coroutine and of what it waits for, outermost first.

    Given a frame, this returns that frame alone.
    """
    if isinstance(link, FrameType):
        return [link]
    frames = []
    while (names := _FRAME_AND_AWAITED.get(type(link))) is not None:
        frame, link = _without_collecting(functools.partial(operator.attrgetter(*names), link))
        if frame is not None:
            frames.append(frame)
    return frames


def _without_collecting(builtin: Callable[[], T]) -> T:
    if sys.version_info[:2] == (3, 11) and gc.isenabled():
        # No Python code runs between these three calls, so no other thread or fork sees the collector off.
        return cast(T, list(map(operator.call, (gc.disable, builtin, gc.enable)))[1])
    return builtin()
