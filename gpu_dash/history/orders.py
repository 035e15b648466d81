"""Defines the orders in which calls are listed, and the cursors that mark a place in one."""

from __future__ import annotations

import base64
import math
import struct
from typing import NamedTuple

SORTS = ("newest", "oldest", "duration", "memory", "wait")

NO_VALUE = -1
_VALUES = {
    "duration": "coalesce(run_s, -1)",
    "memory": "coalesce(peak_memory_mb, -1)",
    "wait": "coalesce(queue_s + wait_s, queue_s, wait_s, -1)",
}
"""SQLite uses the index `calls_by_NAME` only if its expression in migrations.py is the same as this one."""
_CURSOR = struct.Struct("<Bddq")


class Position(NamedTuple):
    """A call's place in an order. `value` is 0 in an order by time."""

    value: float
    started_at: float
    rowid: int


class Order:
    """One of `SORTS`. Raises ValueError for any other name."""

    def __init__(self, name: str) -> None:
        if name not in SORTS:
            raise ValueError(f"The order of calls must be one of {', '.join(SORTS)}.")
        self.name = name
        self.is_by_time, self.descends = name not in _VALUES, name != "oldest"
        self.value = _VALUES.get(name, "0")
        """The SQL for `Position.value`."""

    def sql(self, by_value: bool = True) -> str:
        """Return the terms for ORDER BY. Pass `by_value=False` if all the calls have the same value."""
        terms = [*[self.value] * (by_value and not self.is_by_time), "started_at", "calls.rowid"]
        return ", ".join(f"{term} DESC" if self.descends else term for term in terms)

    def cursor(self, position: Position) -> str:
        return base64.urlsafe_b64encode(_CURSOR.pack(SORTS.index(self.name), *position)).decode().rstrip("=")

    def position(self, cursor: str) -> Position:
        """Decode a cursor. Raises ValueError if `cursor` did not make it, for this order."""
        try:
            position = Position(*_CURSOR.unpack(base64.urlsafe_b64decode(cursor + "=="))[1:])
            if self.cursor(position) == cursor and not any(map(math.isnan, position)):
                return position
        except (ValueError, struct.error):
            pass
        raise ValueError("The cursor is not one for this order of calls.")
