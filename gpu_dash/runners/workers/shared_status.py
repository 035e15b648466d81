"""A table in shared memory, made before any fork, in which workers write the status of their calls.

The parent reads the table directly, with no lock and no messages. So it can read a running call's status, and
still has the last values after a worker is killed.
"""

from __future__ import annotations

import contextlib
import json
import math
import mmap
import struct
from collections import deque
from typing import Any

from ...core.call_state import Status
from ...core.failures import Failure
from ...core.profile import Profile, SharedProfile
from . import shared_bytes

SLOTS = 1024
_FIELDS = [name for name in Status.__annotations__ if not name.startswith("_")]
_FIELDS += ["profile_version", "output_version"]
_CANCELLED_AT, _FAILED_AT = _FIELDS.index("cancelled_at"), _FIELDS.index("failed_at")
_UNSET = struct.pack("d", math.nan) * len(_FIELDS)
_CELL_BYTES = len(_UNSET)
_FAILURE = slice(_CELL_BYTES, 2**16)
_OUTPUT = slice(2**16, 2**17)
_PROFILE = slice(2**17, 2**17 + 2**18)
_SLOT_BYTES = _PROFILE.stop
_LENGTH = struct.Struct("I")
_MAX_TRACEBACK = 6000
"""The most characters of a traceback that are kept.

With this limit and the limits on messages, a failure fits its slot even at six bytes a character.
"""


class SharedStatus(Status):
    """A `Status` that is stored in one slot of the table: its numbers, failure, output and profile."""

    profile_version: float | None
    output_version: float | None

    def __init__(self, slot: int, memory: memoryview) -> None:
        self.slot = slot
        self.cells: Any = memory[:_CELL_BYTES].cast("d")
        self._memory: memoryview | None = memory

    def fail(self, failure: Failure, now: float) -> None:
        if (memory := self._memory) is not None:
            report = memory[_FAILURE]
            frames = failure.traceback and failure.traceback[-_MAX_TRACEBACK:]
            data = json.dumps(failure._replace(traceback=frames), ensure_ascii=False).encode(errors="replace")
            report[_LENGTH.size : _LENGTH.size + len(data)] = data
            _LENGTH.pack_into(report, 0, len(data))
        super().fail(failure, now)

    def failure(self) -> Failure | None:
        memory = self._memory
        if self._failure is None and memory is not None and self.failed_at is not None:
            report = memory[_FAILURE]
            (length,) = _LENGTH.unpack_from(report)
            self._failure = Failure(*json.loads(bytes(report[_LENGTH.size : _LENGTH.size + length])))
        return self._failure

    @property
    def stopping(self) -> bool:
        # A stream asks this twice for each item, so it skips the fields' properties.
        cells = self.cells
        return not (math.isnan(cells[_CANCELLED_AT]) and math.isnan(cells[_FAILED_AT]))

    def profile(self) -> SharedProfile | None:
        return self._read(_PROFILE, self.profile_version) or self._profile

    def share_profile(self, profile: Profile) -> None:
        self.profile_version = self._write(_PROFILE, self.profile_version, profile.to_json())

    def output(self) -> str | None:
        data = self._read(_OUTPUT, self.output_version)
        return self._output if data is None else data.decode()

    def share_output(self, text: str) -> None:
        self.output_version = self._write(_OUTPUT, self.output_version, text.encode(errors="replace"))

    def _read(self, part: slice, version: float | None) -> bytes | None:
        memory = self._memory
        return None if memory is None or version is None else shared_bytes.read(memory[part], int(version))

    def _write(self, part: slice, version: float | None, data: bytes) -> float | None:
        """Replace the value in a part of the slot, if it fits. Return the version that the part now has."""
        memory, new_version = self._memory, int(version or 0) + 1
        return new_version if memory and shared_bytes.write(memory[part], new_version, data) else version

    def detach(self) -> None:
        """Switch to a private copy of the numbers and the failure, so that the slot can be reused."""
        self.failure()
        self.cells, self._memory = self.cells.tolist(), None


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
        self._map = mmap.mmap(-1, SLOTS * _SLOT_BYTES)
        self._memory = memoryview(self._map)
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
        has_detail = status.profile_version is not None or status.output_version is not None
        if has_detail:
            status._profile, status._output = status.profile(), status.output()
        status.detach()
        if has_detail:
            # Free those pages, or in time every slot would hold some. Only Linux can do this.
            with contextlib.suppress(AttributeError, OSError):
                self._map.madvise(
                    mmap.MADV_REMOVE, status.slot * _SLOT_BYTES + _OUTPUT.start, _SLOT_BYTES - _OUTPUT.start
                )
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
