"""Splits a device's current memory between the app, its calls, other processes and free space."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..core.call import Call
from ..devices.base import Reading


class MemoryBreakdown(NamedTuple):
    """A device's memory by owner, in MB. A value that cannot be known is `None`."""

    loaded: float | None
    """The app's memory that belongs to no single call: weights, caches, and the RAM of overlapping calls."""
    calls: list[tuple[str, float]]
    others: float | None
    free: float | None


def for_device(reading: Reading, calls: Sequence[Call], on_zerogpu: bool) -> MemoryBreakdown:
    own = [call for call in calls if call.spec.device == reading.device and call.status.ended_at is None]
    measured = [(call, call.status.used_mb) for call in own if call.status.used_mb is not None]
    shares = [(call.spec.name, used_mb) for call, used_mb in measured]
    app_mb = reading.own_mb
    if app_mb is None:
        return MemoryBreakdown(None, shares, None, None)
    if not (on_zerogpu and reading.device != "cpu"):  # Only ZeroGPU's reading includes the workers.
        app_mb += sum((call.status.loaded_mb or 0) + used_mb for call, used_mb in measured if call.in_worker)
    loaded = max(0.0, app_mb - sum(used_mb for _, used_mb in shares))
    if reading.used_mb is None or reading.total_mb is None:
        return MemoryBreakdown(loaded, shares, None, None)
    used_mb = max(reading.used_mb, app_mb)
    others = None if on_zerogpu and reading.device != "cpu" else used_mb - app_mb
    return MemoryBreakdown(loaded, shares, others, max(0.0, reading.total_mb - used_mb))
