"""Reads and writes the store's `events` table.

An event is identified by its `kind`, `key` and `at`. Adding it again with a later `until` replaces it, so the
copies of several processes merge to the same row in any order.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..database import Database

RUN = "run"
"""One process of the app, from its start until it was last seen running. The key is its deploy's id."""
FINGERPRINT = "fingerprint"
"""What a deploy consists of. The key is the deploy's id, and `at` is 0."""
ALERT = "alert"
"""An alert that was sent at `at`, and whose cause was last seen at `until`."""
DELIVERY = "delivery"
"""The last attempt to post to the webhook, made at `until`. The key is empty, and `at` is 0."""

_MAX_EVENTS_OF_A_KIND = 5000
_MAX_FINGERPRINTS = 200
DEPLOYS = f"""(
    SELECT key, at FROM (
        SELECT key, at, lag(key) OVER (ORDER BY at) AS earlier FROM events WHERE kind = '{RUN}'
    ) WHERE key IS NOT earlier
)"""
"""SQL for the runs that are deploys, because their fingerprint differs from that of the run before."""


class Event(NamedTuple):
    kind: str
    key: str
    at: float
    until: float
    data: str = "{}"
    """A JSON object."""

    def fields(self) -> dict[str, Any]:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(self.data), dict):
                return found
        return {}


_COLUMNS = ", ".join(Event._fields)
_KEEP_LATER = """ON CONFLICT (kind, key, at) DO UPDATE
    SET until = excluded.until, data = excluded.data, archived = excluded.archived
    WHERE excluded.until > until"""


def add(database: Database, events: Sequence[Event], archived: bool = False) -> None:
    with database.transaction():
        database.insert(f"INSERT INTO events ({_COLUMNS}, archived)", events, _KEEP_LATER, str(int(archived)))


def select(database: Database, kind: str, key: str | None = None) -> list[Event]:
    """Return the events of one kind, oldest first."""
    of_key = "" if key is None else "AND key = :key"
    return _select(database, f"kind = :kind {of_key} ORDER BY at", kind=kind, key=key)


def prune(database: Database, before: float) -> None:
    """Delete the events that ended before `before`, and the oldest of a kind that has too many.

    The starts of the last two deploys stay whatever their age, as they say what changed last, and when.
    """
    limit = f"CASE kind WHEN '{FINGERPRINT}' THEN {_MAX_FINGERPRINTS} ELSE {_MAX_EVENTS_OF_A_KIND} END"
    too_many = f"""SELECT rowid FROM (
        SELECT rowid, kind, row_number() OVER (PARTITION BY kind ORDER BY until DESC) AS by_age FROM events
    ) WHERE by_age > {limit}"""
    is_expired = f"""until < :before
        AND (kind != '{FINGERPRINT}' OR key NOT IN (SELECT key FROM events WHERE kind = '{RUN}'))"""
    last_deploys = f"SELECT '{RUN}', key, at FROM {DEPLOYS} ORDER BY at DESC LIMIT 2"
    with database.transaction() as connection:
        connection.execute(
            f"DELETE FROM events WHERE ({is_expired} OR rowid IN ({too_many}))"
            f" AND (kind, key, at) NOT IN ({last_deploys})",
            {"before": before},
        )


def everything(database: Database) -> list[Event]:
    return _select(database, "1")


def unarchived(database: Database, limit: int) -> list[Event]:
    return _select(database, f"NOT archived ORDER BY until LIMIT {limit}")


def mark_archived(database: Database, events: Sequence[Event]) -> None:
    """Note that the archive has these events. One that has changed since it was read stays unarchived."""
    with database.transaction() as connection:
        same = "kind = ? AND key = ? AND at = ? AND until = ?"
        connection.executemany(f"UPDATE events SET archived = 1 WHERE {same}", [each[:4] for each in events])


def _select(database: Database, condition: str, **parameters: object) -> list[Event]:
    rows = database.query(f"SELECT {_COLUMNS} FROM events WHERE {condition}", **parameters)
    return [*map(Event._make, rows)]
