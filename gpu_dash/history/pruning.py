"""Deletes the oldest rows of a store, to keep it within its retention period and its size cap."""

from __future__ import annotations

import math
import time

from .details import table as profiles
from .events import table as events
from .rollups import NARROWEST_KEPT_S
from .rows import SLOT_RETENTION_S
from .store import Store

_CALLS_PER_DELETE = 500
_MAX_GROWTH = 10
"""The size cap allows for an unfinished upgrade to make the store this many times as large."""


def prune(store: Store, before: float, max_bytes: float, now: float) -> None:
    """Delete what is older than `before`, and then the oldest calls until the store fits in `max_bytes`.

    `now` comes from `RetentionClock`, which does not follow when the system clock jumps ahead. The age of
    rows that were written after such a jump is measured with the system clock.
    """
    while _delete_oldest_calls(store, before, _CALLS_PER_DELETE):
        pass
    _delete_old_slots(store, before, now)
    profiles.prune(store, max_bytes)
    events.prune(store, before)
    if store.size_bytes() > max_bytes:
        max_bytes += _room_for_upgrade(store, max_bytes)
    while store.size_bytes() > max_bytes:
        ((calls,),) = store.query("SELECT count(*) FROM calls")
        if not _delete_oldest_calls(store, time.time(), min(_CALLS_PER_DELETE, 1 + calls // 10)):
            break
        _delete_old_slots(store, before, now)


def allow_restoring(store: Store, since: float) -> None:
    """Let pruned calls that started after `since` be restored, and have every segment read again.

    This begins a rebuild of the roll-ups. Some roll-ups still count pruned calls, so without a rebuild a
    restored call would be counted twice.
    """
    with store.transaction() as connection:
        if (pruned_until := store.pruned_until()) > max(0, since):
            store.rollups.recount_until(pruned_until)
            connection.execute("UPDATE horizon SET at = ?", (max(0, since),))
            connection.execute("DELETE FROM segments")
            connection.execute("DELETE FROM profile_files")
            connection.execute("DELETE FROM event_files")


def _delete_oldest_calls(store: Store, before: float, limit: int) -> bool:
    """Delete about `limit` of the oldest calls that started before `before`. Return whether any existed."""
    oldest = "SELECT started_at FROM calls WHERE started_at < :before ORDER BY 1 LIMIT :limit"
    ((until,),) = store.query(f"SELECT max(started_at) FROM ({oldest})", before=before, limit=limit)
    if until is not None:
        with store.transaction() as connection:
            connection.execute("DELETE FROM calls WHERE started_at <= ?", (until,))
            connection.execute("DELETE FROM profiles WHERE started_at <= ?", (until,))
            connection.execute("UPDATE horizon SET at = max(at, ?)", (until,))
    return until is not None


def _delete_old_slots(store: Store, before: float, now: float) -> None:
    system_now = time.time()
    if (pruned_until := store.pruned_until()) <= system_now:  # A future time comes from a wrong clock.
        before = max(before, pruned_until)
    with store.transaction() as connection:
        connection.execute("DELETE FROM starts WHERE at < ?", (before,))
        for width, kept_s in SLOT_RETENTION_S.items():
            delete = "DELETE FROM levels WHERE width = ? AND at < ?"
            connection.execute(delete, (width, max(before, now - kept_s) - width))
            if (until := system_now - kept_s - width) > now:
                connection.execute(f"{delete} AND at > ?", (width, until, now))
        store.rollups.delete_before(before)
        store.rollups.delete_narrowest(-math.inf, now - NARROWEST_KEPT_S)
        store.rollups.delete_narrowest(now, system_now - NARROWEST_KEPT_S)


def _room_for_upgrade(store: Store, max_bytes: float) -> float:
    """Return the bytes by which the store may exceed its cap, because an upgrade added indexes and roll-ups.

    The room shrinks as new calls arrive. It ends when they alone fill the cap, or when no older call is left.
    """
    rows = store.query(
        "SELECT bytes, calls, newest_at, added_bytes FROM size_before_upgrade"
        " WHERE newest_at >= (SELECT min(started_at) FROM calls)"
    )
    if not rows:
        return 0
    ((old_bytes, old_calls, newest_at, added_bytes),) = rows
    if added_bytes is None:
        return float((_MAX_GROWTH - 1) * old_bytes)
    ((new_calls,),) = store.query("SELECT count(*) FROM calls WHERE started_at > :at", at=newest_at)
    new_bytes = new_calls * (old_bytes + added_bytes) / old_calls
    return float(added_bytes * (1 - new_bytes / max_bytes)) if new_bytes < max_bytes else 0
