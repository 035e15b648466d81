"""The VRAM cap's arithmetic, on a stand-in allocator. tests/gpu has the same on a card."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.allocator import MB, Card, OutOfMemoryError
from support.waiting import outcomes

from gpu_dash import MemoryLimitExceeded, get_gpu_manager, zerogpu_decorator
from gpu_dash.devices import nvml
from gpu_dash.devices.cuda import CudaMeter


@pytest.fixture
def card(monkeypatch):
    card = Card(total_mb=16_000)
    card.allocate(5000)  # Weights.
    monkeypatch.setitem(sys.modules, "torch", card.as_torch())
    monkeypatch.setattr(nvml, "visible_cards", list)
    return card


def spike(card, megabytes):
    card.allocate(megabytes)
    card.free(megabytes)


def test_the_peak_is_exact_and_leaves_out_the_weights(card):
    for megabytes in (900, 300):
        zerogpu_decorator(spike, memory_mb=1000)(card, megabytes)

    records = get_gpu_manager().recent_calls()
    assert [(record.device, record.peak_memory_mb) for record in records] == [
        ("cuda:0", 300),
        ("cuda:0", 900),
    ]


def test_the_allocator_refuses_memory_over_the_cap_and_the_apps_own_fraction_comes_back(card):
    card.fraction = 0.9
    with pytest.raises(MemoryLimitExceeded):
        zerogpu_decorator(spike, memory_mb=1000)(card, 2000)

    assert (card.peak, card.fraction) == (5000 * MB, 0.9)


def test_cached_blocks_are_no_way_round_the_cap(card):
    spike(card, 4000)
    with pytest.raises(MemoryLimitExceeded):
        zerogpu_decorator(spike, memory_mb=1000)(card, 2000)


@pytest.mark.parametrize("memory_mb", [None, 8000])
def test_a_device_that_runs_out_below_the_cap_is_not_our_limit(card, memory_mb):
    card.other_processes = 10_000 * MB
    with pytest.raises(OutOfMemoryError):
        zerogpu_decorator(spike, memory_mb=memory_mb)(card, 2000)

    assert outcomes(get_gpu_manager()) == ["out_of_memory"]


def test_overlapping_calls_share_the_sum_of_their_caps(card):
    together = threading.Barrier(2)

    @zerogpu_decorator(memory_mb=1000)
    def overlap(megabytes):
        together.wait()
        spike(card, megabytes)
        if megabytes:
            with pytest.raises(OutOfMemoryError):
                spike(card, 2100)
        together.wait()

    with ThreadPoolExecutor(2) as callers:
        list(callers.map(overlap, [0, 1900]))

    assert all(record.memory_shared for record in get_gpu_manager().recent_calls())
    assert card.fraction == 1


def test_what_one_call_leaves_behind_does_not_count_against_another(card):
    loader, other = CudaMeter(0, 3000), CudaMeter(0, 1000)
    card.allocate(3000)
    loader.close()

    spike(card, 1000)
    with pytest.raises(OutOfMemoryError):
        spike(card, 1100)
    other.close()


def test_a_call_with_no_cap_lifts_it_while_it_runs(card):
    capped, free = CudaMeter(0, 1000), CudaMeter(0, None)
    assert card.fraction == 1
    free.close()
    assert card.fraction < 0.4
    capped.close()


def test_a_meter_that_breaks_does_not_fail_the_call(card, monkeypatch, caplog):
    get_gpu_manager().get_device_string()
    monkeypatch.setattr(card, "memory_stats_as_nested_dict", lambda index: 1 / 0)

    assert zerogpu_decorator(lambda: "fine", memory_mb=10)() == "fine"
    assert get_gpu_manager().recent_calls()[0].peak_memory_mb is None
    assert "without a memory limit" in caplog.text


def test_cache_that_cannot_be_handed_back_does_not_count_against_a_call(card):
    card.stuck = 3000 * MB
    card.empty_cache()
    zerogpu_decorator(spike, memory_mb=500)(card, 500)
    with pytest.raises(MemoryLimitExceeded):
        zerogpu_decorator(spike, memory_mb=500)(card, 2000)


def test_the_cap_is_lifted_on_a_backend_that_reports_no_fraction_as_a_huge_one(card):
    card.fraction = 2e8
    zerogpu_decorator(spike, memory_mb=500)(card, 100)
    assert card.fraction == 1


@pytest.mark.parametrize("isolated", [False, True])
def test_only_a_worker_starts_cuda_in_order_to_set_a_cap(card, isolated):
    card.is_initialized = lambda: False
    meter = CudaMeter(0, 500, isolated=isolated)
    assert (card.fraction < 1) == isolated
    card.is_initialized = lambda: True
    meter.sample()
    assert card.fraction < 1
    meter.close()
