"""The live state of one call: written where the function runs, and read from anywhere."""

from __future__ import annotations

from typing import NamedTuple

from .failures import Failure
from .records import Priority


class Terms(NamedTuple):
    """What a call was granted."""

    name: str
    priority: Priority
    device: str
    time_limit: float
    memory_mb: float | None
    time_advice: str = "Raise it with time_limit=… on the decorator."
    memory_advice: str = "Raise it with memory_mb=… on the decorator."


class Status:
    """Times are from `time.monotonic`, which a process shares with those that it forks.

    Each figure has one writer, so none needs a lock. The caller's side writes `cancelled_at` alone.
    """

    cancelled_at: float | None = None
    started_at: float | None = None
    failed_at: float | None = None
    ended_at: float | None = None
    pid: float | None = None
    forked_at: float | None = None
    """Set only on a worker's first call."""
    used_mb: float | None = None
    peak_mb: float | None = None
    shared: float | None = None
    loaded_mb: float | None = None
    """What the device held before the call."""
    total_mb: float | None = None

    _failure: Failure | None = None

    def failure(self) -> Failure | None:
        return self._failure

    def fail(self, failure: Failure, now: float) -> None:
        self._failure = failure
        self.failed_at = now

    @property
    def stopping(self) -> bool:
        return self.cancelled_at is not None or self.failed_at is not None
