"""The SQLite file of calls and samples. docs/history.md gives its format."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import sqlite3
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..records import CallRecord

FORMAT = 1

_SCHEMA = (
    """CREATE TABLE calls (
        id TEXT PRIMARY KEY, function TEXT NOT NULL, outcome TEXT NOT NULL, priority TEXT NOT NULL,
        device TEXT, size TEXT, started_at REAL NOT NULL, wait_s REAL, startup_s REAL, run_s REAL,
        first_output_s REAL, cold INTEGER, requested_s INTEGER, peak_memory_mb REAL,
        memory_shared INTEGER NOT NULL, fallback_reason TEXT, source TEXT NOT NULL,
        error_type TEXT, error TEXT, traceback TEXT
    )""",
    "CREATE INDEX calls_by_time ON calls (started_at)",
    "CREATE TABLE samples (at REAL NOT NULL, device TEXT NOT NULL, used_mb REAL, reserved_mb REAL NOT NULL)",
    "CREATE INDEX samples_by_time ON samples (at)",
    f"PRAGMA user_version = {FORMAT}",
)

_FIELDS = [field.name for field in dataclasses.fields(CallRecord)]
_COLUMNS = ", ".join(_FIELDS)
_ROW = f"({', '.join('?' * len(_FIELDS))})"
_ROWS_AT_ONCE = 999 // len(_FIELDS)
"""Each statement gives up the GIL and must win it back. Older SQLite takes 999 values in one."""
_as_row = operator.attrgetter(*_FIELDS)


class Sample(NamedTuple):
    at: float
    device: str
    used_mb: float | None
    reserved_mb: float


class Store:
    """Safe to share between threads. With no path, it lives in memory."""

    def __init__(self, path: Path | None) -> None:
        self._lock = threading.Lock()
        if path is not None:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._db = sqlite3.connect(path or ":memory:", timeout=5, check_same_thread=False)
        try:
            self._prepare()
        except BaseException:
            self._db.close()
            raise

    def _prepare(self) -> None:
        if (version := self._version()) > FORMAT:
            raise sqlite3.DatabaseError(f"it has format {version}, from a newer gpu_dash")
        if version == 0:
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                if self._version() == 0:  # Another process may have just made it.
                    for statement in _SCHEMA:
                        self._db.execute(statement)
        # Changing the journal does not wait for other processes. Either mode works, and one of them wins.
        try:
            self._db.execute("PRAGMA journal_mode = WAL")
        except sqlite3.OperationalError:
            return
        self._db.execute("PRAGMA synchronous = NORMAL")

    def _version(self) -> int:
        return int(self._db.execute("PRAGMA user_version").fetchone()[0])

    def add(self, calls: Sequence[CallRecord], samples: Sequence[Sample]) -> None:
        with self._lock, self._db:
            for start in range(0, len(calls), _ROWS_AT_ONCE):
                rows = calls[start : start + _ROWS_AT_ONCE]
                self._db.execute(
                    f"INSERT OR IGNORE INTO calls ({_COLUMNS}) VALUES {', '.join([_ROW] * len(rows))}",
                    list(itertools.chain.from_iterable(map(_as_row, rows))),
                )
            self._db.executemany("INSERT INTO samples VALUES (?, ?, ?, ?)", samples)

    def drop_before(self, at: float) -> None:
        with self._lock, self._db:
            self._db.execute("DELETE FROM calls WHERE started_at < ?", (at,))
            self._db.execute("DELETE FROM samples WHERE at < ?", (at,))

    def query(self, sql: str, **parameters: object) -> list[Any]:
        with self._lock:
            return self._db.execute(sql, parameters).fetchall()

    def latest_calls(self, limit: int) -> list[CallRecord]:
        rows = self.query(f"SELECT {_COLUMNS} FROM calls ORDER BY started_at DESC LIMIT :most", most=limit)
        return [_as_record(dict(zip(_FIELDS, row, strict=True))) for row in rows]

    def close(self) -> None:
        with self._lock:
            self._db.close()


def _as_record(values: dict[str, Any]) -> CallRecord:
    for flag in ("cold", "memory_shared"):
        values[flag] = None if values[flag] is None else bool(values[flag])
    return CallRecord(**values)
