"""Divides a time range into the steps of a chart, at round times of the viewer's clock."""

from __future__ import annotations

import math
from datetime import datetime, timedelta, tzinfo
from typing import NamedTuple

from ..core.clock import DAY_S
from ..history import Store, rollups, slot_reads
from ..history.selection import Selection

_MAX_STEPS = 96
_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, DAY_S)
_MAX_SINGLE_CALLS = 400
"""Steps are made longer if their figures would need more calls than this to be read one by one."""
_A_MONDAY = datetime(1970, 1, 5)


class Steps(NamedTuple):
    edges: list[float]
    """The bounds of the steps. The first and the last step may be short."""
    step_s: int
    """The length of a step by the wall clock. A change of daylight saving time makes one step differ."""


def steps_for(store: Store, selection: Selection, zone: tzinfo) -> Steps:
    """Return at most about 96 steps from `selection.since` to `selection.until`, which must be finite."""
    since, until = selection.since, selection.until
    shortest_s = (until - since) / (_MAX_STEPS + 0.5)
    for step_s in (step_s for step_s in _STEPS_S if step_s >= shortest_s):
        edges = _edges(since, until, step_s, zone)
        if step_s >= rollups.WIDTHS[1] or _is_cheap(store, edges):
            return Steps(edges, step_s)
    days = math.ceil(shortest_s / DAY_S)
    step_s = DAY_S * (days if days <= 3 else 7 * math.ceil(days / 7))
    return Steps(_edges(since, until, step_s, zone), step_s)


def _edges(since: float, until: float, step_s: int, zone: tzinfo) -> list[float]:
    """Return `since`, the times between at which the wall clock shows a multiple of `step_s`, and `until`."""
    step = timedelta(seconds=step_s)
    if step_s <= 1800:  # Clocks change by a multiple of such a step, so the steps keep their length.
        offset_s = (datetime.fromtimestamp(since, zone).utcoffset() or timedelta()).total_seconds()
        first = int((since + offset_s) // step_s * step_s - offset_s)
        inner = set(map(float, range(first, math.ceil(until), step_s)))
    else:
        start, end = (datetime.fromtimestamp(at, zone).replace(tzinfo=None) for at in (since, until))
        numbers = range((start - _A_MONDAY) // step - 1, (end - _A_MONDAY) // step + 2)
        times = [(_A_MONDAY + number * step).replace(tzinfo=zone) for number in numbers]
        inner = {time.timestamp() for time in times}
        if step_s == 3600:  # When the clocks go back, an hour comes twice.
            inner |= {max(time.timestamp(), time.replace(fold=1).timestamp()) for time in times}
    return [since, *sorted(at for at in inner if since < at < until), until]


def _is_cheap(store: Store, edges: list[float]) -> bool:
    """Return whether these steps need few calls to be read one by one, or no more than one step would."""
    rest = slot_reads.cover(store, edges).rest
    if rest == slot_reads.cover(store, [edges[0], edges[-1]]).rest:
        return True
    calls = "SELECT 1 FROM calls WHERE started_at >= :since AND started_at < :until LIMIT :limit"
    left = _MAX_SINGLE_CALLS
    for since, until in rest:
        left -= store.query(f"SELECT count(*) FROM ({calls})", since=since, until=until, limit=left)[0][0]
    return left > 0
