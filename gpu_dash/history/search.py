"""Finds pages of stored calls, under any filter and in any order.

This module turns a filter into the kinds of call (see kinds.py) and the time ranges that can match it.
`PageReader` reads those. Calls that a rebuild of the roll-ups has not reached are scanned.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..core.text import storable
from . import call_table, message_filters, message_numbers, visitor_days
from .kinds import Kind, group_key, selected_kinds
from .message_filters import WEEK_S
from .orders import SORTS, Order
from .page_reader import PageReader
from .rows import StoredCall
from .selection import Selection
from .slot_reads import Span
from .store import Store

__all__ = ["SORTS", "CallFilter", "CallPage", "calls_with_id", "find_calls"]

_IN_PAGE_ORDER = (
    "(SELECT key AS place, value AS wanted FROM json_each(:rowids))"
    " CROSS JOIN calls ON calls.rowid = wanted ORDER BY place"
)
_KINDS_PER_TEXT_READ = 8
"""A rare text takes long to find, so the store is locked for the messages of a few kinds at a time."""
_KINDS_PER_WEEK = 2**32
_IN_WEEKS = (
    f"CAST(started_at AS INTEGER) / {WEEK_S} * {_KINDS_PER_WEEK} + kind"
    " IN (SELECT value FROM json_each(:weeks))"
)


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


def find_calls(
    store: Store, filter: CallFilter, sort: str = "newest", after: str | None = None, limit: int = 25
) -> CallPage:
    """Return a page of calls. Raises ValueError for an unknown `sort`, or a cursor that is not for it.

    The orders by value begin with the highest, and then the newest. Calls without the value come last.
    """
    if limit < 1:
        raise ValueError("A page must have room for a call.")
    order = Order(sort)
    reader = PageReader(store, order, None if after is None else order.position(after), limit + 1, {})
    _Search(store, filter, reader).run(order)
    page = reader.found[:limit]
    rowids = json.dumps([position.rowid for position in page])
    calls = call_table.select_exactly(store, _IN_PAGE_ORDER, rowids=rowids)
    return CallPage(calls, order.cursor(page[-1]) if len(reader.found) > limit else None)


def calls_with_id(store: Store, prefix: str, limit: int = 25) -> list[StoredCall]:
    """Return up to `limit` calls whose ids begin with `prefix`, newest first."""
    first = "(SELECT * FROM calls WHERE id >= :prefix AND id < :prefix || char(1114111) LIMIT :limit)"
    return call_table.select_exactly(
        store, f"{first} ORDER BY started_at DESC", prefix=storable(prefix), limit=limit
    )


class _Search:
    def __init__(self, store: Store, filter: CallFilter, reader: PageReader) -> None:
        self._store, self._filter, self._reader = store, filter, reader
        self._text = storable(filter.text).casefold()
        self._of_visitor = "1" if filter.visitor is None else "visitor = :visitor"
        selected, parameters = filter.selection.filters_as_sql()
        self._plain_filters = f"{selected} AND (:source IS NULL OR source = :source) AND {self._of_visitor}"
        reader.parameters |= parameters | {"source": filter.source, "visitor": filter.visitor}
        reader.parameters["text"] = self._text

    def run(self, order: Order) -> None:
        filter, reader = self._filter, self._reader
        since, until = filter.selection.since, filter.selection.until
        if order.is_by_time and filter == CallFilter(Selection(since, until), text_ids=filter.text_ids):
            reader.scan((since, until), "1")
            return
        indexed_since = min(max(since, self._store.rollups.complete_since()), until)
        if indexed_since < until:
            self._read_indexed((indexed_since, until))
        if since < indexed_since:
            has_text = self._has_text("error_type", "error", "chained_error") if self._text else "1"
            condition = f"{self._plain_filters} AND {has_text}"
            if filter.group is not None:
                condition += " AND outcome != 'ok'"
            reader.scan((since, indexed_since), condition, self._group_test())
        if self._text and filter.text_ids:
            reader.read_ids(filter.text_ids, (since, until), self._plain_filters, self._group_test())

    def _group_test(self) -> Callable[[StoredCall], bool] | None:
        group = self._filter.group
        return None if group is None else lambda call: group_key(call) == group

    def _has_text(self, *columns: str) -> str:
        # SQLite's own `lower` knows only ASCII, but it is faster, and needs no GIL.
        fold = "lower" if self._filter.text.isascii() else "casefold"
        return f"({' OR '.join(f'instr({fold}({column}), :text)' for column in columns)})"

    def _read_indexed(self, span: Span) -> None:
        filter = self._filter
        kinds = selected_kinds(self._store, filter.selection, filter.group)
        kinds = {number: kind for number, kind in kinds.items() if filter.source in (None, kind.source)}
        if filter.visitor is None:
            self._read_kinds(kinds, span)
            return
        for numbers, (since, until) in visitor_days.find(self._store, filter.visitor, span):
            self._read_kinds({number: kinds[number] for number in numbers if number in kinds}, (since, until))

    def _read_kinds(self, kinds: dict[int, Kind], span: Span) -> None:
        by_type = {number for number, kind in kinds.items() if self._text in kind.error_type.casefold()}
        self._read(by_type, span, self._of_visitor)
        if others := kinds.keys() - by_type:
            self._read_messages(others, span)

    def _read_messages(self, kinds: set[int], span: Span) -> None:
        reader, has_text = self._reader, f"{self._of_visitor} AND {self._has_text('error', 'chained_error')}"
        if digits := message_numbers.rare_digits(self._store, self._text, span):
            reader.parameters["digits"] = digits
            reader.read_times(message_numbers.TIMES_OF_CALLS, kinds, span, has_text)
            return
        weeks = message_filters.weeks_that_may_have(self._store, self._text, kinds)
        weeks = [(kind, week) for kind, week in weeks if span[0] - WEEK_S < week * WEEK_S < span[1]]
        reader.parameters["weeks"] = json.dumps([week * _KINDS_PER_WEEK + kind for kind, week in weeks])
        numbers = sorted({kind for kind, _ in weeks})
        for start in range(0, len(numbers), _KINDS_PER_TEXT_READ):
            self._read(
                set(numbers[start : start + _KINDS_PER_TEXT_READ]), span, f"{_IN_WEEKS} AND {has_text}"
            )

    def _read(self, kinds: set[int], span: Span, condition: str) -> None:
        read = self._reader.read_kinds if self._filter.visitor is None else self._reader.scan_kinds
        read(sorted(kinds), span, condition)
