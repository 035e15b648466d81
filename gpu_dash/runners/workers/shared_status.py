"""A table in shared memory, made before any fork, in which workers write the status of their calls.

The parent reads the table directly, with no lock and no messages. So it can read a running call's status, and
still has the last values after a worker is killed.
"""

from __future__ import annotations

import json
import math
import mmap
import struct
from collections import deque
from typing import Any

from ...core.call_state import Status
from ...core.failures import Failure

SLOTS = 1024
_SLOT_BYTES = 64 * 1024
_FIELDS = [name for name in Status.__annotations__ if not name.startswith("_")]
_UNSET = struct.pack("d", math.nan) * len(_FIELDS)
_CELL_BYTES = len(_UNSET)
_LENGTH = struct.Struct("I")
_MAX_TRACEBACK = 6000
"""The most characters of a traceback that are kept.

With this limit and the limits on messages, a failure fits its slot even at six bytes a character.
"""


class SharedStatus(Status):
    """A `Status` that is stored in one slot of the table: its numbers first, then its failure as JSON."""

    def __init__(self, slot: int, memory: memoryview) -> None:
        self.slot = slot
        self.cells: Any = memory[:_CELL_BYTES].cast("d")
        self._report: memoryview | None = memory[_CELL_BYTES:]

    def fail(self, failure: Failure, now: float) -> None:
        if self._report is not None:
            frames = failure.traceback and failure.traceback[-_MAX_TRACEBACK:]
            data = json.dumps(failure._replace(traceback=frames), ensure_ascii=False).encode(errors="replace")
            self._report[_LENGTH.size : _LENGTH.size + len(data)] = data
            _LENGTH.pack_into(self._report, 0, len(data))
        super().fail(failure, now)

    def failure(self) -> Failure | None:
        report = self._report
        if self._failure is None and report is not None and self.failed_at is not None:
            (length,) = _LENGTH.unpack_from(report)
            self._failure = Failure(*json.loads(bytes(report[_LENGTH.size : _LENGTH.size + length])))
        return self._failure

    def detach(self) -> None:
        """Switch to a private copy of the status, so that the slot can go to another call."""
        self.failure()
        self.cells, self._report = self.cells.tolist(), None


def _cell(index: int) -> property:
    """Return the property for one numeric field of a SharedStatus. `None` is stored as NaN."""

    def get(status: SharedStatus) -> float | None:
        value = status.cells[index]
        return None if value != value else value

    def put(status: SharedStatus, value: float | None) -> None:
        status.cells[index] = math.nan if value is None else value

    return property(get, put)


for _index, _name in enumerate(_FIELDS):
    setattr(SharedStatus, _name, _cell(_index))


class StatusTable:
    def __init__(self) -> None:
        self._memory = memoryview(mmap.mmap(-1, SLOTS * _SLOT_BYTES))
        self._free = deque(range(SLOTS))

    def take(self) -> SharedStatus | None:
        try:
            slot = self._free.popleft()
        except IndexError:
            return None
        self._memory[slot * _SLOT_BYTES : slot * _SLOT_BYTES + _CELL_BYTES] = _UNSET
        return self.attach(slot)

    def attach(self, slot: int) -> SharedStatus:
        return SharedStatus(slot, self._memory[slot * _SLOT_BYTES : (slot + 1) * _SLOT_BYTES])

    def give_back(self, status: SharedStatus) -> None:
        status.detach()
        # Reuse this slot last, so that a late write to it does not reach another call.
        self._free.append(status.slot)


_tables: dict[str, StatusTable] = {}


def own_table() -> StatusTable:
    """Return the table for the calls that this process makes. Call this before forking."""
    return _tables.get("own") or _tables.setdefault("own", StatusTable())


def inherited_table() -> StatusTable:
    """In a worker, return the parent's table. Only the parent knows which slots are free."""
    return _tables["inherited"]


def inherit_table() -> None:
    if "own" in _tables:
        _tables["inherited"] = _tables.pop("own")
