"""Memory that a call leaves behind.

What it holds at its end includes its result, and growth between calls includes other code's. Only what shows
in both is taken to have stayed.
"""

from __future__ import annotations

from .base import Meter

_MOST_FUNCTIONS = 1000

_before_mb: dict[tuple[str, str], float] = {}


def reset_after_fork() -> None:
    _before_mb.clear()


def kept_mb(function: str, device: str, meter: Meter) -> float | None:
    """`None` for the function's first call in this process, and for one that overlapped another."""
    if len(_before_mb) >= _MOST_FUNCTIONS:
        _before_mb.clear()
    last_mb, _before_mb[function, device] = _before_mb.get((function, device)), meter.before_mb
    if last_mb is None or meter.shared or meter.used_mb is None:
        return None
    return round(min(meter.used_mb, meter.before_mb - last_mb), 2)
