"""Updates and rebuilds the roll-ups: the totals for each time slot, in the tables `tallies` and `failures`.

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
from typing import Any

from . import call_table, rollups
from .database import Database
from .rollups import SlotTotals
from .rows import DAY_S, StoredCall

_CALLS_PER_STEP = 250
"""Summing this many calls holds the GIL for about 2 ms, so a running call never waits long for the GIL."""
_IN_STEP = "calls WHERE started_at >= :since AND started_at < :until"

_ADD_TO_FAILURES = """ON CONFLICT (width, at, function, outcome, error_type, place) DO UPDATE SET
    calls = calls + excluded.calls, last_at = max(last_at, excluded.last_at),
    last_id = CASE WHEN excluded.last_at > last_at THEN excluded.last_id ELSE last_id END"""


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

    def adopt_our_layout(self) -> None:
        """Begin a rebuild, if the stored roll-ups were made with a different `rollups.LAYOUT`."""
        if self.complete_since() == math.inf:
            with self._database.transaction():
                self._complete_since_or_reset()

    def count_new(self, calls: Iterable[StoredCall], now: float) -> None:
        """Count calls that the current transaction has inserted."""
        since = self._complete_since_or_reset()
        counted = [call for call in calls if call.started_at >= since]
        self._add(rollups.slot_totals(counted, now), rollups.failure_rows(counted, now))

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
        """Count the next few hundred calls, in a few ms. Return False if there was nothing to rebuild."""
        if self.is_complete():
            return False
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
        before = self._checksum(step)
        calls = call_table.select(database, _IN_STEP, **step)
        totals, failures = rollups.slot_totals(calls, now), rollups.failure_rows(calls, now)
        with database.transaction():
            if self.complete_since() == until != math.inf and self._checksum(step) == before:
                database.query("UPDATE rollup_state SET complete_since = :since", since=step["since"])
                self._add(totals, failures)
        return True

    def finish_rebuild(self) -> None:
        while self.rebuild_step():
            pass

    def _checksum(self, step: dict[str, float]) -> list[Any]:
        return self._database.query(f"SELECT count(*), total(rowid) FROM {_IN_STEP}", **step)

    def _complete_since_or_reset(self) -> float:
        # Another version that shares the store may have changed the layout since we opened it.
        since = self.complete_since()
        return self._drop_before(math.inf) if since == math.inf else since

    def _drop_before(self, until: float) -> float:
        """Delete the roll-ups before `until`, so that they are rebuilt. Return the new `complete_since`.

        `until` must be the end of a day, or infinity.
        """
        query = self._database.query
        for table in ("tallies", "failures"):
            query(f"DELETE FROM {table} WHERE at < :until", until=until)
        ((newest,),) = query("SELECT max(started_at) FROM calls WHERE started_at < :until", until=until)
        since = -math.inf if newest is None else math.nextafter(newest, math.inf)
        query("DELETE FROM rollup_state")
        query(
            "INSERT INTO rollup_state (layout, complete_since) VALUES (:layout, :since)",
            layout=rollups.LAYOUT,
            since=since,
        )
        return since

    def _add(self, totals: dict[tuple[int, int, str], SlotTotals], failures: Sequence[Sequence[Any]]) -> None:
        stored = self._database.table(
            "width, at, function, hex(figures), hex(run_times)",
            "json_each(:keys) CROSS JOIN tallies ON width = json_extract(value, '$[0]')"
            " AND at = json_extract(value, '$[1]') AND function = json_extract(value, '$[2]')",
            keys=json.dumps([*totals]),
        )
        try:
            for width, at, function, *packed in stored:
                totals[width, at, function].merge(SlotTotals.unpack(*map(bytes.fromhex, packed)))
        except struct.error:  # A roll-up is damaged. The calls are intact, so rebuild from them.
            self._drop_before(math.inf)
            return
        self._database.insert(
            "REPLACE INTO tallies (width, at, function, figures, run_times)",
            [(*key, *slot.pack()) for key, slot in totals.items()],
        )
        self._database.insert(
            "INSERT INTO failures (width, at, function, outcome, error_type, place, calls, last_at, last_id)",
            failures,
            _ADD_TO_FAILURES,
        )
