"""Collects the first calls in an order from one or more reads of the indexes of `calls`.

Each order has an index that begins with a call's kind. Given a list of kinds, SQLite reads each kind's
entries only for as long as they can still get onto the page.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection

from . import call_table
from .orders import NO_VALUE, Order, Position
from .rows import StoredCall
from .slot_reads import Span, split_span
from .store import Store

_FEW_CALLS = 2500
"""The most calls that are sorted. It is fewer for a time range of over 1 % of the history."""
_FEW_KINDS = 10
_CALLS_PER_SCAN = 5000
"""A scan locks the store for this many calls at a time."""
_IN_SPAN = "started_at >= :since AND started_at < :until"
_OF_KINDS = "kind IN (SELECT value FROM json_each(:kinds))"

_Keep = Callable[[StoredCall], bool]


class PageReader:
    """Keeps the first `limit` calls after the position `after`, of all that its methods have found.

    Each method takes a `condition` in SQL, which may use the `parameters` that are given here.
    """

    def __init__(
        self, store: Store, order: Order, after: Position | None, limit: int, parameters: dict[str, object]
    ) -> None:
        self.found: list[Position] = []
        self.parameters = parameters
        self._store, self._order, self._after, self._limit = store, order, after, limit

    def read_ids(self, ids: Collection[str], span: Span, condition: str, keep: _Keep | None = None) -> None:
        """Look among the calls with these ids. `keep` is a further test of a call."""
        source = "(SELECT value AS wanted FROM json_each(:ids)) CROSS JOIN calls ON id = wanted"
        self._read(source, span, condition, keep=keep, ids=json.dumps([*ids]))

    def read_times(self, times: str, kinds: Collection[int], span: Span, condition: str) -> None:
        """Look among the calls of these kinds that started at the times that the query `times` selects."""
        each_time = f"(SELECT DISTINCT at FROM ({times}))"
        source = f"{each_time} CROSS JOIN calls INDEXED BY calls_by_time ON started_at = at"
        self._read(source, span, f"{_OF_KINDS} AND {condition}", kinds=json.dumps([*kinds]))

    def scan(self, span: Span, condition: str, keep: _Keep | None = None) -> None:
        """Look at each call in a time range. In an order by time, stop once the page is full."""
        for part in split_span(self._store, self._narrow(span), _CALLS_PER_SCAN, self._order.descends):
            self._read("calls INDEXED BY calls_by_time", part, condition, keep=keep)
            since, until = self._narrow(span)
            if since >= part[0] if self._order.descends else until <= part[1]:
                return

    def read_kinds(self, kinds: Collection[int], span: Span, condition: str) -> None:
        """Look among the calls of these kinds. Every call in `span` must have been given its kind."""
        if not kinds:
            return
        numbers = json.dumps([*kinds])
        if self._order.is_by_time or self._has_few_calls(numbers, span):
            self._read("calls INDEXED BY calls_by_kind", span, f"{_OF_KINDS} AND {condition}", kinds=numbers)
        else:
            self._read_by_value(numbers, span, condition)

    def scan_kinds(self, kinds: Collection[int], span: Span, condition: str) -> None:
        """Do what `read_kinds` does, for a short time range and a condition that few of its calls meet."""
        index = "calls_by_time" if len(kinds) > _FEW_KINDS else "calls_by_kind"
        if kinds:
            condition += f" AND {_OF_KINDS}"
            self._read(f"calls INDEXED BY {index}", span, condition, kinds=json.dumps([*kinds]))

    def _read_by_value(self, numbers: str, span: Span, condition: str) -> None:
        # The index of a kind that has no call in the time range would be read to its end.
        in_use = f"SELECT 1 FROM calls INDEXED BY calls_by_kind WHERE kind = value AND {_IN_SPAN}"
        condition = f"kind IN (SELECT value FROM json_each(:kinds) WHERE EXISTS ({in_use})) AND {condition}"
        source, value = f"calls INDEXED BY calls_by_{self._order.name}", self._order.value
        # Calls with one value are in order of time, so SQLite can go straight to their time range.
        highest = math.inf if self._after is None else self._after.value
        for low, high in [
            (highest, highest),
            (NO_VALUE, highest),
            (NO_VALUE, NO_VALUE),
            (-math.inf, NO_VALUE),
        ]:
            high = min(high, highest)
            if low > high or (len(self.found) == self._limit and self.found[-1].value > high):
                continue
            since, until = span
            if low == high == highest and self._after is not None:
                until = min(until, math.nextafter(self._after.started_at, math.inf))
            values = f"{value} = :high" if low == high else f"{value} > :low AND {value} < :high"
            bounds = {"low": low, "high": high, "kinds": numbers}
            self._read(source, (since, until), f"{values} AND {condition}", low != high, None, **bounds)

    def _has_few_calls(self, kinds: str, span: Span) -> bool:
        """Return whether sorting the calls is faster than looking for their time range in an index of values.

        The smaller the range's share of the history, the more entries of that index are passed over.
        """
        ends = "SELECT (SELECT min(started_at) FROM calls), (SELECT max(started_at) FROM calls)"
        first, last = (at or 0 for at in self._store.query(ends)[0])
        share = max(1, min(last, span[1]) - max(first, span[0])) / max(1, last - first)
        calls = f"SELECT 1 FROM calls INDEXED BY calls_by_kind WHERE {_OF_KINDS} AND {_IN_SPAN}"
        few = int(_FEW_CALLS * min(1, 1 / (100 * share)))
        return not self._store.query(
            f"{calls} LIMIT 1 OFFSET :few", kinds=kinds, since=span[0], until=span[1], few=few
        )

    def _narrow(self, span: Span) -> Span:
        """Return the part of a time range whose calls can still get onto the page."""
        if not self._order.is_by_time:
            return span
        last = self.found[-1] if len(self.found) == self._limit else None
        oldest, newest = (last, self._after) if self._order.descends else (self._after, last)
        return (
            span[0] if oldest is None else max(span[0], oldest.started_at),
            span[1] if newest is None else min(span[1], math.nextafter(newest.started_at, math.inf)),
        )

    def _read(
        self,
        source: str,
        span: Span,
        condition: str,
        by_value: bool = True,
        keep: _Keep | None = None,
        **parameters: object,
    ) -> None:
        order, (since, until) = self._order, self._narrow(span)
        if since >= until:
            return
        parameters |= self.parameters | {"since": since, "until": until}
        if self._after is not None:
            # Each "+" stops SQLite from choosing this test to search the index with.
            place = f"(+{order.value}, +started_at, +calls.rowid)"
            condition = (
                f"{place} {'<' if order.descends else '>'} (:value, :started_at, :rowid) AND {condition}"
            )
            parameters |= self._after._asdict()
        matches = f"{source} WHERE {_IN_SPAN} AND {condition}"
        if keep is not None:
            ids = [call.id for call in call_table.select(self._store, matches, **parameters) if keep(call)]
            self.read_ids(ids, span, "1")
            return
        select = (
            f"SELECT {order.value}, started_at, calls.rowid FROM {matches} ORDER BY {order.sql(by_value)}"
        )
        rows = self._store.query(f"{select} LIMIT :limit", limit=self._limit, **parameters)
        found = {*self.found, *map(Position._make, rows)}
        self.found = sorted(found, reverse=order.descends)[: self._limit]
