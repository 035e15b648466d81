"""Time and memory limits, on every runner."""

import contextlib
import ctypes
import inspect
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gradio as gr
import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError
from support.clock import wait_for_watchdogs
from support.waiting import eventually, everything_comes_back, outcomes, states
from support.work import block_in_c, fill, grow, spin, unblock

from gpu_dash import MemoryLimitExceeded, TimeLimitExceeded

pytestmark = pytest.mark.everywhere


def sleep():
    time.sleep(2)


def swallow_the_first_interrupt():
    with contextlib.suppress(BaseException):
        spin()
    spin()


def catch_every_exception():
    while True:
        with contextlib.suppress(Exception):
            spin()


def hold_the_gil():
    ctypes.PyDLL(None).sleep(2)


@pytest.mark.parametrize(
    "work", [spin, sleep, swallow_the_first_interrupt, catch_every_exception, hold_the_gil]
)
def test_a_call_that_runs_too_long_is_stopped_and_the_next_one_works(manager, decorate, clock, work):
    @decorate(time_limit=0.3, memory_mb=100, name="generate")
    def generate(overrun):
        return work() if overrun else "done"

    with pytest.raises(TimeLimitExceeded) as caught:
        generate(True)

    assert str(caught.value) == (
        "generate ran past its 0.3 s time limit and was stopped. Raise it with time_limit=… on the decorator."
    )
    with clock.stopped():
        assert generate(False) == "done"
    everything_comes_back(manager)
    assert outcomes(manager) == ["time_limit", "ok"]
    assert manager.recent_calls()[1].run_s >= 0.3


@pytest.fixture
def start(manager, decorate, clock):
    """Stop the clock, start a call with a 30 s limit, and return its future once the file `ready` exists."""

    def start(function, **options):
        result = callers.submit(decorate(function, time_limit=30, **options))
        eventually(Path("ready").exists)
        return result

    clock.stop()
    with ThreadPoolExecutor(1) as callers:
        yield start
        clock.resume()
        manager.cleanup_all()


def test_a_call_is_stopped_within_a_millisecond_of_its_limit_and_no_sooner(manager, start, clock):
    result = start(lambda: (Path("ready").touch(), spin()))

    clock.advance(29.999)
    assert states(manager) == ["running"]
    clock.advance(0.002)

    assert isinstance(result.exception(20), TimeLimitExceeded)
    everything_comes_back(manager)
    assert manager.recent_calls()[0].run_s == pytest.approx(30.001)


def test_a_call_that_swallows_its_interrupt_gets_another_after_a_quarter_of_a_second(manager, start, clock):
    def work():
        with contextlib.suppress(BaseException):
            Path("ready").touch()
            spin()
        try:
            Path("swallowed").touch()
            spin()
        finally:
            Path("interrupted again").touch()

    result = start(work)
    clock.advance(30.001)
    eventually(Path("swallowed").exists)
    clock.advance(0.251)

    assert isinstance(result.exception(20), TimeLimitExceeded)
    everything_comes_back(manager)
    assert Path("interrupted again").exists()


def test_a_thread_that_cannot_be_stopped_keeps_its_slot_and_a_worker_is_killed_in_half_a_second(
    manager, start, clock, runner
):
    result = start(block_in_c, memory_mb=77)

    clock.advance(30.001 if runner == "thread" else 30.501)

    assert isinstance(result.exception(20), TimeLimitExceeded)
    if runner == "thread":
        assert states(manager) == ["overdue"]
        assert manager.get_statistics()["total_memory_used_mb"] == 77
        unblock()
    everything_comes_back(manager)


@pytest.mark.fake_gpu
def test_a_call_is_stopped_by_the_first_reading_over_its_memory_limit(manager, decorate, clock):
    @decorate(memory_mb=100)
    def grow_in_steps():
        held = []
        for _ in range(10):
            held.append(fill(60))
            wait_for_watchdogs()

    clock.stop()
    with pytest.raises(MemoryLimitExceeded):
        grow_in_steps()

    everything_comes_back(manager)
    assert 100 < manager.recent_calls()[0].peak_memory_mb < 150


def test_the_record_says_where_the_function_was(manager, decorate, clock):
    with clock.skipping(0.2, once=Path("ready").exists), pytest.raises(TimeLimitExceeded):
        decorate(block_in_c, time_limit=0.2)()
    unblock()

    (record,) = manager.recent_calls()
    blocking_line = inspect.getsource(block_in_c).splitlines()[-1]
    assert record.traceback.splitlines()[-1].strip() == blocking_line.strip()
    assert "threading.py" not in record.traceback


@pytest.mark.parametrize("pause", [0, 0.01])
def test_an_endless_stream_is_stopped_after_its_items(manager, decorate, clock, pause):
    @decorate(time_limit=0.4, memory_mb=100)
    def count():
        number = 0
        while True:
            yield (number := number + 1)
            time.sleep(pause)

    received = []
    with clock.skipping(0.4, once=lambda: len(received) > 20), pytest.raises(TimeLimitExceeded):
        received.extend(count())

    assert len(received) > 20 and received == list(range(1, len(received) + 1))
    everything_comes_back(manager)
    assert outcomes(manager) == ["time_limit"]


def test_an_abandoned_stream_is_freed_at_its_limit(manager, decorate, clock):
    @decorate(time_limit=0.3)
    def tick():
        try:
            while True:
                yield time.sleep(0.01)
        finally:
            Path("closed").touch()

    clock.stop()
    stream = tick()
    next(stream)
    clock.advance(0.301)
    everything_comes_back(manager)

    assert Path("closed").exists()
    with pytest.raises(TimeLimitExceeded):
        list(stream)
    assert outcomes(manager) == ["time_limit"]


@pytest.mark.fake_gpu
def test_a_growing_allocation_is_stopped_and_the_next_call_works(manager, decorate):
    @decorate(memory_mb=100, name="generate")
    def generate(megabytes):
        grow(megabytes)

    for _ in range(2):
        with pytest.raises(MemoryLimitExceeded, match=r"generate went over its 100 MB .* memory_mb="):
            generate(2000)
        everything_comes_back(manager)
    generate(40)

    assert outcomes(manager) == ["memory_limit", "memory_limit", "ok"]
    assert 100 < manager.recent_calls()[1].peak_memory_mb < 1000


@pytest.mark.fake_gpu
def test_a_growing_stream_is_stopped(manager, decorate):
    @decorate(memory_mb=64)
    def hoard():
        held = []
        for _ in range(200):
            held.append(fill(8))
            yield len(held)

    with pytest.raises(MemoryLimitExceeded):
        list(hoard())
    everything_comes_back(manager)


@pytest.mark.fake_gpu
def test_one_large_result_over_the_limit_is_not_returned(manager, decorate):
    with pytest.raises(MemoryLimitExceeded):
        decorate(lambda: fill(120), memory_mb=50)()


@pytest.mark.fake_gpu
def test_weights_loaded_earlier_are_not_the_calls_memory(manager, decorate):
    weights = fill(300)

    @decorate(memory_mb=100)
    def use():
        work = fill(50)
        wait_for_watchdogs()
        return weights.count(b"x") + len(work)

    assert use() == 350 * 2**20
    assert manager.recent_calls()[0].peak_memory_mb == pytest.approx(50, abs=10)


@pytest.mark.fake_gpu
def test_equal_calls_measure_alike_though_malloc_keeps_freed_pages(manager, decorate):
    @decorate()
    def small_pieces():
        held = [b"x" * 50_000 for _ in range(3000)]
        wait_for_watchdogs()
        return bytearray(len(held) * 20)  # Allocated last, so that it pins the top of the heap.

    kept = [small_pieces() for _ in range(3)]

    assert len(kept) == 3
    assert [record.peak_memory_mb for record in manager.recent_calls()] == [pytest.approx(143, abs=40)] * 3


@pytest.mark.fake_gpu
def test_a_call_is_charged_for_pages_that_the_result_of_the_last_one_freed(manager, decorate):
    @decorate()
    def small_pieces():
        held = [b"x" * 50_000 for _ in range(1100)]
        wait_for_watchdogs()
        return held

    kept = [small_pieces()[-1] for _ in range(3)]  # The last piece pins the top of the heap.

    assert len(kept) == 3
    assert [record.peak_memory_mb for record in manager.recent_calls()] == [pytest.approx(52, abs=10)] * 3


def test_helper_threads_see_that_the_call_was_stopped(start, clock):
    def with_helper(gpu_context):
        def helper():
            eventually(lambda: gpu_context.cancelled)
            Path("noticed").touch()

        thread = threading.Thread(target=helper)
        thread.start()
        try:
            Path("ready").touch()
            spin()
        finally:
            thread.join()

    result = start(with_helper)
    clock.advance(30.001)

    assert isinstance(result.exception(20), TimeLimitExceeded)
    eventually(Path("noticed").exists)


def test_no_limit_can_be_asked_for(manager, decorate, runner):
    remaining_s = decorate(lambda gpu_context: gpu_context.remaining_time, time_limit=math.inf)()

    assert 80 < remaining_s < 90 if runner == "zerogpu" else remaining_s == math.inf  # Its reservation.
    assert manager._engine.history.store().latest_calls(1)[0].time_limit_s is None


@pytest.mark.fake_gpu
def test_the_visitor_is_told_why_and_the_log_names_the_option(manager, decorate, launch, caplog):
    with gr.Blocks() as demo:
        gr.Button().click(decorate(spin, time_limit=0.2), api_name="slow")
        gr.Button().click(decorate(lambda: grow(), memory_mb=64), api_name="large")
    client = Client(launch(demo), verbose=False)

    with pytest.raises(
        AppError, match=r"^This request ran past its 0.2 s time limit and was stopped. \(call \w{8}\)$"
    ):
        client.predict(api_name="/slow")
    with pytest.raises(
        AppError, match=r"^This request went over its 64 MB memory limit and was stopped. \(call \w{8}\)$"
    ):
        client.predict(api_name="/large")

    assert "time_limit=" in caplog.text and "memory_mb=" in caplog.text
    assert [record.source for record in manager.recent_calls()] == ["api", "api"]
