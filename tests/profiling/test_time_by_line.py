"""Which line took a call's time, on every runner."""

import asyncio
import gc
import os
import re
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context

import pytest
from support.clock import CLOCK
from support.profiles import current_profiler, explained, rounded_phases, seconds_by_source, spend
from support.stats import draw, words
from support.waiting import eventually
from support.work import block_in_c

from gpu_dash import TimeLimitExceeded, zerogpu_decorator
from gpu_dash.core import failures
from gpu_dash.core.profile import Profile
from gpu_dash.insights.explain.lines import flame_graph
from gpu_dash.profiling import sampler, stacks, switch_interval, threads, timeline
from gpu_dash.runners.workers import shared_status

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
@pytest.mark.parametrize(
    ("end", "cause"),
    [(signal.SIGKILL, "killed"), (signal.SIGSEGV, "segfault"), (signal.SIGABRT, "aborted"), (0, "exited")],
)
def test_a_worker_that_dies_leaves_its_samples_its_output_and_how_it_died(manager, end, cause):
    @zerogpu_decorator(isolate=True)
    def work(gpu_context):
        import faulthandler

        faulthandler.disable()
        with gpu_context.phase("doomed"):
            spend(2)
            print("last words")
            signal.raise_signal(end) if end else os._exit(3)

    with pytest.raises(Exception, match=r"aborted|worker"):
        work()
    found = explained(manager)

    assert (found.call.outcome, found.call.cause) == ("worker_died", cause)
    assert (seconds_by_source(found), rounded_phases(found)) == ({"spend(2)": 2}, {"doomed": 2})
    assert found.output == "last words\n"


@everywhere
def test_a_call_that_is_stopped_keeps_its_samples_up_to_the_limit(decorate, manager):
    @decorate(time_limit=5)
    def work():
        spend(4)
        CLOCK.jump(1.5)
        while True:
            pass

    with pytest.raises(TimeLimitExceeded):
        work()
    eventually(lambda: not manager._engine.calls())
    found = explained(manager)
    assert seconds_by_source(found)["spend(4)"] >= 4
    assert sum(line.seconds for line in found.lines) <= found.call.run_s + 0.001


def test_the_time_that_a_worker_takes_to_be_killed_is_not_in_the_shares(manager):
    @zerogpu_decorator(isolate=True, time_limit=5)
    def work():
        spend(4.9)
        block_in_c()

    def stopped_s():
        return Profile.from_json(manager._engine.calls()[0].status.profile()).stopped_s

    with ThreadPoolExecutor(1) as caller:
        running = caller.submit(work)
        try:
            eventually(lambda: os.path.exists("ready"))
            CLOCK.jump(0.15)
            eventually(stopped_s)
        finally:
            CLOCK.jump(5)
            CLOCK.resume()
        assert isinstance(running.exception(), TimeLimitExceeded)
    found = explained(manager)

    assert found.call.run_s > 10 and found.profiled_s == pytest.approx(5.05)
    assert re.search(r"spend\(4.9\).*? 9\d %", words(draw(manager, f"call={found.call.id}")["page"]))
    assert "s to stop" in found.notes[1] and "have none" not in " ".join(found.notes)


def test_a_helpers_error_that_is_recorded_after_the_run_adds_no_time(manager, monkeypatch):
    class Streamer:
        put = end = lambda *_: None

    def slowly(*args, describe=failures.from_exception):
        CLOCK.jump(0.1)
        return describe(*args)

    @zerogpu_decorator
    def work():
        (thread := threading.Thread(target=lambda streamer: 1 / 0, args=(Streamer(),))).start()
        thread.join()
        spend(1)

    monkeypatch.setattr(failures, "from_exception", slowly)
    with pytest.raises(ZeroDivisionError):
        work()
    found = explained(manager)
    assert sum(line.seconds for line in found.lines) == pytest.approx(found.call.run_s, abs=0.001)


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


@everywhere
def test_the_apps_phases_are_exact_and_may_nest_and_repeat(decorate, manager):
    @decorate
    def work(gpu_context):
        for _ in range(2):
            with gpu_context.phase("outer"), gpu_context.phase("outer"):
                CLOCK.jump(1)
                with suppress(ValueError), gpu_context.phase("inner"):
                    CLOCK.jump(0.25)
                    raise ValueError
            CLOCK.jump(5)

    work()
    found = explained(manager)
    assert found.phases == pytest.approx({"outer": 2.5, "inner": 0.5})
    assert found.profile.phases["inner"].spans == [(1, 1.25), (7.25, 7.5)]


@everywhere
def test_with_profile_off_nothing_is_sampled_or_captured(decorate, manager):
    @decorate
    def work(gpu_context):
        with gpu_context.phase("part"):
            print("hello")
            CLOCK.jump(1)
        return current_profiler() is None

    assert not work()
    manager.update_settings(profile=False)  # A warm worker must follow it too.
    assert work()
    found = explained(manager)
    assert (found.profile, found.output) == (None, None) and "profile was off" in found.why_no_lines


@everywhere
@pytest.mark.parametrize(
    "broken",
    [
        (threads.CallThreads, "working_stacks"),
        (threads.CallThreads, "current_stack"),
        (stacks.StackTable, "find"),
        (timeline, "add_phase_time"),
        (Profile, "to_json"),
        (shared_status.Status, "share_output"),
        (shared_status.SharedStatus, "share_output"),
    ],
    ids=lambda broken: f"{broken[0].__name__}.{broken[1]}",
)
def test_a_fault_in_the_profiler_never_fails_the_call_or_the_history(decorate, manager, monkeypatch, broken):
    monkeypatch.setattr(*broken, lambda *args, **kwargs: 1 / 0)

    @decorate
    def work(gpu_context):
        profiler = current_profiler()
        with gpu_context.phase("part"):
            CLOCK.jump(1)
            eventually(lambda: profiler._is_over or (profiler._profile and profiler._profile.samples))
            print("hello")
        (helper := threading.Thread(target=int)).start()
        helper.join()
        return 7

    assert (work(), work()) == (7, 7)
    assert len(manager._engine.history.store().latest_calls(5)) == 2
    assert manager._engine.history.local.problem is None


def test_sampling_keeps_none_of_a_calls_memory_alive(manager):
    class Tensor:
        pass

    @zerogpu_decorator
    def work():
        tensor = Tensor()
        (helper := threading.Thread(target=lambda held: spend(1), args=(tensor,))).start()
        helper.join()
        spend(1)
        return weakref.ref(tensor)

    gc.disable()
    try:
        reference = work()
        eventually(lambda: reference() is None)
    finally:
        gc.enable()


def test_the_switch_interval_is_short_only_while_python_code_keeps_the_sampler_waiting(manager, monkeypatch):
    monkeypatch.setattr(sampler._sampler, "calls", set())  # An earlier test may have left a call running.

    @zerogpu_decorator
    def work(then):
        CLOCK.jump(1)
        while sys.getswitchinterval() > 0.001:
            pass
        then()

    switch_interval.restore()
    usual_s = sys.getswitchinterval()
    try:
        work(int)
        eventually(lambda: sys.getswitchinterval() == usual_s)
        work(lambda: sys.setswitchinterval(0.02))
        eventually(lambda: sys.getswitchinterval() == pytest.approx(0.02))
    finally:
        sys.setswitchinterval(usual_s)


def test_the_largest_profile_fits_in_a_workers_shared_memory():
    profile = Profile()
    table, curve = stacks.StackTable(profile), timeline.MemoryCurve(profile)
    for number in range(3000):
        names = {}
        source = f"def {'é' * 200}{number}(depth, then):\n" + "\n" * number
        source += f"    return {'é' * 200}{number}(depth - 1, then) if depth else then()"
        exec(compile(source, f"/app/{'é' * 300}{number % 7}.py", "exec"), names)
        frames = names[f"{'é' * 200}{number}"](
            number % 40, lambda: [*threads.thread_stacks.outwards_from(sys._getframe())]
        )
        table.find(stacks.sites_of(frames[-2::-1][-45:-1]))
        timeline.add_phase_time(profile, f"{'é' * 55}{number % 100}", number, number + 0.123456, False)
        curve.add(number * 1.234, number % 17 * 1000.123, 0)

    status = shared_status.own_table().take()
    status.share_profile(profile)
    shared_status.own_table().give_back(status)
    assert Profile.from_json(status.profile()) == profile
    assert len(profile.phases) == timeline.MAX_PHASES and max(mb for _, mb in profile.curve) == 16_002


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


def test_the_curve_does_not_fall_before_the_memory_was_seen_to_be_freed():
    curve = timeline.MemoryCurve(profile := Profile())
    for at_s, used_mb in [(0.1, 300), (0.2, 100), (0.3, 100), (0.4, 200), (0.5, 0), (0.5, 0), (0.5, 0)]:
        curve.add(at_s, used_mb, 300)
    assert profile.curve == [(0.1, 300), (0.2, 300), (0.3, 100), (0.4, 200), (0.5, 200)]
