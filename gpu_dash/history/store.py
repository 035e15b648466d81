"""The local SQLite store. Adding is idempotent: a call that is already there is not counted again.

Python's sqlite3 gives up the GIL for each statement and each row, and beside a busy thread takes 5 ms to
win it back. So rows go in many to a statement, and those for the tab come out as one JSON value.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import sqlite3
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from . import rollups, schema
from .fork_lock import ForkLock
from .rollups import Tally
from .rows import DAY_S, KEPT_S, Batch, Level, StoredCall

_MOST_VALUES = 32_766 if sqlite3.sqlite_version_info >= (3, 32) else 999
_ROWS_AT_ONCE = 200
_MOVED_AT_ONCE = 1000
_DROPPED_AT_ONCE = 5000
_FARTHEST = 10_000
"""How many of a function's calls are looked through for those of one kind."""
_COLUMNS = ", ".join(StoredCall._fields)
_LISTED = "(SELECT value FROM json_each(:list))"

_HIGHER_LEVEL = """ON CONFLICT (width, at, device) DO UPDATE SET
    used_mb = coalesce(max(used_mb, excluded.used_mb), used_mb, excluded.used_mb),
    reserved_mb = max(reserved_mb, excluded.reserved_mb), archived = min(archived, excluded.archived)
    WHERE coalesce(excluded.used_mb, -1) > coalesce(used_mb, -1) OR excluded.reserved_mb > reserved_mb"""
_MORE_FAILURES = """ON CONFLICT (width, at, function, outcome, error_type, place) DO UPDATE SET
    calls = calls + excluded.calls, last_at = max(last_at, excluded.last_at),
    last_id = CASE WHEN excluded.last_at > last_at THEN excluded.last_id ELSE last_id END"""


class Store:
    """Safe to share between threads. With no path, it lives in memory."""

    def __init__(self, path: Path | None) -> None:
        self.damage: str | None = None
        """Set once any statement has found the file damaged."""
        self.restored_calls = 0
        """How many calls have come from the archive."""
        self._lock = ForkLock()
        with self._lock:
            self._db = schema.connect(path)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @contextlib.contextmanager
    def _using(self, writes: bool = False) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                if writes:
                    with self._db:
                        self._db.execute("BEGIN IMMEDIATE")
                        yield self._db
                else:
                    yield self._db
            except (sqlite3.Error, struct.error) as error:
                if schema.is_damage(error) or isinstance(error, struct.error):
                    self.damage = str(error)
                raise

    # Reading

    def query(self, sql: str, **parameters: object) -> list[Any]:
        with self._using() as database:
            return database.execute(sql, parameters).fetchall()

    def table(self, columns: str, source: str, **parameters: object) -> list[Any]:
        """`SELECT columns FROM source` in one step. It promises no order, and keeps 15 digits of a float."""
        ((text,),) = self.query(f"SELECT json_group_array(json_array({columns})) FROM {source}", **parameters)
        return list(json.loads(text))

    def latest_calls(self, limit: int, function: str | None = None, since: float = 0) -> list[StoredCall]:
        own = "" if function is None else "AND function = :function"
        latest = f"SELECT * FROM calls WHERE started_at >= :since {own} ORDER BY started_at DESC LIMIT :most"
        return self._newest_first(latest, since=since, function=function, most=limit)

    def latest_runs(
        self, function: str, setup: str | None, limit: int, timed: bool = False
    ) -> list[StoredCall]:
        """Those that got their device. With `timed`, only those that ran to their end or were cut short.

        If all of them were warm, a few earlier ones are added that show what a cold start takes.
        """
        ran = "(run_s IS NOT NULL OR outcome = 'reservation_exceeded') AND fallback_reason IS NULL"
        if timed:
            ran += " AND outcome IN ('ok', 'reservation_exceeded', 'time_limit')"
        near = f"SELECT * FROM calls WHERE function = :function ORDER BY started_at DESC LIMIT {_FARTHEST}"
        own = f"SELECT * FROM ({near}) WHERE setup IS :setup AND {ran}"
        calls = self._newest_first(f"{own} LIMIT {limit}", function=function, setup=setup)
        if len(calls) == limit and all(call.cold is False for call in calls):
            calls += self._newest_first(f"{own} AND cold LIMIT 10", function=function, setup=setup)
        return calls

    def predicted_calls(self, limit: int, function: str | None, since: float) -> list[StoredCall]:
        own = "" if function is None else "AND function = :function"
        near = (
            "SELECT * FROM calls INDEXED BY calls_predicted WHERE predicted_s IS NOT NULL"
            f" AND started_at >= :since ORDER BY started_at DESC LIMIT {_FARTHEST}"
        )
        latest = (
            f"SELECT * FROM ({near}) WHERE run_s IS NOT NULL AND fallback_reason IS NULL {own} LIMIT :most"
        )
        return self._newest_first(latest, since=since, function=function, most=limit)

    def _newest_first(self, select: str, **parameters: object) -> list[StoredCall]:
        rows = self.table(_COLUMNS, f"({select})", **parameters)
        return sorted(map(_as_call, rows), key=lambda call: -call.started_at)

    def calls_with(self, ids: Iterable[str]) -> list[StoredCall]:
        return list(
            map(_as_call, self.table(_COLUMNS, f"calls WHERE id IN {_LISTED}", list=json.dumps([*ids])))
        )

    def calls_after(
        self, at: float, call_id: str, limit: int, function: str | None = None
    ) -> list[StoredCall]:
        """A page of calls, oldest first. The next page comes after the time and id of its last."""
        own = "" if function is None else "AND function = :function"
        rows = self.query(
            f"SELECT {_COLUMNS} FROM calls WHERE started_at >= :at AND (started_at > :at OR id > :id) {own}"
            " ORDER BY started_at, id LIMIT :most",
            at=at,
            id=call_id,
            function=function,
            most=limit,
        )
        return list(map(_as_call, rows))

    def function_names(self) -> set[str]:
        source = "(SELECT DISTINCT function FROM tallies WHERE width = :width)"
        return {name for (name,) in self.table("function", source, width=DAY_S)}

    def size_bytes(self) -> int:
        return int(self.query("PRAGMA page_count")[0][0] * self.query("PRAGMA page_size")[0][0])

    def horizon(self) -> float:
        """Calls up to this time have been dropped. Their slots may still count them."""
        return float(self.query("SELECT max(at) FROM horizon")[0][0] or 0)

    def newest_before(self, at: float) -> float | None:
        """Return the time of the last call, start or device sample before `at`, if there is one."""
        (times,) = self.query(
            "SELECT (SELECT max(started_at) FROM calls WHERE started_at < :at),"
            " (SELECT max(at) FROM starts WHERE at < :at),"
            " (SELECT max(at) FROM levels WHERE width = :width AND at < :at - :width)",
            at=at,
            width=min(KEPT_S),
        )
        return max((found for found in times if found is not None), default=None)

    # Writing

    def add(self, batch: Batch, archived: bool = False, is_new: bool = True) -> None:
        """A batch that is from the archive, or is not new, may hold calls that were dropped here."""
        now = time.time()
        with self._using(writes=True):
            horizon = self.horizon() if archived or not is_new else -1
            calls = {call.id: call for call in batch.calls if call.started_at > horizon}
            if calls:
                for (known,) in self.table("id", f"calls WHERE id IN {_LISTED}", list=json.dumps([*calls])):
                    del calls[known]
                self._insert("INSERT INTO calls", [*calls.values()], last=int(archived))
                self.restored_calls += len(calls) * archived
                self._add_tallies(rollups.tallies(calls.values(), now))
                self._add_failures(rollups.failures(calls.values(), now))
            levels = [
                level for level in batch.levels if level.at + level.width > horizon and level.is_kept(now)
            ]
            self._insert("INSERT INTO levels", levels, _HIGHER_LEVEL, last=int(archived))
            starts = [(at,) for at in batch.starts if at > horizon]
            self._insert("INSERT OR IGNORE INTO starts", starts, last=int(archived))

    def _insert(
        self, head: str, rows: Sequence[Sequence[Any]], tail: str = "", last: int | None = None
    ) -> None:
        """`last` is the value of one more column, in every row."""
        width = len(rows[0]) if rows else 1
        marks = f"({', '.join('?' * width)}{'' if last is None else f', {last}'})"
        while rows:  # In powers of two, so that there are few statements to compile and to cache.
            count = 1 << min(len(rows), _ROWS_AT_ONCE, _MOST_VALUES // width).bit_length() - 1
            values = list(itertools.chain.from_iterable(rows[:count]))
            self._db.execute(f"{head} VALUES {', '.join([marks] * count)} {tail}", values)
            rows = rows[count:]

    def _add_tallies(self, tallies: dict[tuple[int, int, str], Tally]) -> None:
        earlier = self.table(
            "width, at, function, hex(figures), hex(run_times)",
            "json_each(:keys) CROSS JOIN tallies ON width = json_extract(value, '$[0]')"
            " AND at = json_extract(value, '$[1]') AND function = json_extract(value, '$[2]')",
            keys=json.dumps([*tallies]),
        )
        for width, at, function, *packed in earlier:
            tallies[width, at, function].merge(Tally.unpack(*map(bytes.fromhex, packed)))
        self._insert("REPLACE INTO tallies", [(*key, *tally.pack()) for key, tally in tallies.items()])

    def _add_failures(self, rows: Sequence[Sequence[Any]]) -> None:
        self._insert("INSERT INTO failures", rows, _MORE_FAILURES)

    def lower_horizon(self, to: float) -> None:
        """Let dropped calls that are later than `to` be taken in again, and have every segment read anew."""
        now = time.time()
        with self._using(writes=True) as database:
            if (horizon := self.horizon()) <= max(0, to):
                return
            # Slots that still count dropped calls would count them twice, so they are summed up again.
            for table in ("tallies", "failures"):
                database.execute(f"DELETE FROM {table} WHERE at <= ?", (horizon,))
            page = self.calls_after(0, "", _MOVED_AT_ONCE)
            while page and page[0].started_at < horizon + max(KEPT_S):
                tallies = rollups.tallies(page, now)
                self._add_tallies({key: tally for key, tally in tallies.items() if key[1] <= horizon})
                self._add_failures([row for row in rollups.failures(page, now) if row[1] <= horizon])
                page = self.calls_after(page[-1].started_at, page[-1].id, _MOVED_AT_ONCE)
            database.execute("UPDATE horizon SET at = ?", (max(0, to),))
            database.execute("DELETE FROM segments")

    def move_into(self, target: Store) -> None:
        """This store is of no more use afterwards."""
        self.forget_archive()
        while any(batch := self.unarchived(_MOVED_AT_ONCE)):
            target.add(batch, is_new=False)
            self.mark_archived(batch)

    def prune(self, before: float, most_bytes: float, now: float) -> None:
        """Drop what is older than `before`, and then the oldest calls until the store fits.

        `now` lags after a jump of the clock. Rows from after the jump age by the system clock.
        """
        while self._drop_oldest(before, _DROPPED_AT_ONCE):
            pass
        self._drop_slots(before, now)
        while self.size_bytes() > most_bytes:
            ((calls,),) = self.query("SELECT count(*) FROM calls")
            if not self._drop_oldest(time.time(), min(_DROPPED_AT_ONCE, 1 + calls // 10)):
                break
            self._drop_slots(before, now)

    def _drop_slots(self, before: float, now: float) -> None:
        system_now = time.time()
        if (horizon := self.horizon()) <= system_now:  # A later one was set under a wrong clock.
            before = max(before, horizon)
        with self._using(writes=True) as database:
            database.execute("DELETE FROM starts WHERE at < ?", (before,))
            for table, (width, kept_s) in itertools.product(
                ("tallies", "failures", "levels"), KEPT_S.items()
            ):
                delete = f"DELETE FROM {table} WHERE width = ? AND at < ?"
                database.execute(delete, (width, max(before, now - kept_s) - width))
                if (until := system_now - kept_s - width) > now:
                    database.execute(f"{delete} AND at > ?", (width, until, now))

    def _drop_oldest(self, before: float, most: int) -> bool:
        oldest = "SELECT started_at FROM calls WHERE started_at < :before ORDER BY 1 LIMIT :most"
        ((newest,),) = self.query(f"SELECT max(started_at) FROM ({oldest})", before=before, most=most)
        if newest is not None:
            with self._using(writes=True) as database:
                database.execute("DELETE FROM calls WHERE started_at <= ?", (newest,))
                database.execute("UPDATE horizon SET at = max(at, ?)", (newest,))
        return newest is not None

    # What the archive has

    def unarchived(self, limit: int) -> Batch:
        calls = self.query(
            f"SELECT {_COLUMNS} FROM calls WHERE NOT archived ORDER BY started_at LIMIT :most", most=limit
        )
        levels = self.query(
            f"SELECT {', '.join(Level._fields)} FROM levels WHERE NOT archived LIMIT :most", most=limit
        )
        starts = self.query("SELECT at FROM starts WHERE NOT archived LIMIT :most", most=limit)
        return Batch([*map(_as_call, calls)], [*map(Level._make, levels)], [at for (at,) in starts])

    def mark_archived(self, batch: Batch) -> None:
        """A level that has risen since the batch was read stays due."""
        with self._using(writes=True) as database:
            ids = json.dumps([call.id for call in batch.calls])
            database.execute(f"UPDATE calls SET archived = 1 WHERE id IN {_LISTED}", {"list": ids})
            same_level = " AND ".join(f"{name} IS ?" for name in Level._fields)
            database.executemany(f"UPDATE levels SET archived = 1 WHERE {same_level}", batch.levels)
            database.executemany("UPDATE starts SET archived = 1 WHERE at = ?", zip(batch.starts))

    def forget_archive(self) -> None:
        with self._using(writes=True) as database:
            for table in ("calls", "levels", "starts"):
                database.execute(f"UPDATE {table} SET archived = 0")
            database.execute("DELETE FROM segments")

    def segments(self) -> set[str]:
        """The names of the archive's segments whose rows are all here."""
        return {name for (name,) in self.table("name", "segments")}

    def note_segments(self, held: Iterable[str] = (), gone: Iterable[str] = ()) -> None:
        with self._using(writes=True) as database:
            self._insert("INSERT OR IGNORE INTO segments", [*zip(held)])
            database.execute(f"DELETE FROM segments WHERE name IN {_LISTED}", {"list": json.dumps([*gone])})


def _as_call(row: Sequence[Any]) -> StoredCall:
    call = StoredCall._make(row)
    return call._replace(
        cold=None if call.cold is None else bool(call.cold), memory_shared=bool(call.memory_shared)
    )
