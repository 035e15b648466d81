"""Keeps the table `visitor_days`: each visitor's calls of each kind on each UTC day. It is a roll-up.

Calls without a visitor are counted under "", so that a day's rows add up to all of its calls.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from .database import Database
from .rows import DAY_S, StoredCall, call_count, held_s

_ADD = """ON CONFLICT (at, visitor, kind) DO UPDATE SET
    calls = calls + excluded.calls, held_s = held_s + excluded.held_s,
    first_minute = min(first_minute, excluded.first_minute),
    last_minute = max(last_minute, excluded.last_minute)"""


def rows_for(calls: Iterable[tuple[StoredCall, int]]) -> list[tuple[Any, ...]]:
    """Return the rows for these calls. Each call comes with the number of its kind."""
    rows: dict[tuple[int, str, int], tuple[int, float, int, int]] = {}
    for call, kind in calls:
        day, minute = divmod(int(call.started_at // 60), DAY_S // 60)
        key, count = (day * DAY_S, call.visitor or "", kind), call_count(call)
        calls_so_far, held, first, last = rows.get(key) or (0, 0.0, minute, minute)
        rows[key] = calls_so_far + count, held + count * held_s(call), min(first, minute), max(last, minute)
    return [key + figures for key, figures in rows.items()]


def add(database: Database, rows: Sequence[Sequence[Any]]) -> None:
    head = "INSERT INTO visitor_days (at, visitor, kind, calls, held_s, first_minute, last_minute)"
    database.insert(head, rows, _ADD)
