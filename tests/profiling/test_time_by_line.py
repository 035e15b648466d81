"""Which line took a call's time, on every runner."""

import asyncio
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

import pytest
from support.clock import CLOCK
from support.profiles import current_profiler, explained, rounded_phases, seconds_by_source, spend
from support.stats import draw, words
from support.waiting import eventually

from gpu_dash import zerogpu_decorator
from gpu_dash.insights.explain.lines import flame_graph
from gpu_dash.profiling import sampler

everywhere = pytest.mark.everywhere


def inner():
    spend(3)


@everywhere
def test_each_line_gets_its_seconds_and_its_library_call(decorate, manager):
    @decorate
    def work():
        spend(1)
        inner()
        spend(2)

    work()
    found = explained(manager)

    assert seconds_by_source(found) == {"spend(3)": 3, "spend(2)": 2, "spend(1)": 1}
    slowest = found.lines[0]
    assert (slowest.frame.file, slowest.frame.line) == (__file__, inner.__code__.co_firstlineno + 1)
    assert slowest.library_call == "support: spend"
    assert sum(line.seconds for line in found.lines) == pytest.approx(found.call.run_s, abs=0.001)
    (caller,) = (
        box for frame, box in flame_graph([found.profile]).children.items() if frame.source == "inner()"
    )
    assert [frame.source for frame in caller.children] == ["spend(3)"]


@everywhere
def test_a_stream_and_an_async_function_are_sampled(decorate, manager):
    @decorate
    def stream():
        spend(1)
        yield 1
        spend(2)

    @decorate
    async def awaiting():
        spend(1)
        profiler, elsewhere = current_profiler(), threading.Event()
        await asyncio.to_thread(lambda: (spend(2, profiler), elsewhere.set()))

    assert list(stream()) == [1]
    assert seconds_by_source(explained(manager)) == {"spend(2)": 2, "spend(1)": 1}
    asyncio.run(awaiting())
    awaited = "await asyncio.to_thread(lambda: (spend(2, profiler), elsewhere.set()))"
    assert seconds_by_source(explained(manager)) == {awaited: 2, "spend(1)": 1}


@everywhere
def test_a_suspended_coroutine_is_on_the_line_of_its_await(decorate, manager):
    @decorate
    async def waits():
        profiler, loop = current_profiler(), asyncio.get_running_loop()
        done = loop.create_future()

        def let_time_pass():
            eventually(lambda: done._callbacks)
            spend(2, profiler)
            loop.call_soon_threadsafe(done.set_result, None)

        threading.Thread(target=let_time_pass, name="gpu-dash-not-a-helper").start()
        await done

    asyncio.run(waits())
    assert seconds_by_source(explained(manager)) == {"await done": 2}


def test_a_paused_stream_is_on_the_line_of_its_yield(manager):
    @zerogpu_decorator
    def stream():
        yield current_profiler()

    for profiler in stream():
        spend(2, profiler)
    assert seconds_by_source(explained(manager)) == {"yield current_profiler()": 2}


def test_an_async_fallback_is_on_the_line_of_its_await(manager):
    async def on_the_cpu():
        await asyncio.wrap_future(pool.submit(spend, 2, current_profiler()))

    manager.update_settings(max_concurrent=1, max_waiting=0)
    subclass = type("NotFollowed", (ThreadPoolExecutor,), {})
    with subclass(1) as pool, manager.acquire_resources(memory_required=0):
        Context().run(zerogpu_decorator(lambda: None, fallback=on_the_cpu))
        found = explained(manager)
    assert found.call.fallback_reason == "busy" and found.lines[0].frame.name.endswith("on_the_cpu")


def test_a_with_block_is_sampled(manager):
    with manager.acquire_resources(memory_required=0):
        spend(2)
    assert seconds_by_source(explained(manager)) == {"spend(2)": 2}


@everywhere
def test_a_helper_thread_gets_the_time_that_its_call_waits_for_it(decorate, manager):
    @decorate
    def work():
        own_code = threading.Thread(target=inner)
        own_code.start()
        own_code.join()
        library_code = threading.Thread(target=spend, args=(2,))
        library_code.start()
        library_code.join()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(spend, 1).result()

    work()
    expected = {"spend(3)": 3, "library_code.start()": 2, "pool.submit(spend, 1).result()": 1}
    assert seconds_by_source(explained(manager)) == expected


def test_threads_on_one_line_do_not_give_it_more_time_than_the_call_took(manager):
    @zerogpu_decorator
    def work():
        profiler, gate = current_profiler(), threading.Lock()
        gate.acquire()
        helpers = [threading.Thread(target=lambda: (gate.acquire(), gate.release())) for _ in range(4)]
        for helper in helpers:
            helper.start()
        eventually(lambda: len(profiler.threads.helpers) == 4)
        spend(2, threads=5)
        gate.release()

    work()
    found = explained(manager)
    assert [*seconds_by_source(found).values()] == [2, 2]
    assert "Several threads worked at once" in " ".join(found.notes)


def test_overlapping_calls_get_only_their_own_lines(manager):
    gate = threading.Lock()
    gate.acquire()
    waiting = zerogpu_decorator(lambda: gate.acquire(), name="waiting")
    with ThreadPoolExecutor(1) as caller:
        caller.submit(waiting)
        eventually(lambda: manager.get_statistics()["calls"])
        zerogpu_decorator(inner)()
        found = explained(manager)
        gate.release()
    assert {line.frame.name for line in found.lines} == {"inner"}


@everywhere
def test_a_running_call_shows_its_line_to_maintainers_only(decorate, manager):
    @decorate
    def work():
        spend(1)
        while not os.path.exists("go"): os.sched_yield()  # fmt: skip  # noqa: E701

    with ThreadPoolExecutor(1) as caller:
        running = caller.submit(work)
        try:
            eventually(lambda: 'while not os.path.exists("go")' in words(draw(manager)["running"]))
            assert "test_time_by_line.py" not in draw(manager, token="")["running"]
        finally:
            open("go", "w").close()
        running.result()


def test_a_collection_at_the_end_of_a_call_gets_its_time_though_the_sampler_had_no_turn(manager, monkeypatch):
    stalled = sampler._Sampler()  # Its thread never starts, as if the call kept the GIL from it.
    stalled.awake.set()
    monkeypatch.setattr(sampler, "_sampler", stalled)

    @zerogpu_decorator
    def work():
        CLOCK.jump(2)
        vars(stalled).update(stalled_at=0) or gc.collect(0)

    work()
    assert rounded_phases(explained(manager)) == {"freeing memory": 2}
