"""Converts between StoredCall and the rows of the `calls` table. Columns are always selected by name."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable, Sequence
from typing import Any

from .database import Database
from .rows import CALL_TYPES, StoredCall

_COLUMNS = ", ".join(f"`{name}`" for name in StoredCall._fields)
_EXACT_FIELDS = ("started_at", "peak_memory_mb")
"""`quote` keeps every digit of these, so that rebuilt roll-ups get the same time slots and peaks."""
_FLAG_POSITIONS = [index for index, kind in enumerate(CALL_TYPES.values()) if kind in (bool, bool | None)]


def insert(database: Database, calls: Iterable[tuple[StoredCall, int]], archived: bool) -> None:
    """Insert calls. Each comes with the number of its kind."""
    # `archived = 0` is only for calls that format-1 code stored. See migrations.py.
    # With OR FAIL, SQLite keeps no journal for the statement. A failure undoes the transaction anyway.
    head = f"INSERT OR FAIL INTO calls ({_COLUMNS}, kind, archived, unsent)"
    database.insert(head, [(*call, kind) for call, kind in calls], constants=f"1, {int(not archived)}")


def select(database: Database, source: str, /, **parameters: object) -> list[StoredCall]:
    """Return the calls of `SELECT … FROM source` quickly, but unordered. Most floats keep 15 digits."""
    return [_to_call(row) for row in select_fields(database, StoredCall._fields, source, **parameters)]


def select_fields(
    database: Database, names: Sequence[str], source: str, /, **parameters: object
) -> list[Any]:
    """Do what `select` does, but return only some columns, as a list for each call."""
    columns = (f"json(nullif(quote({n}), 'NULL'))" if n in _EXACT_FIELDS else f"`{n}`" for n in names)
    try:
        return database.table(", ".join(columns), source, **parameters)
    except (json.JSONDecodeError, sqlite3.OperationalError) as error:
        if isinstance(error, sqlite3.OperationalError) and "JSON" not in str(error):
            raise
        # Before 3.42, SQLite writes infinity in a form that is not JSON.
        plain = ", ".join(f"`{name}`" for name in names)
        return [*map(list, database.query(f"SELECT {plain} FROM {source}", **parameters))]


def select_exactly(database: Database, source: str, /, **parameters: object) -> list[StoredCall]:
    """Return the calls of `SELECT … FROM source` in order, with exact floats."""
    return [_to_call(list(row)) for row in database.query(f"SELECT {_COLUMNS} FROM {source}", **parameters)]


def _to_call(row: list[Any]) -> StoredCall:
    for index in _FLAG_POSITIONS:  # SQLite stores a flag as 0 or 1.
        if row[index] is not None:
            row[index] = bool(row[index])
    return StoredCall._make(row)
