"""The figures behind the tiles and charts. Each series has a bounded number of points."""

from __future__ import annotations

from typing import NamedTuple

from ..history import Store
from ..records import Outcome

_SHORTEST_S = 120
_BARS = 60
_POINTS = 400
_ROUND_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 10_800, 21_600, 43_200, 86_400)


class Window(NamedTuple):
    since: float
    until: float

    def step_s(self, parts: int) -> int:
        least = (self.until - self.since) / parts
        return next((step for step in _ROUND_STEPS_S if step >= least), int(least) + 1)

    @property
    def bar_s(self) -> int:
        return self.step_s(_BARS)

    @property
    def point_s(self) -> int:
        return self.step_s(_POINTS)


class Count(NamedTuple):
    at: float
    outcome: Outcome
    calls: int


class Extreme(NamedTuple):
    """The highest figure among calls that were made close together and ended alike."""

    at: float
    outcome: Outcome
    function: str
    value: float
    calls: int


class Level(NamedTuple):
    at: float
    device: str
    used_mb: float | None
    reserved_mb: float


def window(store: Store, span_s: float, now: float) -> Window:
    """The last `span_s` seconds, less the empty stretch before a young history began."""
    ((first_call, first_sample),) = store.query(
        "SELECT (SELECT min(started_at) FROM calls), (SELECT min(at) FROM samples)"
    )
    first = min(first_call or now, first_sample or now)
    return Window(max(now - span_s, min(first - 5, now - _SHORTEST_S)), now)


def counts(store: Store, window: Window) -> list[Count]:
    rows = store.query(
        "SELECT CAST(started_at / :step AS INTEGER) * :step, outcome, count(*) FROM calls"
        " WHERE started_at >= :since GROUP BY 1, 2 ORDER BY 1",
        since=window.since,
        step=window.bar_s,
    )
    return [Count(*row) for row in rows]


def run_times(store: Store, window: Window) -> list[Extreme]:
    return _extremes(store, window, "run_s")


def peaks(store: Store, window: Window) -> list[Extreme]:
    return _extremes(store, window, "peak_memory_mb")


def _extremes(store: Store, window: Window, column: str) -> list[Extreme]:
    # Beside max(), SQLite takes the bare columns from the row that holds the maximum.
    rows = store.query(
        f"SELECT started_at, outcome, function, max({column}), count(*) FROM calls"
        f" WHERE started_at >= :since AND {column} IS NOT NULL"
        " GROUP BY CAST(started_at / :step AS INTEGER), outcome ORDER BY 1",
        since=window.since,
        step=window.point_s,
    )
    return [Extreme(*row) for row in rows]


def levels(store: Store, window: Window) -> list[Level]:
    rows = store.query(
        "SELECT min(at), device, max(used_mb), max(reserved_mb) FROM samples"
        " WHERE at >= :since GROUP BY CAST(at / :step AS INTEGER), device ORDER BY 1",
        since=window.since,
        step=window.point_s,
    )
    return [Level(*row) for row in rows]
