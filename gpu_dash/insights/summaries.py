"""Computes the numbers for the Stats tab's tiles, tables and charts.

The numbers come from roll-ups (stored totals for each time slot), so the cost does not grow with the number
of calls. While the roll-ups are being rebuilt, older calls are missing from them. `is_complete` checks this.
"""

from __future__ import annotations

import math
import time
from typing import Any, NamedTuple

import numpy as np

from ..core.records import CAUSED_BY_VISITOR, OUTCOMES, Outcome
from ..history import Store, StoredCall, rollups
from ..history.rows import DAY_S, SLOT_RETENTION_S, MemoryPeak
from .health import RECENT_S

PERCENTILES = (50, 95, 99)

_SHORTEST_S = 120
_MAX_BARS = 96
_BARS_S = (5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 10_800, 21_600, 43_200, DAY_S)
_BIN = np.dtype([("number", "<u2"), ("count", "<u4")])
_IN_WINDOW = "width = :width AND at >= :since AND at < :until"
_OF_FUNCTION = f"{_IN_WINDOW} AND (:function IS NULL OR function = :function)"
_HAS_OUR_LAYOUT = f"(SELECT layout FROM rollup_state) = '{rollups.LAYOUT}'"


class Window(NamedTuple):
    """A time range, as a whole number of chart bars. The last bar is the one that contains the present."""

    since: int
    bar_s: int
    bars: int

    @property
    def until(self) -> int:
        return self.since + self.bars * self.bar_s

    @property
    def width(self) -> int:
        """The width of the roll-up slots that the bars are made from."""
        return max(width for width in SLOT_RETENTION_S if self.bar_s % width == 0)

    @property
    def bounds(self) -> dict[str, int]:
        return {"width": self.width, "since": self.since, "until": self.until}


def window(store: Store, span_s: float, now: float) -> Window:
    """Return a window that covers the last `span_s` seconds, or all the history if that is shorter."""
    (firsts,) = store.query("SELECT (SELECT min(started_at) FROM calls), (SELECT min(at) FROM starts)")
    age_s = now - min((at for at in firsts if at is not None), default=now)
    shown_s = min(span_s, max(age_s, _SHORTEST_S))
    bar_s = next((step for step in _BARS_S if step * _MAX_BARS >= shown_s), DAY_S)
    bars = math.ceil(shown_s / bar_s) + 1
    return Window((int(now // bar_s) - bars + 1) * bar_s, bar_s, bars)


def is_complete(store: Store, window: Window) -> bool:
    """Return whether the roll-ups count every call in the window."""
    return store.rollups.complete_since() <= window.since


class Totals(NamedTuple):
    """The totals of a set of calls. A maximum or a percentile is `None` if no call had a value for it."""

    sums: dict[str, float]
    maxima: dict[str, float | None]
    percentiles: tuple[float | None, ...]
    unknown_outcomes: dict[str, int]
    """The number of calls with each outcome that only a later version knows."""

    def call_count(self) -> int:
        return int(self.sums["calls"])

    def count_with(self, outcome: str) -> int:
        return int(self.sums[outcome]) if outcome in OUTCOMES else self.unknown_outcomes.get(outcome, 0)

    def mean(self, total: str, among: str) -> float | None:
        return self.sums[total] / self.sums[among] if self.sums[among] else None

    @property
    def faults(self) -> int:
        """The number of failed calls that the visitor did not cause. Unknown outcomes are included."""
        return self.call_count() - sum(map(self.count_with, ("ok", *CAUSED_BY_VISITOR)))

    @property
    def success_share(self) -> float | None:
        counted = self.sums["ok"] + self.faults
        return self.sums["ok"] / counted if counted else None


class Summary(NamedTuple):
    whole: Totals
    by_bar: list[Totals]
    by_function: dict[str, Totals]
    memory: dict[str, list[tuple[float | None, float | None]]]
    """For each function, the peak memory and the memory limit in each bar."""


def summarise(store: Store, window: Window, function: str | None = None) -> Summary:
    """Return the totals of a window: for all of it, for each bar and for each function."""
    columns = "at, function, hex(figures), hex(run_times)"
    source = f"tallies WHERE {_OF_FUNCTION} AND {_HAS_OUR_LAYOUT}"
    rows = store.table(columns, source, function=function, **window.bounds)
    names = {name: index for index, name in enumerate(sorted({row[1] for row in rows}))}
    arrays = _RollupArrays(rows)
    bars = np.array([(row[0] - window.since) // window.bar_s for row in rows], int)
    functions = np.array([names[row[1]] for row in rows], int)
    maxima = arrays.maxima(functions * window.bars + bars, len(names) * window.bars)
    memory = [(_known(peak), _known(cap)) for peak, cap, _ in maxima]
    summary = Summary(
        arrays.totals(np.zeros(len(rows), int), 1)[0],
        arrays.totals(bars, window.bars),
        dict(zip(names, arrays.totals(functions, len(names)), strict=True)),
        {name: memory[index * window.bars :][: window.bars] for name, index in names.items()},
    )
    if summary.whole.call_count() > sum(map(summary.whole.count_with, OUTCOMES)):
        _add_unknown_outcomes(summary, store, window, function)
    return summary


def _add_unknown_outcomes(summary: Summary, store: Store, window: Window, function: str | None) -> None:
    """Fill in `unknown_outcomes`. Their names are stored only in the `failures` table, not in `tallies`."""
    source = f"failures WHERE {_OF_FUNCTION} AND outcome NOT IN {OUTCOMES!r}"
    rows = store.table("at, function, outcome, calls", source, function=function, **window.bounds)
    for at, name, outcome, calls in rows:
        if name in summary.by_function:  # A function's first call may be newer than our read of `tallies`.
            bar = summary.by_bar[(at - window.since) // window.bar_s]
            for totals in (summary.whole, bar, summary.by_function[name]):
                totals.unknown_outcomes[outcome] = totals.unknown_outcomes.get(outcome, 0) + calls


class _RollupArrays:
    """Rows of `tallies` as NumPy arrays, to be summed up in groups.

    In each method, `count` is the number of groups, and `groups` holds the group number of each row.
    """

    def __init__(self, rows: list[Any]) -> None:
        figures = np.frombuffer(bytes.fromhex("".join(row[2] for row in rows)), "<f8")
        figures = figures.reshape(len(rows), len(rollups.SUMS) + len(rollups.MAXIMA))
        self._sums, self._maxima = np.split(figures, [len(rollups.SUMS)], axis=1)
        bins = np.frombuffer(bytes.fromhex("".join(row[3] for row in rows)), _BIN)
        self._lowest = int(bins["number"].min()) if len(bins) else 0
        self._numbers, self._counts = bins["number"].astype(int) - self._lowest, bins["count"].astype(float)
        self._lengths = [len(row[3]) // (2 * _BIN.itemsize) for row in rows]

    def maxima(self, groups: Any, count: int) -> list[list[float]]:
        maxima = np.full((count, len(rollups.MAXIMA)), rollups.NO_MAXIMUM)
        np.maximum.at(maxima, groups, self._maxima)
        return list(maxima.tolist())

    def totals(self, groups: Any, count: int) -> list[Totals]:
        sums = np.zeros((count, len(rollups.SUMS)))
        np.add.at(sums, groups, self._sums)
        each = zip(sums.tolist(), self.maxima(groups, count), self._percentiles(groups, count), strict=True)
        return [
            Totals(
                dict(zip(rollups.SUMS, group_sums, strict=True)),
                dict(zip(rollups.MAXIMA, map(_known, maxima), strict=True)),
                percentiles,
                unknown_outcomes={},
            )
            for group_sums, maxima, percentiles in each
        ]

    def _percentiles(self, groups: Any, count: int) -> list[tuple[float | None, ...]]:
        """Return each group's percentiles of run time, by the nearest-rank method."""
        span = int(self._numbers.max(initial=0)) + 1
        cells = np.repeat(groups * span, self._lengths) + self._numbers
        up_to = np.bincount(cells, self._counts, count * span).reshape(count, span).cumsum(axis=1)
        found = [(100 * up_to >= percent * up_to[:, -1:]).argmax(axis=1).tolist() for percent in PERCENTILES]
        return [
            tuple(rollups.bin_middle_s(self._lowest + number) if calls else None for number in numbers)
            for calls, *numbers in zip(up_to[:, -1].tolist(), *found, strict=True)
        ]


def _known(maximum: float) -> float | None:
    return None if maximum == rollups.NO_MAXIMUM else maximum


class FailureGroup(NamedTuple):
    function: str
    outcome: Outcome
    error_type: str
    place: str
    calls: int
    last_at: float
    last_id: str


def failures(store: Store, window: Window, function: str | None = None) -> list[FailureGroup]:
    """Return the groups of failed calls. Groups with a recent call come first, then the most frequent."""
    # In a query with max(), SQLite takes `last_id` from the row that has the maximum.
    grouped = (
        "(SELECT function, outcome, error_type, place, sum(calls) AS calls, max(last_at) AS last_at, last_id"
        f" FROM failures WHERE {_OF_FUNCTION} AND outcome != 'cancelled' GROUP BY 1, 2, 3, 4)"
    )
    rows = store.table(", ".join(FailureGroup._fields), grouped, function=function, **window.bounds)
    recent_since = time.time() - RECENT_S
    return sorted(
        map(FailureGroup._make, rows), key=lambda g: (g.last_at < recent_since, -g.calls, -g.last_at)
    )


def latest_call_of_each(store: Store, groups: list[FailureGroup]) -> dict[str, StoredCall]:
    return {call.id: call for call in store.calls_by_id(group.last_id for group in groups)}


def memory_peaks(store: Store, window: Window) -> list[MemoryPeak]:
    """Return each device's highest memory use in each bar, oldest first."""
    grouped = (
        "(SELECT at / :bar * :bar AS bar, device, max(used_mb) AS used, max(reserved_mb) AS reserved"
        f" FROM levels WHERE {_IN_WINDOW} GROUP BY 1, 2)"
    )
    rows = store.table("bar, device, used, reserved", grouped, bar=window.bar_s, **window.bounds)
    return [MemoryPeak(window.bar_s, *row) for row in sorted(rows, key=lambda row: row[0])]


def starts(store: Store, window: Window) -> list[float]:
    """Return the times at which the app started, at most one for each bar."""
    grouped = "(SELECT min(at) AS at FROM starts WHERE at >= :since GROUP BY CAST(at / :bar AS INTEGER))"
    return sorted(at for (at,) in store.table("at", grouped, since=window.since, bar=window.bar_s))


def last_success_at(store: Store) -> float | None:
    latest = "SELECT started_at, outcome FROM calls ORDER BY started_at DESC LIMIT 10000"
    rows = store.query(f"SELECT started_at FROM ({latest}) WHERE outcome = 'ok' LIMIT 1")
    return rows[0][0] if rows else None
