"""The local store: adding rows, reading calls back, and tracking which rows the archive has.

Adding is idempotent: a call that is already in the store is not counted again.
"""

from __future__ import annotations

import json
import math
import sqlite3
import time
from collections.abc import Iterable
from pathlib import Path

from . import call_table
from .database import Database
from .details import table as profiles
from .events import table as events
from .kinds import kind_of, number_kinds
from .rollup_tables import RollupTables
from .rows import SLOT_RETENTION_S, Batch, MemoryPeak, StoredCall
from .selection import Selection

_ROWS_PER_MOVE = 1000
_MAX_CALLS_SEARCHED = 10_000
"""A filtered search looks through only this many of the latest calls, so that its cost is bounded."""
_WAS_HANDLED = "outcome != 'queue_full'"
_LIST = "(SELECT value FROM json_each(:list))"
_PEAK_COLUMNS = ", ".join(MemoryPeak._fields)

_KEEP_HIGHER_PEAK = """ON CONFLICT (width, at, device) DO UPDATE SET
    used_mb = coalesce(max(used_mb, excluded.used_mb), used_mb, excluded.used_mb),
    reserved_mb = max(reserved_mb, excluded.reserved_mb), archived = min(archived, excluded.archived)
    WHERE coalesce(excluded.used_mb, -1) > coalesce(used_mb, -1) OR excluded.reserved_mb > reserved_mb"""


class Store(Database):
    """The history in one SQLite file. With no path, it is kept in memory. Threads may share it.

    Opening an older store migrates its tables. Its roll-ups are then incomplete, until they are rebuilt with
    `rollups.rebuild_step`. `History` does that in the background.
    """

    def __init__(self, path: Path | None) -> None:
        super().__init__(path)
        self.restored_calls = 0
        """How many calls have come from the archive since the store was opened."""
        try:
            self.rollups.adopt_our_layout()
        except BaseException:
            self.close()
            raise

    @property
    def rollups(self) -> RollupTables:
        return RollupTables(self)

    # Reading

    def latest_calls(
        self, limit: int, function: str | None = None, since: float = 0, until: float = math.inf
    ) -> list[StoredCall]:
        """Return the latest calls, newest first."""
        latest = (
            f"SELECT * FROM calls WHERE started_at >= :since AND started_at < :until"
            f" {_function_filter(function)} ORDER BY started_at DESC LIMIT :limit"
        )
        return self._newest_first(latest, since=since, until=until, function=function, limit=limit)

    def latest_handled_calls(self, limit: int, function: str | None = None) -> list[StoredCall]:
        """Return the latest calls, newest first, without those that Gradio's queue turned away."""
        latest = (
            f"SELECT * FROM calls WHERE {_WAS_HANDLED} {_function_filter(function)}"
            " ORDER BY started_at DESC LIMIT :limit"
        )
        return self._newest_first(latest, function=function, limit=limit)

    def latest_runs(
        self, function: str, setup: str | None, limit: int, timed: bool = False
    ) -> list[StoredCall]:
        """Return a function's latest calls that got their device and have this `setup`, newest first.

        With `timed`, only calls that succeeded or ran out of time are included. If none of the calls had a
        cold start, a few earlier calls that had one are added, to show how long a cold start takes.
        """
        ran = "(run_s IS NOT NULL OR outcome = 'reservation_exceeded') AND fallback_reason IS NULL"
        if timed:
            ran += " AND outcome IN ('ok', 'reservation_exceeded', 'time_limit')"
        latest = (
            f"SELECT * FROM calls WHERE function = :function AND {_WAS_HANDLED}"
            f" ORDER BY started_at DESC LIMIT {_MAX_CALLS_SEARCHED}"
        )
        runs = f"SELECT * FROM ({latest}) WHERE setup IS :setup AND {ran}"
        calls = self._newest_first(f"{runs} LIMIT {limit}", function=function, setup=setup)
        if len(calls) == limit and all(call.cold is False for call in calls):
            calls += self._newest_first(f"{runs} AND cold LIMIT 10", function=function, setup=setup)
        return calls

    def predicted_calls(self, limit: int, selection: Selection) -> list[StoredCall]:
        """Return the latest calls that ran with a time predicted by `duration="auto"`, newest first."""
        filters, parameters = selection.filters_as_sql()
        latest = (
            "SELECT * FROM calls INDEXED BY calls_predicted WHERE predicted_s IS NOT NULL"
            f" AND started_at >= :since AND started_at < :until"
            f" ORDER BY started_at DESC LIMIT {_MAX_CALLS_SEARCHED}"
        )
        runs = (
            f"SELECT * FROM ({latest}) WHERE run_s IS NOT NULL AND fallback_reason IS NULL"
            f" AND {filters} LIMIT :limit"
        )
        return self._newest_first(
            runs, since=selection.since, until=selection.until, limit=limit, **parameters
        )

    def _newest_first(self, select: str, **parameters: object) -> list[StoredCall]:
        return sorted(call_table.select(self, f"({select})", **parameters), key=lambda call: -call.started_at)

    def calls_by_id(self, ids: Iterable[str]) -> list[StoredCall]:
        return call_table.select(self, f"calls WHERE id IN {_LIST}", list=json.dumps([*ids]))

    def calls_after(
        self, at: float, call_id: str, limit: int, function: str | None = None
    ) -> list[StoredCall]:
        """Return a page of calls, oldest first. For the next page, pass the time and id of its last call."""
        page = (
            f"calls WHERE started_at >= :at AND (started_at > :at OR id > :id) {_function_filter(function)}"
            " ORDER BY started_at, id LIMIT :limit"
        )
        return call_table.select_exactly(self, page, at=at, id=call_id, function=function, limit=limit)

    def function_names(self) -> set[str]:
        """Return the names of the functions that the roll-ups have counted."""
        return {name for (name,) in self.table("function", "(SELECT DISTINCT function FROM kinds)")}

    def first_at(self) -> float | None:
        """Return the time of the oldest stored call or app start, if there is one."""
        (times,) = self.query("SELECT (SELECT min(started_at) FROM calls), (SELECT min(at) FROM starts)")
        return min((at for at in times if at is not None), default=None)

    def last_start(self) -> float:
        """Return when the app last started, or 0."""
        return float(self.query("SELECT max(at) FROM starts")[0][0] or 0)

    def pruned_until(self) -> float:
        """Return the time of the newest call that was pruned, or 0. Roll-ups may still count that call."""
        return float(self.query("SELECT max(at) FROM horizon")[0][0] or 0)

    def newest_before(self, at: float) -> float | None:
        """Return the time of the last call, app start or memory reading before `at`, if there is one."""
        (times,) = self.query(
            "SELECT (SELECT max(started_at) FROM calls WHERE started_at < :at),"
            " (SELECT max(at) FROM starts WHERE at < :at),"
            " (SELECT max(at) FROM levels WHERE width = :width AND at < :at - :width)",
            at=at,
            width=min(SLOT_RETENTION_S),
        )
        return max((found for found in times if found is not None), default=None)

    # Writing

    def add(self, batch: Batch, archived: bool = False, is_new: bool = True) -> None:
        """Add the rows that the store does not have yet, in one transaction.

        A batch from the archive (`archived`) or from another store (`is_new=False`) may hold calls that this
        store has pruned. Those calls are left out, so that they are not counted again.
        """
        now, flag = time.time(), str(int(archived))
        with self.transaction():
            pruned_until = self.pruned_until() if archived or not is_new else -1
            calls = {call.id: call for call in batch.calls if call.started_at > pruned_until}
            if calls:
                for (known,) in self.table("id", f"calls WHERE id IN {_LIST}", list=json.dumps([*calls])):
                    del calls[known]
            if calls:
                numbers = number_kinds(self, [*map(kind_of, calls.values())])
                with_kinds = [*zip(calls.values(), numbers, strict=True)]
                call_table.insert(self, with_kinds, archived)
                self.rollups.count_new(with_kinds, now)
                self.restored_calls += len(calls) * archived
            peaks = [
                peak for peak in batch.peaks if peak.at + peak.width > pruned_until and peak.is_kept(now)
            ]
            self.insert(f"INSERT INTO levels ({_PEAK_COLUMNS}, archived)", peaks, _KEEP_HIGHER_PEAK, flag)
            starts = [(at,) for at in batch.starts if at > pruned_until]
            self.insert("INSERT OR IGNORE INTO starts (at, archived)", starts, constants=flag)

    def move_into(self, target: Store) -> None:
        """Copy every row to `target`, and close this store. If the copy fails, the store stays open.

        To track its progress, the copy marks this store's rows as archived, even if the archive lacks them.
        """
        with self.closed_to_other_threads():
            self.mark_all_unarchived()
            try:
                while any(batch := self.unarchived(_ROWS_PER_MOVE)):
                    target.add(batch, is_new=False)
                    self.mark_archived(batch)
                profiles.mark_all_unarchived(self)
                while rows := profiles.unarchived(self, _ROWS_PER_MOVE):
                    profiles.add(target, rows)
                    profiles.mark_archived(self, rows)
                events.add(target, events.everything(self))
            except sqlite3.Error:
                self.mark_all_unarchived()
                profiles.mark_all_unarchived(self)
                raise
            self.close()

    # What the archive has

    def unarchived(self, limit: int) -> Batch:
        """Return rows that are not archived yet: up to `limit` each of calls, memory peaks and app starts."""
        due = (
            "(SELECT * FROM calls WHERE unsent UNION ALL SELECT * FROM calls WHERE NOT archived"
            " ORDER BY started_at LIMIT :limit)"
        )
        with self.transaction(writes=False):
            calls = call_table.select_exactly(self, due, limit=limit)
            peaks = self.query(f"SELECT {_PEAK_COLUMNS} FROM levels WHERE NOT archived LIMIT :n", n=limit)
            starts = self.query("SELECT at FROM starts WHERE NOT archived LIMIT :n", n=limit)
        return Batch(calls, [*map(MemoryPeak._make, peaks)], [at for (at,) in starts])

    def mark_archived(self, batch: Batch) -> None:
        """Note that the archive has these rows. A peak that has risen since it was read stays unarchived."""
        ids = json.dumps([call.id for call in batch.calls])
        same_peak = " AND ".join(f"{name} IS ?" for name in MemoryPeak._fields)
        with self.transaction() as connection:
            connection.execute(
                f"UPDATE calls SET archived = 1, unsent = 0 WHERE id IN {_LIST}", {"list": ids}
            )
            connection.executemany(f"UPDATE levels SET archived = 1 WHERE {same_peak}", batch.peaks)
            connection.executemany("UPDATE starts SET archived = 1 WHERE at = ?", zip(batch.starts))

    def mark_all_unarchived(self) -> None:
        with self.transaction() as connection:
            connection.execute("UPDATE calls SET unsent = 1 WHERE archived AND NOT unsent")
            for table in ("levels", "starts"):
                connection.execute(f"UPDATE {table} SET archived = 0")
            connection.execute("DELETE FROM segments")

    def known_segments(self) -> set[str]:
        """Return the names of the archive's segments that this store has written or fully restored."""
        return {name for (name,) in self.table("name", "segments")}

    def update_known_segments(self, add: Iterable[str] = (), remove: Iterable[str] = ()) -> None:
        with self.transaction() as connection:
            self.insert("INSERT OR IGNORE INTO segments (name)", [*zip(add)])
            connection.execute(f"DELETE FROM segments WHERE name IN {_LIST}", {"list": json.dumps([*remove])})


def _function_filter(function: str | None) -> str:
    return "" if function is None else "AND function = :function"
