"""A flood of `queue_full` refusals is counted exactly, in few records, and pushes out no real call."""

import time
from contextlib import closing

import pytest
from support.history import record
from support.waiting import eventually

from gpu_dash import Settings
from gpu_dash.core.records import CallDetails
from gpu_dash.history import History, Store, recorder
from gpu_dash.history.refusals import BURST, NEW_VISITORS, RefusalMerger


def refusal(number, **fields):
    return record(f"refused {number}", "queue_full", time.time(), **{"visitor": "script"} | fields)


def total(calls):
    return sum(1 + (call.repeats or 0) for call in calls)


@pytest.fixture
def merged(clock):
    """Gives a merger whose burst is used up, and the list of what it emits from then on."""
    clock.stop()
    emitted = []
    merger = RefusalMerger(lambda record, details: emitted.append((record, record.repeats)))
    for number in range(BURST):
        merger.add(refusal(number))
    assert [repeats for _, repeats in emitted] == [None] * BURST
    emitted.clear()
    return merger, emitted


@pytest.fixture
def history():
    with closing(History(Settings(), list)) as made:
        yield made


def test_a_flood_makes_one_record_a_second_for_each_function_and_source(merged, clock):
    merger, emitted = merged
    kinds = [("f", "api"), ("f", "browser"), ("g", "api")]
    for _ in range(10):
        for function, source in kinds * 100:
            merger.add(refusal(0, function=function, source=source))
        clock.jump(1.001)
    merger.flush(only_due=True)
    assert [(r.function, r.source, r.visitor, n) for r, n in emitted] == [
        (*k, "script", 99) for k in kinds
    ] * 10


def test_one_scripts_flood_hides_no_other_visitor_and_many_addresses_stay_cheap(merged):
    merger, emitted = merged
    for number in range(5000):
        merger.add(refusal(number, visitor=f"visitor {number}"))
    merger.flush()
    own = [(f"visitor {number}", None) for number in range(NEW_VISITORS)]
    assert [(r.visitor, repeats) for r, repeats in emitted] == [*own, (None, 5000 - NEW_VISITORS - 1)]


def test_a_later_burst_gets_single_records_again(merged, clock):
    merger, emitted = merged
    clock.jump(86_400)
    for number in range(BURST + 5):
        merger.add(refusal(number))
    assert len(emitted) == BURST


@pytest.mark.parametrize("ending", ["the flood ends", "the app exits"])
def test_the_last_refusals_reach_the_store(ending, history, clock):
    clock.stop()
    history.start()
    for number in range(2000):
        history.refusals.add(refusal(number))
    if ending == "the flood ends":
        clock.advance(2)
        eventually(lambda: total(history.store().latest_calls(2000)) == 2000)
    history.close(wait_s=60)
    with closing(Store(history.local.path)) as store:
        assert (total(calls := store.latest_calls(2000)), len(calls)) == (2000, BURST + 1)


def test_a_long_flood_leaves_real_calls_in_memory_and_room_for_more(history, clock, monkeypatch):
    monkeypatch.setattr(recorder, "_BUFFER_SIZE", 1000)  # Nothing is written, as when the disk hangs.
    clock.stop()
    history.add(record("before"), CallDetails())
    for number in range(6000):
        history.refusals.add(refusal(number))
        clock.jump(0.4)
    history.refusals.flush()
    history.add(record("after", at=time.time()), CallDetails())
    recent = history.recent(1000)
    assert (recent[0].id, recent[-1].id) == ("after", "before")
    stored = history.store().latest_calls(6002)
    assert {"before", "after"} <= {call.id for call in stored}
    assert history.dropped > 0 and total(stored) + history.dropped == 6002
    history.local.close()
