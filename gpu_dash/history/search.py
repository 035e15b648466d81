"""Finds pages of stored calls, under any filter and in any order.

A filter is turned into a set of kinds (see kinds.py). Each order has an index that begins with the kind, and
SQLite reads each kind's entries only for as long as they can still get onto the page.
"""

from __future__ import annotations

import base64
import json
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from . import call_table
from .kinds import kind_of, selected_kinds
from .rows import StoredCall
from .selection import Selection
from .slot_reads import Span, split_span
from .store import Store

SORTS = ("newest", "oldest", "duration", "memory", "wait")

_VALUES = {
    "duration": "coalesce(run_s, -1)",
    "memory": "coalesce(peak_memory_mb, -1)",
    "wait": "coalesce(queue_s + wait_s, queue_s, wait_s, -1)",
}
"""What each order sorts by. SQLite uses an index only if its expression in migrations.py is the same."""
_CURSOR = struct.Struct("<Bddq")
_FEW_CALLS = 2500
"""Sorting this many calls is faster than looking for their time range in an index of values."""
_CALLS_PER_SCAN = 5000
_IN_SPAN = "started_at >= :since AND started_at < :until"


class CallFilter(NamedTuple):
    selection: Selection
    source: str | None = None
    visitor: str | None = None
    group: str | None = None
    """The key of a failure group."""
    text: str = ""
    """Plain text to find in the error's type or its stored messages, in upper or lower case."""
    text_ids: Sequence[str] = ()
    """The ids of calls that count as having `text`, whatever is stored for them."""


class CallPage(NamedTuple):
    calls: list[StoredCall]
    next: str | None
    """The cursor for the next page, or `None` if this is the last. It is safe in a URL."""


class _Position(NamedTuple):
    """A call's place in an order. `value` is 0 in an order by time."""

    value: float
    started_at: float
    rowid: int


def find_calls(
    store: Store, filter: CallFilter, sort: str = "newest", after: str | None = None, limit: int = 25
) -> CallPage:
    """Return a page of calls. Raises ValueError for an unknown `sort`, or a cursor that is not for it.

    The orders by value begin with the highest, and then the newest. Calls without the value come last.
    """
    if sort not in SORTS or limit < 1:
        raise ValueError(f"sort must be one of {', '.join(SORTS)}, and limit at least 1.")
    search = _Search(store, filter, sort, None if after is None else _decode(after, sort), limit + 1)
    found = search.run()
    rowids = json.dumps([position.rowid for position in found[:limit]])
    page = "(SELECT key AS place, value AS wanted FROM json_each(:rowids)) CROSS JOIN calls ON calls.rowid = wanted"
    calls = call_table.select_exactly(store, f"{page} ORDER BY place", rowids=rowids) if found else []
    return CallPage(calls, _encode(found[limit - 1], sort) if len(found) > limit else None)


def calls_with_id(store: Store, prefix: str, limit: int = 25) -> list[StoredCall]:
    """Return up to `limit` calls whose ids begin with `prefix`, newest first."""
    first = "(SELECT * FROM calls WHERE id >= :prefix AND id < :prefix || char(1114111) LIMIT :limit)"
    return call_table.select_exactly(
        store, f"{first} ORDER BY started_at DESC", prefix=_storable(prefix), limit=limit
    )


def _storable(text: str) -> str:
    """Escape lone surrogates, as they are in stored text."""
    return text.encode(errors="backslashreplace").decode()


def _encode(position: _Position, sort: str) -> str:
    return base64.urlsafe_b64encode(_CURSOR.pack(SORTS.index(sort), *position)).decode().rstrip("=")


def _decode(cursor: str, sort: str) -> _Position:
    try:
        position = _Position(*_CURSOR.unpack(base64.urlsafe_b64decode(cursor + "=="))[1:])
        if _encode(position, sort) == cursor and not any(map(math.isnan, position)):
            return position
    except (ValueError, struct.error):
        pass
    raise ValueError("The cursor is not one for this order of calls.")


class _Search:
    def __init__(
        self, store: Store, filter: CallFilter, sort: str, after: _Position | None, limit: int
    ) -> None:
        self.store, self.filter, self.sort, self.after, self.limit = store, filter, sort, after, limit

    def run(self) -> list[_Position]:
        f = self.filter
        condition, parameters = f.selection.filters_as_sql()
        value = _VALUES.get(self.sort, "0")
        direction, sign = ("", ">") if self.sort == "oldest" else ("DESC", "<")
        where = [
            _IN_SPAN,
            condition,
            "(:source IS NULL OR source = :source)",
            "(:visitor IS NULL OR visitor = :visitor)",
        ]
        if f.group is not None:
            where.append("kind IN (SELECT value FROM json_each(:kinds))")
        if f.text:
            where.append(
                "(instr(lower(error_type), :text) OR instr(lower(error), :text) OR instr(lower(chained_error), :text) OR id IN (SELECT value FROM json_each(:ids)))"
            )
        if self.after:
            where.append(f"({value}, started_at, rowid) {sign} (:v, :at, :rowid)")
        order = (f"{value} DESC, " if value != "0" else "") + f"started_at {direction}, rowid {direction}"
        v, at, rowid = self.after or (0, 0, 0)
        return [
            *map(
                _Position._make,
                self.store.query(
                    f"SELECT {value}, started_at, rowid FROM calls WHERE {' AND '.join(where)} ORDER BY {order} LIMIT :limit",
                    since=f.selection.since,
                    until=f.selection.until,
                    source=f.source,
                    visitor=f.visitor,
                    kinds=json.dumps([*selected_kinds(self.store, f.selection, f.group)]),
                    text=_storable(f.text).lower(),
                    ids=json.dumps([*f.text_ids]),
                    v=v,
                    at=at,
                    rowid=rowid,
                    limit=self.limit,
                    **parameters,
                ),
            )
        ]
