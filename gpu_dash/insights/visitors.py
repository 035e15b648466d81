"""Counts the callers in a selection, and finds those who held the devices longest.

A visitor's hash changes with each UTC day, so one person who calls on two days counts twice.
"""

from __future__ import annotations

import collections
import json
from collections.abc import Iterator
from typing import NamedTuple

from ..core.clock import DAY_S
from ..history import Store, slot_reads, visitor_totals
from ..history.kinds import selected_kinds
from ..history.selection import Selection
from ..history.visitor_totals import DayTotals

_TOP_EACH_DAY = 5
_CALLS_PER_READ = 3000
_OF_GROUPS = """(
    SELECT group_key, count(*) AS callers FROM group_visitors
    WHERE group_key IN (SELECT value FROM json_each(:keys)) AND at >= :since AND at < :until GROUP BY 1
)"""
_WHO_AND_WHEN = f"kind, CAST(started_at AS INTEGER) / {DAY_S}, visitor"
_FAILED = (
    "calls INDEXED BY calls_by_kind WHERE kind IN (SELECT value FROM json_each(:kinds))"
    " AND started_at >= :since AND started_at < :until AND visitor != ''"
)


class Heavy(NamedTuple):
    visitor: str
    day: float
    calls: int
    held_s: float
    share: float
    """The visitor's share of the seconds that the selected calls of that day held a device."""


class Visitors(NamedTuple):
    by_day: list[DayTotals]
    """The days that had a caller, oldest first."""
    by_outcome: dict[str, int]
    """How many callers met each outcome."""
    heaviest: list[Heavy]
    top_share: float | None
    """The share of all held seconds that went to the five heaviest callers of each day."""


def count_visitors(store: Store, selection: Selection) -> Visitors:
    days = sorted(_totals_by_day(store, selection), key=lambda totals: totals.day)
    by_day, all_s = [totals for totals in days if totals.callers], sum(totals.held_s for totals in days)
    by_outcome: collections.Counter[str] = collections.Counter()
    for totals in by_day:
        by_outcome.update(totals.by_outcome)
    heaviest = [
        Heavy(visitor, totals.day, calls, held_s, held_s / totals.held_s)
        for totals in by_day
        for visitor, calls, held_s in totals.heaviest
    ]
    heaviest.sort(key=lambda heavy: -heavy.held_s)
    top_s = sum(held_s for totals in by_day for _, _, held_s in totals.heaviest[:_TOP_EACH_DAY])
    top_share = top_s / all_s if by_day and all_s else None
    return Visitors(by_day, dict(by_outcome), heaviest[: visitor_totals.HEAVIEST], top_share)


def visitors_by_group(store: Store, selection: Selection) -> dict[str, int]:
    """Return how many callers met each failure group, by its key. A group that none met is left out."""
    kinds = selected_kinds(store, selection)
    key_of = {number: kind.group_key() for number, kind in kinds.items() if kind.outcome != "ok"}
    keys, numbers = json.dumps([*set(key_of.values())]), json.dumps([*key_of])
    whole_days, rest = slot_reads.cover(store, [selection.since, selection.until], widths=[DAY_S])
    callers: collections.Counter[str] = collections.Counter()
    for _, _, since, until in whole_days:
        callers.update(
            dict(store.table("group_key, callers", _OF_GROUPS, keys=keys, since=since, until=until))
        )
    met = {
        (key_of[kind], day, visitor)
        for span in rest
        for since, until in slot_reads.split_span(store, span, _CALLS_PER_READ)
        for kind, day, visitor in store.table(_WHO_AND_WHEN, _FAILED, kinds=numbers, since=since, until=until)
    }
    return dict(callers + collections.Counter(key for key, _, _ in met))


def _totals_by_day(store: Store, selection: Selection) -> Iterator[DayTotals]:
    """Yield the totals of the selected calls of each UTC day, in any order."""
    kinds = selected_kinds(store, selection)
    whole_days, rest = slot_reads.cover(store, [selection.since, selection.until], widths=[DAY_S])
    for _, _, first, end in whole_days:
        yield from visitor_totals.read_days(store, selection._replace(since=first, until=end), kinds)
    following = "SELECT min(started_at) FROM calls WHERE started_at >= :since AND started_at < :until"
    for since, until in rest:
        while kinds and (at := store.query(following, since=since, until=until)[0][0]) is not None:
            day = at // DAY_S * DAY_S
            spans = slot_reads.split_span(store, (at, min(until, day + DAY_S)), _CALLS_PER_READ)
            yield visitor_totals.read_part_of_a_day(store, day, spans, kinds)
            since = day + DAY_S
