"""The steps that create the store's tables, and that bring an older store up to date.

To change the tables, append a Migration to `MIGRATIONS`. Never edit or rename one that has been committed.
The store lists the names of the steps that have been applied to it, so a step can be added to a format that
is already in use.

Within one format, a step may only add things, such as tables and columns. A new column must allow null or
have a default. Code that does not know the step can then go on using the store. Any other change needs a new
format.
"""

from __future__ import annotations

import sqlite3
from typing import NamedTuple


class Migration(NamedTuple):
    """SQL statements that run in one transaction, so that a crash leaves all of them done or none."""

    format: int
    name: str
    statements: list[str]


_FORMAT_1_TABLES = {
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

MIGRATIONS = [
    Migration(
        1,
        "create the tables",
        [
            *(f"CREATE TABLE {name} {columns}" for name, columns in _FORMAT_1_TABLES.items()),
            "CREATE INDEX calls_by_time ON calls (started_at)",
            "CREATE INDEX calls_by_function ON calls (function, started_at)",
            "CREATE INDEX calls_to_archive ON calls (started_at) WHERE NOT archived",
            "CREATE INDEX calls_predicted ON calls (started_at) WHERE predicted_s IS NOT NULL",
            "INSERT INTO horizon VALUES (0)",
        ],
    ),
    # Format-1 code checks the format only when it opens a store, so it may still be using this one.
    # That code must not add calls, because it would mistake the new roll-ups for damage and rename the store
    # as damaged. Its INSERT names no columns, so the new column makes it fail.
    # It must not archive format-2 calls, because its segments cannot hold new fields or outcomes. It archives
    # the calls with `archived = 0`, so format 2 uses `unsent` instead. The trigger stops format-1 code from
    # setting `archived = 0` on those calls.
    Migration(
        2,
        "keep format-1 code away from new calls",
        [
            "ALTER TABLE calls ADD COLUMN unsent INTEGER NOT NULL DEFAULT 0",
            "CREATE INDEX calls_unsent ON calls (started_at) WHERE unsent",
            "CREATE TRIGGER calls_stay_archived BEFORE UPDATE OF archived ON calls WHEN NOT new.archived"
            " BEGIN SELECT RAISE(ABORT, 'a newer gpu_dash has upgraded it'); END",
        ],
    ),
    Migration(
        2,
        "record the layout of the roll-ups",
        [
            "CREATE TABLE rollup_state (layout TEXT NOT NULL, complete_since REAL NOT NULL)",
            "INSERT INTO rollup_state VALUES ('format 1', 0)",
        ],
    ),
    Migration(
        2,
        "record the wait in Gradio's queue, the visitor and chained errors",
        [
            "ALTER TABLE calls ADD COLUMN queue_s REAL",
            "ALTER TABLE calls ADD COLUMN visitor TEXT",
            "ALTER TABLE calls ADD COLUMN chained_error TEXT",
            "ALTER TABLE calls ADD COLUMN repeats INTEGER",
        ],
    ),
    # The indexes are partial, so they are empty at first. The rebuild of the roll-ups fills in `kind`.
    Migration(
        2,
        "index the calls by kind, and keep roll-ups by outcome and by visitor",
        [
            """CREATE TABLE size_before_upgrade (
                bytes INTEGER NOT NULL, calls INTEGER NOT NULL, newest_at REAL NOT NULL, added_bytes INTEGER
            )""",
            """INSERT INTO size_before_upgrade (bytes, calls, newest_at)
                SELECT page_count * page_size, (SELECT count(*) FROM calls),
                    (SELECT max(started_at) FROM calls)
                FROM pragma_page_count, pragma_page_size WHERE EXISTS (SELECT 1 FROM calls)""",
            "DELETE FROM tallies",
            "DELETE FROM failures",
            "UPDATE rollup_state SET layout = 'none'",
            "ALTER TABLE rollup_state ADD COLUMN narrowest_since REAL NOT NULL DEFAULT 0",
            """CREATE TABLE kinds (
                number INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, function TEXT NOT NULL,
                outcome TEXT NOT NULL, error_type TEXT NOT NULL, place TEXT NOT NULL, source TEXT NOT NULL
            )""",
            """CREATE TABLE slots (
                width INTEGER, outcome TEXT, at INTEGER, function TEXT,
                kinds BLOB NOT NULL, figures BLOB NOT NULL, run_times BLOB NOT NULL,
                PRIMARY KEY (width, outcome, at, function)
            ) WITHOUT ROWID""",
            """CREATE TABLE visitor_days (
                at INTEGER, visitor TEXT, kind INTEGER, calls INTEGER NOT NULL, held_s REAL NOT NULL,
                first_minute INTEGER NOT NULL, last_minute INTEGER NOT NULL, PRIMARY KEY (at, visitor, kind)
            ) WITHOUT ROWID""",
            "ALTER TABLE calls ADD COLUMN kind INTEGER",
            "CREATE INDEX calls_by_kind ON calls (kind, started_at) WHERE kind IS NOT NULL",
            *(
                f"CREATE INDEX calls_by_{name} ON calls (kind, {value}, started_at) WHERE kind IS NOT NULL"
                for name, value in [
                    ("duration", "coalesce(run_s, -1)"),
                    ("memory", "coalesce(peak_memory_mb, -1)"),
                    ("wait", "coalesce(queue_s + wait_s, queue_s, wait_s, -1)"),
                ]
            ),
        ],
    ),
    Migration(
        2,
        "keep Bloom filters of the error messages",
        [
            "CREATE TABLE message_filters"
            " (kind INTEGER, week INTEGER, bits BLOB NOT NULL, PRIMARY KEY (kind, week)) WITHOUT ROWID"
        ],
    ),
    Migration(
        2,
        "keep the visitors of each failure group",
        [
            "CREATE TABLE group_visitors"
            " (group_key TEXT, at INTEGER, visitor TEXT, PRIMARY KEY (group_key, at, visitor)) WITHOUT ROWID"
        ],
    ),
    Migration(
        2,
        "keep the totals of each day's visitors",
        [
            "CREATE TABLE visitor_totals"
            " (filters TEXT, at INTEGER, totals TEXT NOT NULL, PRIMARY KEY (filters, at)) WITHOUT ROWID",
            "CREATE TABLE days_to_total (at INTEGER PRIMARY KEY)",
        ],
    ),
    Migration(
        2,
        "index the numbers in the error messages",
        ["CREATE TABLE message_numbers (digits TEXT, at REAL, PRIMARY KEY (digits, at)) WITHOUT ROWID"],
    ),
    Migration(
        2,
        "record the cause of a known error, and the quota that a refused visitor had left",
        [
            "ALTER TABLE calls ADD COLUMN cause TEXT",
            "ALTER TABLE calls ADD COLUMN quota_left_s REAL",
            "ALTER TABLE kinds ADD COLUMN cause TEXT NOT NULL DEFAULT ''",
        ],
    ),
    Migration(
        2,
        "keep the profiles of calls",
        [
            """CREATE TABLE profiles (
                id TEXT PRIMARY KEY, function TEXT NOT NULL, outcome TEXT NOT NULL, started_at REAL NOT NULL,
                run_s REAL, bytes INTEGER NOT NULL, archived INTEGER NOT NULL, output TEXT, profile BLOB
            )""",
            "CREATE INDEX profiles_by_function ON profiles (function, started_at)",
            "CREATE INDEX profiles_to_archive ON profiles (started_at) WHERE NOT archived",
            "CREATE TABLE profile_files (name TEXT PRIMARY KEY) WITHOUT ROWID",
        ],
    ),
    Migration(
        2,
        "record deploys and alerts",
        [
            "ALTER TABLE calls ADD COLUMN deploy TEXT",
            "ALTER TABLE calls ADD COLUMN left_out INTEGER",
            """CREATE TABLE events (
                kind TEXT NOT NULL, key TEXT NOT NULL, at REAL NOT NULL, until REAL NOT NULL,
                archived INTEGER NOT NULL, data TEXT NOT NULL, PRIMARY KEY (kind, key, at)
            )""",
            "CREATE TABLE event_files (name TEXT PRIMARY KEY) WITHOUT ROWID",
        ],
    ),
]

FORMAT = MIGRATIONS[-1].format


class NewerFormat(sqlite3.OperationalError):
    def __init__(self, version: int) -> None:
        super().__init__(f"it has format {version}, from a newer gpu_dash")


def check_format(connection: sqlite3.Connection) -> int:
    """Return the store's format, or raise NewerFormat. An empty file has format 0."""
    ((version,),) = connection.execute("PRAGMA user_version").fetchall()
    if version > FORMAT:
        raise NewerFormat(version)
    return int(version)


def migrate(connection: sqlite3.Connection) -> None:
    """Run each step that has not been applied to the store. Several processes may do this at once.

    Raises NewerFormat, or sqlite3.DatabaseError if the file is not a history store. In both cases, nothing is
    written.
    """
    while True:
        with connection:
            connection.execute("BEGIN")
            pending = _pending(connection)
        if not pending:
            return
        if pending == MIGRATIONS:
            # The file then shrinks when rows are deleted, so the size cap bounds the file itself.
            connection.execute("PRAGMA auto_vacuum = FULL")
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            pending = _pending(connection)  # Another process may have run some while we waited for the lock.
            # A new store is made in one transaction, because each commit waits for the disk.
            for migration in pending if pending == MIGRATIONS else pending[:1]:
                _apply(connection, migration)


def _pending(connection: sqlite3.Connection) -> list[Migration]:
    version = check_format(connection)
    tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    if version == 0 and not tables:
        return MIGRATIONS
    if version < 1 or not tables >= _FORMAT_1_TABLES.keys() or (version > 1 and "migrations" not in tables):
        raise sqlite3.DatabaseError("it lacks the tables of a history")
    done = {name for (name,) in connection.execute("SELECT name FROM migrations")} if version > 1 else set()
    return [migration for migration in MIGRATIONS if migration.format > 1 and migration.name not in done]


def _apply(connection: sqlite3.Connection, migration: Migration) -> None:
    for statement in migration.statements:
        connection.execute(statement)
    if migration.format > 1:  # Format 1 had only one step, and no list of steps.
        connection.execute("CREATE TABLE IF NOT EXISTS migrations (name TEXT PRIMARY KEY) WITHOUT ROWID")
        connection.execute("INSERT INTO migrations VALUES (?)", (migration.name,))
    connection.execute(f"PRAGMA user_version = {migration.format}")
