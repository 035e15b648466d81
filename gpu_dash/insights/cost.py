"""Estimates what dedicated hardware cost in a time range, and how much of it the calls used."""

from __future__ import annotations

import collections
import time
from collections.abc import Iterable
from typing import NamedTuple

from ..core import call_ids
from ..history import Store, StoredCall
from ..history.events import table as events
from ..history.events.table import Event
from ..history.rows import ended_at, held_s
from ..history.selection import Selection
from . import summaries

_SAMPLED_CALLS = 1000


class Cost(NamedTuple):
    paid_s: float
    """How long the app ran. Each replica counts."""
    busy_s: float
    """How long at least one call had the hardware."""
    successes: int
    price_per_hour: float
    peak_mb: float | None
    """The most memory that one GPU held, or the RAM if there is no GPU."""

    @property
    def amount(self) -> float:
        return self.price_per_hour * self.paid_s / 3600

    @property
    def busy_share(self) -> float:
        return min(1, self.busy_s / self.paid_s)

    @property
    def per_1000_successes(self) -> float | None:
        return 1000 * self.amount / self.successes if self.successes else None


def estimate(
    store: Store, span: Selection, price_per_hour: float, on_gpu: bool, own_run: Event | None
) -> Cost | None:
    """Return the cost of the whole app in the range of `span`, or `None` if it did not run then.

    Args:
        own_run: This process's run, which lasts until now.
    """
    ends = {run.at: run.until for run in events.select(store, events.RUN)}
    ends |= {own_run.at: time.time()} if own_run else {}
    paid_s = sum(max(0, min(until, span.until) - max(at, span.since)) for at, until in ends.items())
    if not paid_s:
        return None
    # Calls from before the first recorded run have no paid time to be set against.
    selection = Selection(max(span.since, min(ends)), span.until)
    totals = summaries.summarise(store, selection).whole
    latest = store.latest_calls(_SAMPLED_CALLS, since=selection.since, until=selection.until)
    calls = [call for call in latest if call.run_s is not None and (call.device != "cpu") == on_gpu]
    busy_s = totals.sums["gpu_s" if on_gpu else "cpu_s"] * _share_without_overlap(calls)
    readings = summaries.memory_peaks(store, selection, (selection.until - selection.since) / 100)
    peaks = [peak.used_mb for peak in readings if (peak.device != "cpu") == on_gpu]
    peaks += [(call.loaded_mb or 0) + (call.peak_memory_mb or 0) for call in calls if on_gpu]
    return Cost(
        paid_s, busy_s, totals.count_with("ok"), price_per_hour, max(filter(None, peaks), default=None)
    )


def _share_without_overlap(calls: Iterable[StoredCall]) -> float:
    """Return the time in which any of a process's calls ran, as a share of the sum of all their times."""
    covered_s = total_s = 0.0
    busy_until: dict[str, float] = collections.defaultdict(float)
    for since, until, call_id in sorted(
        (ended_at(call) - held_s(call), ended_at(call), call.id) for call in calls
    ):
        process = call_ids.process_of(call_id)
        covered_s += max(0, until - max(since, busy_until[process]))
        total_s += until - since
        busy_until[process] = max(until, busy_until[process])
    return covered_s / total_s if total_s else 1
