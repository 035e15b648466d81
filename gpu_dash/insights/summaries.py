"""The figures behind the tiles, tables and charts. They come from roll-ups, so their cost is bounded."""

from __future__ import annotations

import math
import time
from typing import Any, NamedTuple

import numpy as np

from ..core.records import FAULTS, OUTCOMES, Outcome
from ..history import Store, StoredCall, rollups
from ..history.rows import DAY_S, KEPT_S, Level
from .health import LATELY_S

PERCENTILES = (50, 95, 99)

_SHORTEST_S = 120
_MOST_BARS = 96
_BARS_S = (5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 10_800, 21_600, 43_200, DAY_S)
_BIN = np.dtype([("number", "<u2"), ("count", "<u4")])
_IN_WINDOW = "width = :width AND at >= :since AND at < :until"
_OF_FUNCTION = f"{_IN_WINDOW} AND (:function IS NULL OR function = :function)"


class Window(NamedTuple):
    """Whole bars, of which the last is still filling."""

    since: int
    bar_s: int
    bars: int

    @property
    def until(self) -> int:
        return self.since + self.bars * self.bar_s

    @property
    def width(self) -> int:
        """Of the slots that the bars are made from."""
        return max(width for width in KEPT_S if self.bar_s % width == 0)

    @property
    def bounds(self) -> dict[str, int]:
        return {"width": self.width, "since": self.since, "until": self.until}


def window(store: Store, span_s: float, now: float) -> Window:
    """At least the last `span_s` seconds, less the empty stretch before a young history began."""
    (firsts,) = store.query("SELECT (SELECT min(started_at) FROM calls), (SELECT min(at) FROM starts)")
    age_s = now - min((at for at in firsts if at is not None), default=now)
    shown_s = min(span_s, max(age_s, _SHORTEST_S))
    bar_s = next((step for step in _BARS_S if step * _MOST_BARS >= shown_s), DAY_S)
    bars = math.ceil(shown_s / bar_s) + 1
    return Window((int(now // bar_s) - bars + 1) * bar_s, bar_s, bars)


class Totals(NamedTuple):
    """What a set of calls adds up to. A high or a percentile that no call gave is `None`."""

    sums: dict[str, float]
    highs: dict[str, float | None]
    percentiles: tuple[float | None, ...]

    def count(self, outcomes: tuple[Outcome, ...] = OUTCOMES) -> int:
        return int(sum(self.sums[outcome] for outcome in outcomes))

    def mean(self, total: str, among: str) -> float | None:
        return self.sums[total] / self.sums[among] if self.sums[among] else None

    @property
    def success_share(self) -> float | None:
        judged = self.count(("ok", *FAULTS))
        return self.sums["ok"] / judged if judged else None


class Summary(NamedTuple):
    whole: Totals
    by_bar: list[Totals]
    by_function: dict[str, Totals]
    memory: dict[str, list[tuple[float | None, float | None]]]
    """For each function, the peak and the cap in each bar."""


def summarise(store: Store, window: Window, function: str | None = None) -> Summary:
    columns, source = "at, function, hex(figures), hex(run_times)", f"tallies WHERE {_OF_FUNCTION}"
    rows = store.table(columns, source, function=function, **window.bounds)
    names = {name: index for index, name in enumerate(sorted({row[1] for row in rows}))}
    tallies = _Tallies(rows)
    bars = np.array([(row[0] - window.since) // window.bar_s for row in rows], int)
    functions = np.array([names[row[1]] for row in rows], int)
    highs = tallies.highs(functions * window.bars + bars, len(names) * window.bars)
    memory = [(_known(peak), _known(cap)) for peak, cap, _ in highs]
    return Summary(
        tallies.totals(np.zeros(len(rows), int), 1)[0],
        tallies.totals(bars, window.bars),
        dict(zip(names, tallies.totals(functions, len(names)), strict=True)),
        {name: memory[index * window.bars :][: window.bars] for name, index in names.items()},
    )


class _Tallies:
    """Stored tallies as arrays. `groups` says which of `count` groups each is to be added to."""

    def __init__(self, rows: list[Any]) -> None:
        figures = np.frombuffer(bytes.fromhex("".join(row[2] for row in rows)), "<f8")
        figures = figures.reshape(len(rows), len(rollups.SUMS) + len(rollups.HIGHS))
        self._sums, self._highs = np.split(figures, [len(rollups.SUMS)], axis=1)
        bins = np.frombuffer(bytes.fromhex("".join(row[3] for row in rows)), _BIN)
        self._lowest = int(bins["number"].min()) if len(bins) else 0
        self._numbers, self._counts = bins["number"].astype(int) - self._lowest, bins["count"].astype(float)
        self._lengths = [len(row[3]) // (2 * _BIN.itemsize) for row in rows]

    def highs(self, groups: Any, count: int) -> list[list[float]]:
        highs = np.full((count, len(rollups.HIGHS)), rollups.UNKNOWN)
        np.maximum.at(highs, groups, self._highs)
        return list(highs.tolist())

    def totals(self, groups: Any, count: int) -> list[Totals]:
        sums = np.zeros((count, len(rollups.SUMS)))
        np.add.at(sums, groups, self._sums)
        each = zip(sums.tolist(), self.highs(groups, count), self._percentiles(groups, count), strict=True)
        return [
            Totals(
                dict(zip(rollups.SUMS, own_sums, strict=True)),
                dict(zip(rollups.HIGHS, map(_known, highs), strict=True)),
                percentiles,
            )
            for own_sums, highs, percentiles in each
        ]

    def _percentiles(self, groups: Any, count: int) -> list[tuple[float | None, ...]]:
        """By nearest rank: the least time that this share of the calls did not exceed."""
        span = int(self._numbers.max(initial=0)) + 1
        cells = np.repeat(groups * span, self._lengths) + self._numbers
        up_to = np.bincount(cells, self._counts, count * span).reshape(count, span).cumsum(axis=1)
        found = [(100 * up_to >= percent * up_to[:, -1:]).argmax(axis=1).tolist() for percent in PERCENTILES]
        return [
            tuple(rollups.middle_of(self._lowest + number) if calls else None for number in numbers)
            for calls, *numbers in zip(up_to[:, -1].tolist(), *found, strict=True)
        ]


def _known(high: float) -> float | None:
    return None if high == rollups.UNKNOWN else high


class FailureGroup(NamedTuple):
    function: str
    outcome: Outcome
    error_type: str
    place: str
    calls: int
    last_at: float
    last_id: str


def failures(store: Store, window: Window, function: str | None = None) -> list[FailureGroup]:
    """Those that are happening now come first, and then the most frequent."""
    # Beside max(), SQLite takes the bare columns from the row that holds the maximum.
    grouped = (
        "(SELECT function, outcome, error_type, place, sum(calls) AS calls, max(last_at) AS last_at, last_id"
        f" FROM failures WHERE {_OF_FUNCTION} AND outcome != 'cancelled' GROUP BY 1, 2, 3, 4)"
    )
    rows = store.table(", ".join(FailureGroup._fields), grouped, function=function, **window.bounds)
    lately = time.time() - LATELY_S
    return sorted(map(FailureGroup._make, rows), key=lambda g: (g.last_at < lately, -g.calls, -g.last_at))


def last_of(store: Store, groups: list[FailureGroup]) -> dict[str, StoredCall]:
    return {call.id: call for call in store.calls_with(group.last_id for group in groups)}


def levels(store: Store, window: Window) -> list[Level]:
    """The highest in each bar, in order of time."""
    grouped = (
        "(SELECT at / :bar * :bar AS bar, device, max(used_mb) AS used, max(reserved_mb) AS reserved"
        f" FROM levels WHERE {_IN_WINDOW} GROUP BY 1, 2)"
    )
    rows = store.table("bar, device, used, reserved", grouped, bar=window.bar_s, **window.bounds)
    return [Level(window.bar_s, *row) for row in sorted(rows, key=lambda row: row[0])]


def starts(store: Store, window: Window) -> list[float]:
    """The first in each bar."""
    grouped = "(SELECT min(at) AS at FROM starts WHERE at >= :since GROUP BY CAST(at / :bar AS INTEGER))"
    return sorted(at for (at,) in store.table("at", grouped, since=window.since, bar=window.bar_s))


def last_success_at(store: Store) -> float | None:
    latest = "SELECT started_at, outcome FROM calls ORDER BY started_at DESC LIMIT 10000"
    rows = store.query(f"SELECT started_at FROM ({latest}) WHERE outcome = 'ok' LIMIT 1")
    return rows[0][0] if rows else None
