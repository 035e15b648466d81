"""The connection to the SQLite file: opening it, locking, transactions, and reading or writing many rows.

Python's sqlite3 releases the GIL for each statement and each row. If another thread is busy, getting the GIL
back takes 5 ms. So one statement inserts many rows, and `table` returns all its rows as one JSON value.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from . import migrations
from .fork_lock import ForkLock

_MAX_VALUES_PER_STATEMENT = 32_766 if sqlite3.sqlite_version_info >= (3, 32) else 999
_MAX_ROWS_PER_STATEMENT = 200
_CACHE_KB = 8192
"""With SQLite's default of 2 MB, a large batch writes the same pages of the indexes several times."""
_INSTRUCTIONS_BETWEEN_FORKS = 50_000
"""A migration pauses for any waiting fork after this many SQLite instructions, which is every few ms."""


class StoreClosed(sqlite3.ProgrammingError):
    """The database is closed, or another thread is moving its rows out and is about to close it."""


def is_damage(error: BaseException) -> bool:
    """Return whether an error means that the file is damaged.

    "Malformed" and "not a database" are the only errors that sqlite3 raises as a plain DatabaseError, not as
    a subclass.
    """
    return type(error) is sqlite3.DatabaseError


class Database:
    """An open history file, migrated to the current format. With no path, the database is in memory.

    Threads may share it.
    """

    def __init__(self, path: Path | None) -> None:
        self.damage: str | None = None
        """SQLite's message, once any statement has found the file damaged."""
        self._lock = ForkLock()
        self._is_closed = False
        self._sole_user: int | None = None
        if path is not None:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._lock:
            self._db = sqlite3.connect(path or ":memory:", timeout=5, check_same_thread=False)
            try:
                self._prepare()
            except BaseException:
                self._db.close()
                raise

    def _prepare(self) -> None:
        self._db.create_function("casefold", 1, lambda text: text and text.casefold())
        self._db.execute(f"PRAGMA cache_size = -{_CACHE_KB}")
        if self._db.execute("PRAGMA journal_mode").fetchall() == [("wal",)]:
            self._db.execute("PRAGMA synchronous = NORMAL")  # So that no fork waits for a migration's fsync.
        self._db.set_progress_handler(self._lock.let_forks_through, _INSTRUCTIONS_BETWEEN_FORKS)
        migrations.migrate(self._db)
        self._db.set_progress_handler(None, 0)
        try:
            self._db.execute("PRAGMA journal_mode = WAL")
        except sqlite3.OperationalError:
            return  # Switching to WAL fails at once if another process uses the file. The old mode works too.
        self._db.execute("PRAGMA synchronous = NORMAL")
        self._db.execute("PRAGMA journal_size_limit = 4194304")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._db.close()

    @contextlib.contextmanager
    def closed_to_other_threads(self) -> Iterator[None]:
        """Raise StoreClosed in any other thread that uses the database during the block.

        Unlike a transaction, the block may be long, because no fork waits for it.
        """
        with self._lock:
            self._sole_user = threading.get_ident()
        try:
            yield
        finally:
            self._sole_user = None

    def _connection(self) -> sqlite3.Connection:
        if self._is_closed or self._sole_user not in (None, threading.get_ident()):
            raise StoreClosed("the store has been closed")
        return self._db

    def _note_damage(self, error: sqlite3.Error) -> None:
        if is_damage(error):
            self.damage = str(error)

    @contextlib.contextmanager
    def transaction(self, writes: bool = True) -> Iterator[sqlite3.Connection]:
        """Run a block as one transaction. Other threads and forks wait for it, so keep it short.

        Raises NewerFormat if a newer version has upgraded the file since it was opened.
        """
        try:
            with self._lock, self._connection():
                self._db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                migrations.check_format(self._db)
                yield self._db
        except sqlite3.Error as error:
            self._note_damage(error)
            raise

    def query(self, sql: str, **parameters: object) -> list[Any]:
        try:
            with self._lock:
                return self._connection().execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            self._note_damage(error)
            raise

    def table(self, columns: str, source: str, /, **parameters: object) -> list[Any]:
        """Return the rows of `SELECT columns FROM source`, without releasing the GIL for each.

        The rows come in any order, and floats keep only 15 digits.
        """
        ((text,),) = self.query(f"SELECT json_group_array(json_array({columns})) FROM {source}", **parameters)
        return list(json.loads(text))

    def insert(self, head: str, rows: Sequence[Sequence[Any]], tail: str = "", constants: str = "") -> None:
        """Run `head VALUES rows tail`. Call it inside a transaction.

        `constants` is SQL for further columns that have the same value in every row, such as "1, 0".
        """
        if not rows:
            return
        width = len(rows[0])
        placeholders = f"({', '.join('?' * width)}{constants and f', {constants}'})"
        while rows:
            limit = min(len(rows), _MAX_ROWS_PER_STATEMENT, _MAX_VALUES_PER_STATEMENT // width)
            count = 2 ** (limit.bit_length() - 1)  # A power of two, so there are few statements to compile.
            values = list(itertools.chain.from_iterable(rows[:count]))
            self._db.execute(f"{head} VALUES {', '.join([placeholders] * count)} {tail}", values)
            rows = rows[count:]

    def size_bytes(self) -> int:
        return int(self.query("PRAGMA page_count")[0][0] * self.query("PRAGMA page_size")[0][0])
