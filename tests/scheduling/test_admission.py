import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_dash.core.records import PRIORITIES
from gpu_dash.scheduling.admission import AGEING_S, Admission, NeverFits, Occupancy, Pool, QueueFull, Request

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

pools = st.lists(st.tuples(st.integers(1, 4), st.integers(100, 1000)), min_size=1, max_size=3)
arrival = st.tuples(st.sampled_from(PRIORITIES), st.integers(0, 1100), st.booleans(), st.integers(1, 7))
steps = st.lists(st.tuples(st.floats(0, 15), arrival | st.integers(0, 50)), max_size=80)


def one_device(slots=1, total_mb=1000, max_waiting=1000):
    return Admission({"gpu": Pool(slots, total_mb, occupancy=Occupancy())}, max_waiting)


def request(priority="normal", memory_mb=0, at=0.0, must_fit=False):
    return Request("id", priority, memory_mb, ("gpu",), at, must_fit)


def play(sizes, script):
    """Yield the state, and who is in it, after each step: an arrival, or the index of one who leaves."""
    admission = Admission(
        {str(i): Pool(slots, mb, occupancy=Occupancy()) for i, (slots, mb) in enumerate(sizes)}, max_waiting=6
    )
    present, now = [], 0.0
    for pause, step in script:
        now += pause
        if isinstance(step, int):
            if present:
                admission.leave(present.pop(step % len(present)))
        else:
            priority, memory_mb, must_fit, mask = step
            devices = tuple(d for d in admission.pools if mask >> int(d) & 1) or ("0",)
            arriving = Request("id", priority, memory_mb, devices, now, must_fit)
            try:
                admission.arrive(arriving)
                present.append(arriving)
            except NeverFits:
                assert all(memory_mb > admission.pools[device].total_mb for device in devices)
            except QueueFull:
                assert len(admission.waiting) == 6
        yield admission, present


@seeded
@given(pools, steps)
def test_it_is_never_over_its_slots_its_memory_or_its_queue_length(sizes, script):
    for admission, present in play(sizes, script):
        for device, pool in admission.pools.items():
            holders = [r for r in present if r.granted == device]
            assert len(holders) <= pool.slots
            assert sum(r.memory_mb for r in holders) == pool.reserved_mb <= pool.total_mb
            assert all(device in r.devices for r in holders)
        assert sum(r.granted is None for r in present) == len(admission.waiting) <= 6


@seeded
@given(pools, steps)
def test_everyone_is_served_in_the_end_and_everything_comes_back(sizes, script):
    for admission, present in list(play(sizes, script))[-1:]:
        while present:
            holder = next(r for r in present if r.granted)  # StopIteration would mean a deadlock.
            present.remove(holder)
            admission.leave(holder)
            admission.leave(holder)
        assert not admission.waiting
        assert all(not pool.holders and pool.room_mb == pool.total_mb for pool in admission.pools.values())


@seeded
@given(st.lists(st.tuples(st.sampled_from(PRIORITIES), st.integers(0, 1000)), max_size=20))
def test_the_order_is_priority_then_arrival(arrivals):
    admission, running = one_device(), request()
    admission.arrive(running)
    waiters = [request(priority, mb, at=i / 10) for i, (priority, mb) in enumerate(arrivals)]
    for waiter in waiters:
        admission.arrive(waiter)

    for expected in sorted(waiters, key=lambda waiter: PRIORITIES.index(waiter.priority)):
        (running,) = admission.leave(running)
        assert running is expected


@seeded
@given(st.integers(1, 3), st.integers(1, 1000), st.lists(st.integers(0, 300), min_size=1, max_size=5))
def test_a_large_low_request_is_not_starved_by_a_flood_of_small_high_ones(slots, memory_mb, sizes):
    admission = one_device(slots)
    for _ in range(slots):
        admission.arrive(request("high", sizes[0]))
    low = request("low", memory_mb)
    admission.arrive(low)
    ahead, second = slots, 0

    while low.granted is None:  # Two arrive each second, and one ends.
        second += 1
        for size in (sizes[second % len(sizes)], sizes[0]):
            admission.arrive(request("high", size, at=second))
            ahead += second < 2 * AGEING_S
        admission.leave(admission.pools["gpu"].holders[0])
        assert second <= ahead


def test_loaded_weights_shrink_the_room_but_a_lone_cap_may_exceed_it():
    admission = one_device(slots=3)
    admission.measure("gpu", total_mb=1000, free_mb=300)
    admission.pools["gpu"].occupancy = Occupancy(700)
    need, cap, second = request(memory_mb=500, must_fit=True), request(memory_mb=500), request(memory_mb=100)

    assert [admission.arrive(r) for r in (need, cap, second)] == [[], [cap], []]
    assert admission.leave(cap) == [second]
    admission.leave(second)
    admission.pools["gpu"].occupancy = Occupancy(400)
    assert admission.admit() == [need]


@pytest.mark.parametrize(
    ("occupancy", "held_mb", "room_mb"),
    [
        (Occupancy(100), None, 900),
        (Occupancy(100), 200, 550),
        (Occupancy(100, is_claimed=True), None, 750),
        (Occupancy(100, has_others=True), None, 750),
        (None, None, -math.inf),
    ],
)
def test_a_card_that_is_shared_keeps_a_margin_from_what_is_placed(occupancy, held_mb, room_mb):
    holders = [] if held_mb is None else [request(memory_mb=held_mb)]
    assert Pool(9, 1000, holders=holders, occupancy=occupancy).placement_room_mb == room_mb


def test_the_count_of_a_plan_is_what_admission_lets_in():
    admission = one_device(slots=99)
    counted = [admission.pools["gpu"].count(memory_mb, 99) for memory_mb in (200, 900, 1001)]
    let_in = sum(len(admission.arrive(request(memory_mb=200, must_fit=True))) for _ in range(9))
    assert counted == [let_in, 1, 0] and let_in == 4


def test_a_queue_of_length_zero_admits_or_refuses_at_once():
    admission = one_device(max_waiting=0)
    admission.arrive(request())

    with pytest.raises(QueueFull):
        admission.arrive(request("high"))


def test_a_large_request_is_not_overtaken_if_it_would_fit_the_idle_card():
    admission = one_device(slots=3)
    admission.pools["gpu"].idle_occupancy = Occupancy(400, has_others=True)
    small, large, later = (request(memory_mb=mb, must_fit=True) for mb in (200, 800, 200))
    assert [admission.arrive(r) for r in (small, large, later)] == [[small], [], []]
    assert admission.leave(small) == [large]


def test_a_request_that_would_not_fit_an_idle_card_holds_up_nobody():
    admission = one_device(slots=3)
    admission.pools["gpu"].update_occupancy(Occupancy(100, has_others=True))
    first, hopeless, later = request(), request(memory_mb=800, must_fit=True), request()
    assert [admission.arrive(r) for r in (first, hopeless, later)] == [[first], [], [later]]

    admission.pools["gpu"].budget_mb = 500
    with pytest.raises(NeverFits):
        admission.arrive(request(memory_mb=600, must_fit=True))
