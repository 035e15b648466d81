"""The live state of one call: written where the function runs, and read from anywhere."""

from __future__ import annotations

import math
from collections.abc import MutableSequence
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


class _Cell:
    """One number of a Status. Unset is stored as NaN, so that the cells can lie in shared memory."""

    def __init__(self, index: int) -> None:
        self._index = index

    def __get__(self, status: Status, owner: type) -> float | None:
        value = status.cells[self._index]
        return None if value != value else value

    def __set__(self, status: Status, value: float | None) -> None:
        status.cells[self._index] = math.nan if value is None else value


class Status:
    """Times are from `time.monotonic`, which a process shares with those that it forks.

    Each cell has one writer, so none needs a lock. The caller's side writes `cancelled_at` alone.
    """

    SIZE = 11

    cancelled_at = _Cell(0)
    started_at = _Cell(1)
    failed_at = _Cell(2)
    ended_at = _Cell(3)
    used_mb = _Cell(4)
    peak_mb = _Cell(5)
    shared = _Cell(6)
    loaded_mb = _Cell(7)
    """What the device held before the call."""
    total_mb = _Cell(8)
    pid = _Cell(9)
    forked_at = _Cell(10)
    """Set only on a worker's first call."""

    def __init__(self) -> None:
        self.cells: MutableSequence[float] = [math.nan] * self.SIZE
        self._failure: Failure | None = None

    def failure(self) -> Failure | None:
        return self._failure

    def fail(self, failure: Failure, now: float) -> None:
        self._failure = failure
        self.failed_at = now

    @property
    def stopping(self) -> bool:
        return self.cancelled_at is not None or self.failed_at is not None
