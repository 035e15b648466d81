"""The profiler can be turned off, and never fails a call, keeps its memory or outgrows its room."""

import gc
import sys
import threading
import weakref

import pytest
from support.clock import CLOCK
from support.profiles import current_profiler, explained, spend
from support.waiting import eventually

from gpu_dash import zerogpu_decorator
from gpu_dash.core.profile import Profile
from gpu_dash.profiling import sampler, stacks, switch_interval, threads, timeline
from gpu_dash.runners.workers import shared_status

everywhere = pytest.mark.everywhere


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
