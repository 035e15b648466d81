"""Keeps the table `group_visitors`: who met each failure group on each UTC day. It is a roll-up."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from ..core.clock import DAY_S
from .database import Database
from .kinds import Kind, kind_of
from .rows import StoredCall


def rows_for(calls: Iterable[StoredCall]) -> list[tuple[str, int, str]]:
    key_of = functools.cache(Kind.group_key)
    return [
        (key_of(kind_of(call)), int(call.started_at // DAY_S) * DAY_S, call.visitor)
        for call in calls
        if call.outcome != "ok" and call.visitor
    ]


def add(database: Database, rows: Sequence[Sequence[Any]]) -> None:
    database.insert("INSERT OR IGNORE INTO group_visitors (group_key, at, visitor)", rows)
