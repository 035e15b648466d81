"""Keeps the table `visitor_days`: each visitor's calls of each kind on each UTC day. It is a roll-up.

Calls without a visitor are counted under "", so that a day's rows add up to all of its calls.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from ..core.clock import DAY_S
from .database import Database
from .rows import StoredCall, call_count, held_s

_ADD = """ON CONFLICT (at, visitor, kind) DO UPDATE SET
    calls = calls + excluded.calls, held_s = held_s + excluded.held_s,
    first_minute = min(first_minute, excluded.first_minute),
    last_minute = max(last_minute, excluded.last_minute)"""
_EACH_DAY = """WITH RECURSIVE each(day) AS (
    SELECT min(at) FROM visitor_days WHERE at > :since UNION ALL
    SELECT (SELECT min(at) FROM visitor_days WHERE at > day) FROM each WHERE day < :until
) SELECT day FROM each"""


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


def find(
    database: Database, visitor: str, span: tuple[float, float]
) -> list[tuple[list[int], tuple[float, float]]]:
    """Return the kinds of a visitor's calls, and the part of `span` that they lie in, for each UTC day."""
    rows = database.table(
        "at, kind, first_minute, last_minute",
        f"visitor_days WHERE at IN ({_EACH_DAY}) AND visitor = :visitor",
        since=span[0] - DAY_S,
        until=span[1],
        visitor=visitor,
    )
    found = []
    for at, day in itertools.groupby(sorted(rows), operator.itemgetter(0)):
        _, kinds, firsts, lasts = zip(*day, strict=True)
        found.append(
            ([*kinds], (max(span[0], at + 60 * min(firsts)), min(span[1], at + 60 * max(lasts) + 60)))
        )
    return found
