"""Opening the SQLite file: its tables, and the check that it is one of ours."""

from __future__ import annotations

import sqlite3
from pathlib import Path

from .rows import StoredCall

FORMAT = 1

_TABLES = {
    "calls": """(
        id TEXT PRIMARY KEY, function TEXT NOT NULL, outcome TEXT NOT NULL, priority TEXT NOT NULL,
        device TEXT, size TEXT, started_at REAL NOT NULL, wait_s REAL, startup_s REAL, run_s REAL,
        first_output_s REAL, cold INTEGER, requested_s INTEGER, peak_memory_mb REAL,
        memory_shared INTEGER NOT NULL, fallback_reason TEXT, source TEXT NOT NULL,
        error_type TEXT, error TEXT, traceback TEXT, time_limit_s REAL, memory_limit_mb REAL,
        setup TEXT, duration_kind TEXT, duration_scale REAL, queue_size INTEGER, figures TEXT,
        predicted_s REAL, loaded_mb REAL, total_mb REAL, kept_mb REAL, overhead_s REAL,
        archived INTEGER NOT NULL
    )""",
    "levels": """(
        width INTEGER, at INTEGER, device TEXT, used_mb REAL, reserved_mb REAL NOT NULL,
        archived INTEGER NOT NULL, PRIMARY KEY (width, at, device)
    ) WITHOUT ROWID""",
    "starts": "(at REAL PRIMARY KEY, archived INTEGER NOT NULL) WITHOUT ROWID",
    "tallies": """(
        width INTEGER, at INTEGER, function TEXT, figures BLOB NOT NULL, run_times BLOB NOT NULL,
        PRIMARY KEY (width, at, function)
    )""",
    "failures": """(
        width INTEGER, at INTEGER, function TEXT, outcome TEXT, error_type TEXT, place TEXT,
        calls INTEGER NOT NULL, last_at REAL NOT NULL, last_id TEXT NOT NULL,
        PRIMARY KEY (width, at, function, outcome, error_type, place)
    ) WITHOUT ROWID""",
    "segments": "(name TEXT PRIMARY KEY) WITHOUT ROWID",
    "horizon": "(at REAL NOT NULL)",
}
_THEN = (
    "CREATE INDEX calls_by_time ON calls (started_at)",
    "CREATE INDEX calls_by_function ON calls (function, started_at)",
    "CREATE INDEX calls_to_archive ON calls (started_at) WHERE NOT archived",
    "CREATE INDEX calls_predicted ON calls (started_at) WHERE predicted_s IS NOT NULL",
    "INSERT INTO horizon VALUES (0)",
    f"PRAGMA user_version = {FORMAT}",
)


class NewerFormat(sqlite3.OperationalError):
    def __init__(self, version: int) -> None:
        super().__init__(f"it has format {version}, from a newer gpu_dash")


def is_damage(error: BaseException) -> bool:
    """SQLite's "malformed" and "not a database" are its only errors with no narrower class."""
    return type(error) is sqlite3.DatabaseError


def connect(path: Path | None) -> sqlite3.Connection:
    if path is not None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    database = sqlite3.connect(path or ":memory:", timeout=5, check_same_thread=False)
    try:
        _prepare(database)
    except BaseException:
        database.close()
        raise
    return database


def _prepare(database: sqlite3.Connection) -> None:
    if _version(database) == 0 and not _tables(database):
        database.execute("PRAGMA auto_vacuum = FULL")  # So that the size cap bounds the file itself.
        with database:
            database.execute("BEGIN IMMEDIATE")
            if _version(database) == 0:  # Another process may have just made it.
                for statement in (*(f"CREATE TABLE {name} {body}" for name, body in _TABLES.items()), *_THEN):
                    database.execute(statement)
    if (version := _version(database)) > FORMAT:
        raise NewerFormat(version)
    if version != FORMAT or not _tables(database) >= _TABLES.keys() or not _has_columns(database):
        raise sqlite3.DatabaseError("it lacks the tables of a history")
    # Changing the journal does not wait for other processes. Either mode works, and one of them wins.
    try:
        database.execute("PRAGMA journal_mode = WAL")
    except sqlite3.OperationalError:
        return
    database.execute("PRAGMA synchronous = NORMAL")
    database.execute("PRAGMA journal_size_limit = 4194304")


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _tables(database: sqlite3.Connection) -> set[str]:
    return {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}


def _has_columns(database: sqlite3.Connection) -> bool:
    return [row[1] for row in database.execute("PRAGMA table_info(calls)")] == [
        *StoredCall._fields,
        "archived",
    ]
