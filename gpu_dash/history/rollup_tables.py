"""Updates and rebuilds the roll-ups: `slots`, `calls.kind`, and the tables of visitors and of messages.

One rule makes each call count exactly once: the roll-ups count the calls that started at or after
`rollup_state.complete_since`, and no others. That time is minus infinity, except during a rebuild.

A rebuild counts the calls from newest to oldest, and lowers that time in the same transaction. So it can be
killed and resumed, and several processes can work on it. A call that is added during a rebuild is counted at
once if it started at or after `complete_since`. An older call is counted when the rebuild reaches it.
"""

from __future__ import annotations

import json
import math
import struct
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..core.clock import DAY_S
from . import (
    call_table,
    group_visitors,
    message_filters,
    message_numbers,
    rollups,
    visitor_days,
    visitor_totals,
)
from .database import Database
from .kinds import kind_of, number_kinds
from .rollups import SlotKey, SlotTotals
from .rows import StoredCall

_CALLS_PER_STEP = 250
"""Summing this many calls holds the GIL for a few ms, so a running call never waits long for the GIL."""
_DELETED_BY_DAY = ("visitor_days", "group_visitors", "visitor_totals", "days_to_total", "message_numbers")
_IN_STEP = "calls WHERE started_at >= :since AND started_at < :until"
_SET_KINDS = (
    "UPDATE OR FAIL calls SET kind = json_extract(:kinds, '$.' || rowid)"
    " WHERE started_at >= :since AND started_at < :until AND kind IS NOT json_extract(:kinds, '$.' || rowid)"
)
_NOTE_GROWTH = "UPDATE size_before_upgrade SET added_bytes = max(0, :size - bytes) WHERE added_bytes IS NULL"
_EACH_OUTCOME = """WITH RECURSIVE each(outcome) AS (
    SELECT min(outcome) FROM slots WHERE width = :width UNION ALL
    SELECT (SELECT min(outcome) FROM slots WHERE width = :width AND outcome > each.outcome)
    FROM each WHERE outcome IS NOT NULL
) SELECT outcome FROM each"""
"""Naming the outcomes lets SQLite use the primary key of `slots` to find a time."""


class _Counted(NamedTuple):
    """What some calls add to the roll-ups."""

    slots: dict[SlotKey, SlotTotals]
    visitors: list[tuple[Any, ...]]
    visitors_of_groups: list[tuple[str, int, str]]
    filters: message_filters.Filters
    numbers: list[tuple[str, float]]
    too_old_until: float | None
    """The time of the newest call that was too old for the narrowest slots."""


def _count(calls: Sequence[tuple[StoredCall, int]], now: float) -> _Counted:
    since = now - rollups.NARROWEST_KEPT_S
    too_old = max((call.started_at for call, _ in calls if call.started_at < since), default=None)
    slots, visitors = rollups.slot_totals(calls, since), visitor_days.rows_for(calls)
    of_groups = group_visitors.rows_for(call for call, _ in calls)
    numbers = message_numbers.rows_for(call for call, _ in calls)
    return _Counted(slots, visitors, of_groups, message_filters.filters_for(calls), numbers, too_old)


class RollupTables:
    def __init__(self, database: Database) -> None:
        self._database = database

    def complete_since(self) -> float:
        """Return the time from which every call is counted, or infinity if the stored `LAYOUT` differs."""
        rows = self._database.query(
            "SELECT complete_since FROM rollup_state WHERE layout = :layout", layout=rollups.LAYOUT
        )
        return float(rows[0][0]) if rows else math.inf

    def is_complete(self) -> bool:
        return self.complete_since() == -math.inf

    def usable_since(self) -> dict[int, float]:
        """Return, for each width, the time from which its slots count no deleted call and lack no stored one.

        A rebuild is not taken into account: see `complete_since`.
        """
        ((pruned_until, narrowest_since),) = self._database.query(
            "SELECT (SELECT max(at) FROM horizon), (SELECT max(narrowest_since) FROM rollup_state)"
        )
        since = math.nextafter(pruned_until, math.inf) if pruned_until else -math.inf
        return dict.fromkeys(rollups.WIDTHS, since) | {rollups.WIDTHS[0]: max(since, narrowest_since or 0)}

    def adopt_our_layout(self) -> None:
        """Begin a rebuild, if the stored roll-ups were made with a different `rollups.LAYOUT`."""
        if self.complete_since() == math.inf:
            with self._database.transaction():
                self._complete_since_or_reset()

    def count_new(self, calls: Iterable[tuple[StoredCall, int]], now: float) -> None:
        """Count calls that the current transaction has inserted. Each comes with the number of its kind."""
        since = self._complete_since_or_reset()
        self._add(_count([pair for pair in calls if pair[0].started_at >= since], now))

    def delete_before(self, before: float) -> None:
        """Delete the roll-ups that end before `before`, and the kinds that no call has any more.

        Call this inside a transaction.
        """
        for width in rollups.WIDTHS:
            self._delete_slots(width, -math.inf, before - width)
        # Most of these tables are not ordered by time, so they are searched only when a day is due.
        if self._database.query("SELECT 1 FROM visitor_days WHERE at < :at LIMIT 1", at=before - DAY_S):
            for table in _DELETED_BY_DAY:
                self._database.query(f"DELETE FROM {table} WHERE at < :at", at=before - DAY_S)
        self._database.query(
            "DELETE FROM message_filters WHERE week < :week", week=before / message_filters.WEEK_S - 1
        )
        self._database.query("DELETE FROM kinds WHERE NOT EXISTS (SELECT 1 FROM calls WHERE kind = number)")

    def delete_narrowest(self, since: float, until: float) -> None:
        """Delete the narrowest slots that start in this time range. Call this inside a transaction."""
        if (last := self._delete_slots(rollups.WIDTHS[0], since, until)) is not None:
            self._note_no_narrowest_slot(last)

    def _delete_slots(self, width: int, since: float, until: float) -> float | None:
        """Delete the slots of one width that start in this time range. Return the last one's start."""
        slots = (
            f"slots WHERE width = :width AND outcome IN ({_EACH_OUTCOME}) AND at >= :since AND at < :until"
        )
        bounds = {"width": width, "since": since, "until": until}
        ((last,),) = self._database.query(f"SELECT max(at) FROM {slots}", **bounds)
        if last is not None:
            self._database.query(f"DELETE FROM {slots}", **bounds)
        return None if last is None else float(last)

    def _note_no_narrowest_slot(self, at: float) -> None:
        update = "UPDATE rollup_state SET narrowest_since = :since WHERE narrowest_since < :since"
        self._database.query(update, since=at + rollups.WIDTHS[0])

    def recount_until(self, at: float) -> None:
        """Delete the roll-ups up to the end of the day that contains `at`, so that they are rebuilt.

        Call this inside a transaction.
        """
        day_end = (at // DAY_S + 1) * DAY_S
        if (since := self._complete_since_or_reset()) > day_end:
            # A rebuild is under way, and may have counted a part of its current day.
            day_end = (since // DAY_S + 1) * DAY_S
        self._drop_before(day_end)

    def rebuild_step(self) -> bool:
        """Count the next few hundred calls, or total a day's visitors. Return False if nothing was left."""
        database = self._database
        if not self.is_complete():
            self._count_older_calls()
            return True
        if visitor_totals.total_next_day(database, time.time()):
            return True
        if database.query("SELECT 1 FROM size_before_upgrade WHERE added_bytes IS NULL"):
            with database.transaction():
                database.query(_NOTE_GROWTH, size=database.size_bytes())
        return False

    def finish_rebuild(self) -> None:
        while self.rebuild_step():
            pass

    def _count_older_calls(self) -> None:
        self.adopt_our_layout()
        database, until, now = self._database, self.complete_since(), time.time()
        oldest = database.query(
            "SELECT started_at FROM calls WHERE started_at < :until ORDER BY 1 DESC LIMIT 1 OFFSET :count",
            until=until,
            count=_CALLS_PER_STEP,
        )
        step = {"since": oldest[0][0] if oldest else -math.inf, "until": until}
        # The calls are summed up outside the transaction, so that forks and other writers need not wait.
        # The result is discarded if another thread or process has changed these calls in the meantime.
        rowids = self._rowids(step)
        calls = call_table.select(database, _IN_STEP, **step)
        kinds = [*map(kind_of, calls)]
        with database.transaction():
            numbers = number_kinds(database, kinds)
        counted = _count([*zip(calls, numbers, strict=True)], now)
        by_rowid = {rowids.get(call.id): number for call, number in zip(calls, numbers, strict=True)}
        with database.transaction():
            is_same = self._rowids(step) == rowids and number_kinds(database, kinds) == numbers
            if is_same and self.complete_since() == until != math.inf:
                database.query("UPDATE rollup_state SET complete_since = :since", since=step["since"])
                database.query(_SET_KINDS, kinds=json.dumps(by_rowid), **step)
                self._add(counted)

    def _rowids(self, step: dict[str, float]) -> dict[str, int]:
        return dict(self._database.table("id, rowid", _IN_STEP, **step))

    def _complete_since_or_reset(self) -> float:
        # Another version that shares the store may have changed the layout since we opened it.
        since = self.complete_since()
        return self._drop_before(math.inf) if since == math.inf else since

    def _drop_before(self, until: float) -> float:
        """Delete the roll-ups before `until`, so that they are rebuilt. Return the new `complete_since`.

        `until` must be the end of a day, or infinity.
        """
        query = self._database.query
        for table in ("slots", *_DELETED_BY_DAY):
            query(f"DELETE FROM {table}" + (" WHERE at < :until" if until < math.inf else ""), until=until)
        query("DELETE FROM message_filters WHERE week <= :week", week=until / message_filters.WEEK_S - 1)
        ((newest,),) = query("SELECT max(started_at) FROM calls WHERE started_at < :until", until=until)
        since = -math.inf if newest is None else math.nextafter(newest, math.inf)
        narrowest_since = 0 if until == math.inf else self.usable_since()[rollups.WIDTHS[0]]
        query("DELETE FROM rollup_state")
        query(
            "INSERT INTO rollup_state (layout, complete_since, narrowest_since)"
            " VALUES (:layout, :since, :at)",
            layout=rollups.LAYOUT,
            since=since,
            at=narrowest_since,
        )
        return since

    def _add(self, counted: _Counted) -> None:
        keys = [*counted.slots]
        stored = self._database.table(
            "key, hex(kinds), hex(figures), hex(run_times)",
            "json_each(:keys) CROSS JOIN slots ON width = json_extract(value, '$[0]')"
            " AND outcome = json_extract(value, '$[1]') AND at = json_extract(value, '$[2]')"
            " AND function = json_extract(value, '$[3]')",
            keys=json.dumps(keys),
        )
        try:
            for index, *packed in stored:
                counted.slots[keys[index]].merge(SlotTotals.unpack(*map(bytes.fromhex, packed)))
        except struct.error:  # A roll-up is damaged. The calls are intact, so rebuild from them.
            self._drop_before(math.inf)
            return
        self._database.insert(
            "REPLACE INTO slots (width, outcome, at, function, kinds, figures, run_times)",
            [(*key, *slot.pack()) for key, slot in counted.slots.items()],
        )
        visitor_days.add(self._database, counted.visitors)
        visitor_totals.list_days(self._database, (row[0] for row in counted.visitors))
        group_visitors.add(self._database, counted.visitors_of_groups)
        message_numbers.add(self._database, counted.numbers)
        message_filters.add(self._database, counted.filters)
        if counted.too_old_until is not None:
            self._note_no_narrowest_slot(counted.too_old_until)
