"""Reads and writes the store's `profiles` table, which has the profile and the output of recent calls."""

from __future__ import annotations

import contextlib
import json
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...core.profile import Profile
from ..database import Database
from ..events import table as events
from ..selection import Selection

LATEST_CALLS = 1000
_SLOWEST_PER_FUNCTION = 20
_OLDER_FAILURES = 2000
LAST_PER_DEPLOY = 20
"""Each function keeps this many profiles of each recent deploy, to compare the next deploy with."""
_RECENT_DEPLOYS = 20
SHARE_OF_CAP = 0.25
"""The share of `max_history_mb` that profiles may take."""

_IDS = "(SELECT value FROM json_each(:ids))"
_HAS_FAILED = "outcome NOT IN ('ok', 'cancelled')"
_OLDER_TO_DELETE = f"""SELECT rowid FROM (
    SELECT rowid, started_at, {_HAS_FAILED} AS has_failed,
        row_number() OVER (PARTITION BY {_HAS_FAILED} ORDER BY started_at DESC) AS by_age,
        row_number() OVER (PARTITION BY {_HAS_FAILED}, function ORDER BY run_s DESC) AS by_time
    FROM profiles
) WHERE started_at < :recent_since AND
    CASE WHEN has_failed THEN by_age > {_OLDER_FAILURES} ELSE by_time > {_SLOWEST_PER_FUNCTION} END"""
_LAST_OF_DEPLOYS = f"""SELECT number FROM (
    SELECT profiles.rowid AS number,
        row_number() OVER (PARTITION BY deploy, calls.function ORDER BY calls.started_at DESC) AS by_age
    FROM profiles CROSS JOIN calls USING (id) WHERE calls.outcome = 'ok'
        AND deploy IN (SELECT key FROM {events.DEPLOYS} ORDER BY at DESC LIMIT {_RECENT_DEPLOYS})
) WHERE by_age <= {LAST_PER_DEPLOY}"""
_OVER_BUDGET = """SELECT rowid FROM (
    SELECT rowid, sum(bytes) OVER (ORDER BY started_at DESC, rowid) AS total FROM profiles
) WHERE total > :max_bytes"""
_ROW_BYTES = 200
"""About what a row takes in the table and its indexes, apart from its profile and output."""


class Row(NamedTuple):
    id: str
    function: str
    outcome: str
    started_at: float
    run_s: float | None
    output: str | None
    profile: bytes | None
    """The profile's JSON, compressed with zlib."""

    def profile_json(self) -> bytes | None:
        with contextlib.suppress(zlib.error):
            return self.profile and zlib.decompress(self.profile)
        return None

    def read_profile(self) -> Profile | None:
        return Profile.from_json(data) if (data := self.profile_json()) else None


_COLUMNS = ", ".join(Row._fields)


def add(database: Database, rows: Sequence[Row], archived: bool = False) -> None:
    """Add the rows that the table does not have yet."""
    sized = [(*row, _ROW_BYTES + len(row.profile or b"") + len((row.output or "").encode())) for row in rows]
    with database.transaction():
        head = f"INSERT OR IGNORE INTO profiles ({_COLUMNS}, bytes, archived)"
        database.insert(head, sized, constants=str(int(archived)))


def by_id(database: Database, ids: Iterable[str]) -> list[Row]:
    return _select(database, f"id IN {_IDS} ORDER BY started_at DESC", ids=json.dumps([*ids]))


def selected(database: Database, selection: Selection, limit: int, slowest: int) -> list[Row]:
    """Return the profiled calls of a selection: the latest `limit`, and the `slowest` that succeeded."""
    filters, parameters = selection.filters_as_sql()
    rowids = (
        f"SELECT rowid FROM profiles WHERE {filters} AND started_at >= :since AND started_at < :until"
        " AND profile IS NOT NULL"
    )
    return _select(
        database,
        f"rowid IN ({rowids} ORDER BY started_at DESC LIMIT {limit})"
        f" OR rowid IN ({rowids} AND outcome = 'ok' ORDER BY run_s DESC LIMIT {slowest})"
        " ORDER BY started_at DESC",
        since=selection.since,
        until=selection.until,
        **parameters,
    )


def recent_since(database: Database) -> float:
    """Return the time from which every call keeps its detail. Before it, only failed and slow ones do."""
    rows = database.query(
        "SELECT started_at FROM calls WHERE outcome != 'queue_full'"
        f" ORDER BY started_at DESC LIMIT 1 OFFSET {LATEST_CALLS - 1}"
    )
    return float(rows[0][0]) if rows else 0.0


def prune(database: Database, max_history_bytes: float) -> None:
    """Delete the rows of calls that are gone or no longer keep their detail, then the oldest over the cap."""
    since = recent_since(database)
    with database.transaction() as connection:
        connection.execute("DELETE FROM profiles WHERE started_at <= (SELECT max(at) FROM horizon)")
        connection.execute(
            f"DELETE FROM profiles WHERE rowid IN ({_OLDER_TO_DELETE} EXCEPT {_LAST_OF_DEPLOYS})",
            {"recent_since": since},
        )
        connection.execute(
            f"DELETE FROM profiles WHERE rowid IN ({_OVER_BUDGET})",
            {"max_bytes": SHARE_OF_CAP * max_history_bytes},
        )


def unarchived(database: Database, limit: int) -> list[Row]:
    return _select(database, f"NOT archived ORDER BY started_at LIMIT {limit}")


def mark_archived(database: Database, rows: Iterable[Row]) -> None:
    with database.transaction() as connection:
        ids = json.dumps([row.id for row in rows])
        connection.execute(f"UPDATE profiles SET archived = 1 WHERE id IN {_IDS}", {"ids": ids})


def mark_all_unarchived(database: Database) -> None:
    with database.transaction() as connection:
        connection.execute("UPDATE profiles SET archived = 0")


def _select(database: Database, condition: str, **parameters: object) -> list[Row]:
    return [
        *map(Row._make, database.query(f"SELECT {_COLUMNS} FROM profiles WHERE {condition}", **parameters))
    ]
