"""Estimates how much memory stays allocated after a call, to detect leaks.

There are two measurements, and each can be too high. The memory that a call holds at its end includes its
result. The growth from one call's start to the next includes other code's memory. So the lower measurement is
used.
"""

from __future__ import annotations

from .base import Meter

_MAX_FUNCTIONS = 1000

_before_mb: dict[tuple[str, str], float] = {}
"""The process's memory at the start of the latest call, by function and device."""


def reset_after_fork() -> None:
    _before_mb.clear()


def kept_mb(function: str, device: str, meter: Meter) -> float | None:
    """Return the memory that the call retained.

    It is `None` for the function's first call in this process, and for a call that overlapped another.
    """
    if len(_before_mb) >= _MAX_FUNCTIONS:
        _before_mb.clear()
    last_mb, _before_mb[function, device] = _before_mb.get((function, device)), meter.before_mb
    if last_mb is None or meter.shared or meter.used_mb is None:
        return None
    return round(min(meter.used_mb, meter.before_mb - last_mb), 2)
