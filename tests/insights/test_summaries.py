"""Steps, memory readings and app starts. tests/history/test_selections.py checks the totals of calls."""

import itertools
import time
from contextlib import closing
from datetime import timezone

import pytest
from support.history import call

from gpu_dash.core.clock import DAY_S
from gpu_dash.history import Sample, Store
from gpu_dash.history.rows import Batch, peaks_from
from gpu_dash.history.selection import Selection
from gpu_dash.insights import steps, summaries

NOW = time.time()


@pytest.fixture
def store():
    with closing(Store(None)) as store:
        yield store


def test_an_old_range_gets_fine_steps_unless_it_has_many_calls(store, monkeypatch):
    monkeypatch.setattr(steps, "_MAX_SINGLE_CALLS", 100)
    old = NOW - 30 * DAY_S
    store.add(Batch([call(n, at=old + 9 * n) for n in range(400)]))
    store.add(Batch([call(f"new {n}", at=NOW - 9 * n) for n in range(400)]))

    def step_s(since, span_s):
        return steps.steps_for(store, Selection(since, since + span_s), timezone.utc).step_s

    assert [step_s(old, 60), step_s(old, 600), step_s(old, 3600), step_s(NOW - 3600, 3600)] == [
        1,
        10,
        300,
        60,
    ]


def test_memory_peaks_are_as_fine_as_is_kept_and_do_not_overlap(store):
    times = [NOW - 60 * minutes for minutes in range(6 * 60)]
    store.add(Batch(peaks=peaks_from([Sample(at, "cpu", NOW - at, 0) for at in times])))

    peaks = summaries.memory_peaks(store, Selection(NOW - 5 * 3600, NOW + 1), 180)

    assert peaks[0].width == 300 and peaks[0].at <= NOW - 5 * 3600 and peaks[-1].width <= 180
    assert all(a.at + a.width <= b.at for a, b in itertools.pairwise(peaks))
    assert all(any(peak.at <= at < peak.at + peak.width for peak in peaks) for at in times[:300])
    for peak in peaks:
        assert peak.used_mb == pytest.approx(max(NOW - at for at in times if 0 <= at - peak.at < peak.width))


def test_an_old_short_range_gets_the_wide_slot_around_it(store):
    at = (NOW // DAY_S - 30) * DAY_S + 4000
    store.add(Batch(peaks=peaks_from([Sample(at, "cpu", 7, 0)])))

    assert summaries.memory_peaks(store, Selection(at, at + 60), 1) == [(10_800, at - 4000, "cpu", 7, 0)]


def test_starts_the_first_time_and_the_last_success(store):
    assert store.first_at() is summaries.last_success_at(store) is None
    hour = NOW // 3600 * 3600 - 7200
    store.add(Batch([call(1, at=hour), call(2, "error")], starts=[hour - 9, hour + 1, hour + 2, hour + 70]))

    assert summaries.starts(store, Selection(hour, hour + 70), 60) == [hour + 1]
    assert (store.first_at(), summaries.last_success_at(store)) == (hour - 9, hour)
