"""Counts the callers in a selection, and finds those who held the devices longest.

A visitor's hash changes with each UTC day, so one person who calls on two days counts twice.
"""

from __future__ import annotations

import collections
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..core.records import TURNED_AWAY
from ..history import Store, slot_reads
from ..history.kinds import selected_kinds
from ..history.rows import DAY_S
from ..history.selection import NOT_FAULTS, Selection

_HEAVIEST = 10
_TOP_EACH_DAY = 5
_CALLS_PER_READ = 3000
_COLUMNS = (
    "json_group_array(visitor), json_group_array(kind), json_group_array(calls),"
    " json_group_array(CAST(held_s * 1e9 AS INTEGER))"
)
"""Whole nanoseconds are much faster to write and to parse than floats."""
_OF_KINDS = "+kind IN (SELECT value FROM json_each(:kinds))"
_WHOLE_DAY = f"SELECT {_COLUMNS} FROM visitor_days WHERE at = :since AND {_OF_KINDS}"
_PART_OF_A_DAY = f"""SELECT {_COLUMNS} FROM (
    SELECT coalesce(visitor, '') AS visitor, kind, 1 + coalesce(repeats, 0) AS calls,
        (1 + coalesce(repeats, 0)) * (coalesce(startup_s, 0) + coalesce(run_s, 0) + coalesce(overhead_s, 0))
        AS held_s
    FROM calls WHERE started_at >= :since AND started_at < :until AND {_OF_KINDS}
)"""
_OF_GROUPS = """(
    SELECT group_key, count(*) AS callers FROM group_visitors
    WHERE group_key IN (SELECT value FROM json_each(:keys)) AND at >= :since AND at < :until GROUP BY 1
)"""
_WHO_AND_WHEN = f"kind, CAST(started_at AS INTEGER) / {DAY_S}, visitor"
_FAILED = (
    "calls INDEXED BY calls_by_kind WHERE kind IN (SELECT value FROM json_each(:kinds))"
    " AND started_at >= :since AND started_at < :until AND visitor != ''"
)


class DayOfVisitors(NamedTuple):
    day: float
    """The start of the UTC day."""
    callers: int
    turned_away: int
    """How many of the callers were turned away at least once."""
    met_fault: int


class Heavy(NamedTuple):
    visitor: str
    day: float
    calls: int
    held_s: float
    share: float
    """The visitor's share of the seconds that the selected calls of that day held a device."""


class Visitors(NamedTuple):
    by_day: list[DayOfVisitors]
    """The days that had a caller, oldest first."""
    by_outcome: dict[str, int]
    """How many callers met each outcome."""
    heaviest: list[Heavy]
    top_share: float | None
    """The share of all held seconds that went to the five heaviest callers of each day."""


class _Day:
    """The selected calls of one UTC day. Each array has an entry for each visitor and kind, or each call."""

    def __init__(self, at: float, visitors: list[str], kinds: Any, calls: Any, held_ns: Any) -> None:
        numbers = {"": 0}
        self.visitors = np.array([numbers.setdefault(name, len(numbers)) for name in visitors], int)
        self.at, self.names = at, [*numbers]
        """The first name is "", which stands for calls without a visitor."""
        self.kinds, self.calls = np.array(kinds, int), np.array(calls, int)
        self.held_s = np.array(held_ns, float) / 1e9

    def callers_by(self, labels: Any, count: int) -> list[int]:
        """Return how many callers have each of `count` labels. `labels` is indexed by a kind's number."""
        met = np.zeros((len(self.names), count), bool)
        met[self.visitors, labels[self.kinds]] = True
        return list(met[1:].sum(axis=0).tolist())


def count_visitors(store: Store, selection: Selection) -> Visitors:
    outcome_of = {number: kind.outcome for number, kind in selected_kinds(store, selection).items()}
    outcomes, labels = _label(outcome_of)
    is_turned_away = np.array([outcome in TURNED_AWAY for outcome in outcomes], int)[labels]
    is_fault = np.array([outcome not in NOT_FAULTS for outcome in outcomes], int)[labels]
    by_day, heaviest, top_s, all_s = [], [], 0.0, 0.0
    by_outcome: collections.Counter[str] = collections.Counter()
    for day in _days(store, selection, [*outcome_of]):
        held_s, calls = (np.bincount(day.visitors, each, len(day.names)) for each in (day.held_s, day.calls))
        all_s += (day_s := float(held_s.sum()))
        if len(day.names) > 1:
            turned_away, met_fault = day.callers_by(is_turned_away, 2)[1], day.callers_by(is_fault, 2)[1]
            by_day.append(DayOfVisitors(day.at, len(day.names) - 1, turned_away, met_fault))
            by_outcome.update(dict(zip(outcomes, day.callers_by(labels, len(outcomes)), strict=True)))
            top = [index for index in 1 + (-held_s[1:]).argsort()[:_HEAVIEST] if held_s[index] > 0]
            top_s += float(held_s[top[:_TOP_EACH_DAY]].sum())
            heaviest += [
                Heavy(day.names[i], day.at, int(calls[i]), float(held_s[i]), float(held_s[i] / day_s))
                for i in top
            ]
    heaviest.sort(key=lambda heavy: -heavy.held_s)
    return Visitors(
        by_day, dict(+by_outcome), heaviest[:_HEAVIEST], top_s / all_s if by_day and all_s else None
    )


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


def _label(names: dict[int, str]) -> tuple[list[str], Any]:
    """Return the distinct names of some kinds, and an array that maps a kind to the index of its name."""
    distinct = {name: index for index, name in enumerate(sorted(set(names.values())))}
    labels = np.zeros(max(names, default=-1) + 1, int)
    labels[[*names]] = [distinct[name] for name in names.values()]
    return [*distinct], labels


def _days(store: Store, selection: Selection, kinds: list[int]) -> Iterator[_Day]:
    """Yield each UTC day that has calls in the selection, oldest first, with its calls of `kinds`."""
    following = "SELECT min(started_at) FROM calls WHERE started_at >= :since AND started_at < :until"
    since, until, numbers = selection.since, selection.until, json.dumps(kinds)
    while kinds and (first := store.query(following, since=since, until=until)[0][0]) is not None:
        at = first // DAY_S * DAY_S
        parts = slot_reads.cover(store, [max(since, at), min(until, at + DAY_S)], widths=[DAY_S])
        rows = store.query(_WHOLE_DAY, since=at, kinds=numbers) if parts.runs else []
        for span in parts.rest:
            for start, end in slot_reads.split_span(store, span, _CALLS_PER_READ):
                rows += store.query(_PART_OF_A_DAY, since=start, until=end, kinds=numbers)
        columns: list[list[Any]] = [[], [], [], []]
        for row in rows:
            for column, text in zip(columns, row, strict=True):
                column += json.loads(text)
        if columns[0]:
            yield _Day(at, *columns)
        since = at + DAY_S
