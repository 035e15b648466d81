"""Converts between StoredCall and the rows of the `calls` table. Columns are always selected by name."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from .database import Database
from .rows import CALL_TYPES, StoredCall

_COLUMNS = ", ".join(f"`{name}`" for name in StoredCall._fields)
_JSON_COLUMNS = ", ".join(
    f"json(nullif(quote({name}), 'NULL'))" if name in ("started_at", "peak_memory_mb") else f"`{name}`"
    for name in StoredCall._fields
)
"""`quote` keeps every digit, so that rebuilt roll-ups get the same time slots and peaks as before."""
_FLAG_POSITIONS = [index for index, kind in enumerate(CALL_TYPES.values()) if kind in (bool, bool | None)]


def insert(database: Database, calls: Sequence[StoredCall], archived: bool) -> None:
    # `archived = 0` is only for calls that format-1 code stored. See migrations.py.
    head = f"INSERT INTO calls ({_COLUMNS}, archived, unsent)"
    database.insert(head, calls, constants=f"1, {int(not archived)}")


def select(database: Database, source: str, **parameters: object) -> list[StoredCall]:
    """Return the calls of `SELECT … FROM source` quickly, but unordered. Most floats keep 15 digits."""
    try:
        return [_to_call(row) for row in database.table(_JSON_COLUMNS, source, **parameters)]
    except json.JSONDecodeError:  # Before 3.42, SQLite writes infinity in a form that is not JSON.
        return select_exactly(database, source, **parameters)


def select_exactly(database: Database, source: str, **parameters: object) -> list[StoredCall]:
    """Return the calls of `SELECT … FROM source` in order, with exact floats."""
    return [_to_call(list(row)) for row in database.query(f"SELECT {_COLUMNS} FROM {source}", **parameters)]


def _to_call(row: list[Any]) -> StoredCall:
    for index in _FLAG_POSITIONS:  # SQLite stores a flag as 0 or 1.
        if row[index] is not None:
            row[index] = bool(row[index])
    return StoredCall._make(row)
