"""Keeps the table `visitor_totals`: the callers of each past UTC day, under each filter. It is a roll-up.

Counts of distinct callers cannot be added up as calls arrive. So adding a call only lists its day in
`days_to_total`, and the day is totalled once it is over. The stored totals of a listed day are out of date.
"""

from __future__ import annotations

import collections
import heapq
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..core.clock import DAY_S
from ..core.records import TURNED_AWAY
from .database import Database
from .kinds import Kind, selected_kinds
from .selection import FAULTS, NOT_FAULTS, Selection

HEAVIEST = 10

_Row = tuple[str, int, int, int]
"""A visitor, the number of a kind, a count of calls, and the nanoseconds that they held a device.

Calls without a visitor have "". Whole nanoseconds are much faster to write and to parse than floats.
"""
_COLUMNS = ", ".join(
    f"json_group_array({column})" for column in ("visitor", "kind", "calls", "CAST(held_s * 1e9 AS INTEGER)")
)
_OF_KINDS = "+kind IN (SELECT value FROM json_each(:kinds))"
_WHOLE_DAY = f"visitor_days WHERE at = :at AND {_OF_KINDS}"
_PART_OF_A_DAY = f"""(
    SELECT coalesce(visitor, '') AS visitor, kind, 1 + coalesce(repeats, 0) AS calls,
        (1 + coalesce(repeats, 0)) * (coalesce(startup_s, 0) + coalesce(run_s, 0) + coalesce(overhead_s, 0))
        AS held_s
    FROM calls WHERE started_at >= :since AND started_at < :until AND {_OF_KINDS}
)"""


class DayTotals(NamedTuple):
    day: float
    """The start of the UTC day."""
    callers: int
    turned_away: int
    """How many of the callers were turned away at least once."""
    met_fault: int
    by_outcome: dict[str, int]
    """How many callers met each outcome."""
    held_s: float
    """The seconds that all calls held a device, with or without a visitor."""
    heaviest: list[tuple[str, int, float]]
    """The visitor, the calls and the held seconds of the callers who held a device longest, longest first."""


def _read_rows(database: Database, source: str, kinds: Iterable[int], **parameters: object) -> list[_Row]:
    (columns,) = database.query(f"SELECT {_COLUMNS} FROM {source}", kinds=json.dumps([*kinds]), **parameters)
    return [*zip(*map(json.loads, columns), strict=True)]


def _total(day: float, rows: Iterable[_Row], kinds: dict[int, Kind]) -> DayTotals:
    calls: dict[str, int] = collections.defaultdict(int)
    held_ns: dict[str, int] = collections.defaultdict(int)
    met: dict[str, set[str]] = {kind.outcome: set() for kind in kinds.values()}
    met_by_kind = {number: met[kind.outcome] for number, kind in kinds.items()}
    for visitor, kind, count, nanoseconds in rows:
        calls[visitor] += count
        held_ns[visitor] += nanoseconds
        met_by_kind[kind].add(visitor)

    def count_callers(outcomes: Iterable[str]) -> int:
        return len(set().union(*(met[outcome] for outcome in outcomes)) - {""})

    all_ns = held_ns.pop("", 0) + sum(held_ns.values())
    heaviest = heapq.nlargest(HEAVIEST, held_ns, held_ns.__getitem__)
    return DayTotals(
        day,
        callers=len(held_ns),
        turned_away=count_callers(met.keys() & TURNED_AWAY),
        met_fault=count_callers(met.keys() - NOT_FAULTS),
        by_outcome={outcome: callers for outcome in met if (callers := count_callers([outcome]))},
        held_s=all_ns / 1e9,
        heaviest=[(name, calls[name], held_ns[name] / 1e9) for name in heaviest if held_ns[name] > 0],
    )


def read_days(database: Database, selection: Selection, kinds: dict[int, Kind]) -> list[DayTotals]:
    """Return the totals of each day in a selection of whole days. `kinds` are those that it selects."""
    in_range, bounds = "at >= :since AND at < :until", {"since": selection.since, "until": selection.until}
    listed = {at for (at,) in database.table("at", f"days_to_total WHERE {in_range}", **bounds)}
    stored = database.table(
        "at, json(totals)",
        f"visitor_totals WHERE filters = :filters AND {in_range}",
        filters=json.dumps([selection.function, selection.outcome]),
        **bounds,
    )
    return [
        *(
            DayTotals._make([at, *figures, [*map(tuple, heaviest)]])
            for at, (*figures, heaviest) in stored
            if at not in listed
        ),
        *(_total(at, _read_rows(database, _WHOLE_DAY, kinds, at=at), kinds) for at in listed),
    ]


def read_part_of_a_day(
    database: Database, day: float, spans: Iterable[tuple[float, float]], kinds: dict[int, Kind]
) -> DayTotals:
    """Return the totals of the calls of these kinds in `spans`. Each span is one read of the store."""
    parts = (_read_rows(database, _PART_OF_A_DAY, kinds, since=since, until=until) for since, until in spans)
    return _total(day, itertools.chain.from_iterable(parts), kinds)


def list_days(database: Database, days: Iterable[int]) -> None:
    """Note that these days have new calls. Call this inside a transaction."""
    database.insert("INSERT OR IGNORE INTO days_to_total (at)", [*zip(set(days))])


def total_next_day(database: Database, now: float) -> bool:
    """Store the totals of the latest listed day that is over. Return False if there is none."""
    ((at,),) = database.query("SELECT max(at) FROM days_to_total WHERE at <= :at", at=now - DAY_S)
    if at is None:
        return False
    # The totals are computed outside the transaction, so that forks and other writers need not wait. They
    # are discarded if the day got more calls in the meantime.
    count_calls = "SELECT sum(calls) FROM visitor_days WHERE at = :at"
    calls_before = database.query(count_calls, at=at)
    kinds = selected_kinds(database, Selection(at, at + DAY_S))
    totals = [
        (json.dumps(filters), at, json.dumps(_total(at, rows, kinds)[1:], separators=(",", ":")))
        for filters, rows in _by_filters(_read_rows(database, _WHOLE_DAY, kinds, at=at), kinds).items()
    ]
    with database.transaction():
        if database.query(count_calls, at=at) == calls_before:
            database.insert("REPLACE INTO visitor_totals (filters, at, totals)", totals)
            database.query("DELETE FROM days_to_total WHERE at = :at", at=at)
    return True


def _by_filters(rows: Sequence[_Row], kinds: dict[int, Kind]) -> dict[tuple[str | None, ...], list[_Row]]:
    """Return the rows that each pair of a selection's `function` and `outcome` matches."""
    by_kind = collections.defaultdict(list)
    by_filters: dict[tuple[str | None, ...], list[_Row]] = collections.defaultdict(list)
    for row in rows:
        by_kind[kinds[row[1]]].append(row)
    for kind, own in by_kind.items():
        outcomes = {None, kind.outcome, None if kind.outcome in NOT_FAULTS else FAULTS}
        for filters in itertools.product((None, kind.function), outcomes):
            by_filters[filters] += own
    return by_filters
