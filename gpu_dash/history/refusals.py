"""Merges a flood of `queue_full` refusals into few records, and keeps their count exact."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Callable

from ..core import clock
from ..core.records import CallDetails, CallRecord

BURST = 300
"""How many refusals in a burst get a record each."""
NEW_VISITORS = 200
"""How many more get a record each, if they are their visitor's first. One script then hides nobody else."""
_MERGE_S = 1.0
_REFILL_S = 30.0
"""After a burst, each of the two allowances regains one record in this many seconds."""
_MAX_KNOWN_VISITORS = 10_000


class _Allowance:
    """A token bucket."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._left = float(size)
        self._at = -math.inf

    def take(self, now: float) -> bool:
        self._left, self._at = min(self._size, self._left + (now - self._at) / _REFILL_S), now
        if self._left < 1:
            return False
        self._left -= 1
        return True


@dataclasses.dataclass
class _Merged:
    first: CallRecord
    due_at: float
    repeats: int = 0


class RefusalMerger:
    """Passes refusals to `emit`: one by one at first, and then one a second for each function and source."""

    def __init__(self, emit: Callable[[CallRecord, CallDetails], None]) -> None:
        self._emit = emit
        self._lock = threading.Lock()
        self._burst = _Allowance(BURST)
        self._new_visitors = _Allowance(NEW_VISITORS)
        self._known_visitors: set[str | None] = set()
        self._pending: dict[tuple[str, str], _Merged] = {}

    def add(self, record: CallRecord) -> None:
        with self._lock:
            now = clock.now()
            self._emit_due(now)
            if self._gets_own_record(record.visitor, now):
                self._emit(record, CallDetails())
            elif (merged := self._pending.get((record.function, record.source))) is None:
                self._pending[record.function, record.source] = _Merged(record, now + _MERGE_S)
            else:
                merged.repeats += 1
                if merged.first.visitor not in (None, record.visitor):  # No one visitor made these calls.
                    merged.first = dataclasses.replace(merged.first, visitor=None)

    def flush(self, only_due: bool = False) -> None:
        """Emit the merged records now. With `only_due`, leave those that are less than a second old."""
        with self._lock:
            self._emit_due(clock.now() if only_due else math.inf)

    def _gets_own_record(self, visitor: str | None, now: float) -> bool:
        is_new = visitor is not None and visitor not in self._known_visitors
        if not (self._burst.take(now) or (is_new and self._new_visitors.take(now))):
            return False
        if len(self._known_visitors) >= _MAX_KNOWN_VISITORS:
            self._known_visitors.clear()
        self._known_visitors.add(visitor)
        return True

    def _emit_due(self, now: float) -> None:
        for key in [key for key, merged in self._pending.items() if merged.due_at <= now]:
            merged = self._pending.pop(key)
            self._emit(dataclasses.replace(merged.first, repeats=merged.repeats or None), CallDetails())
