import contextlib
import gc
import json
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.waiting import eventually, everything_comes_back, outcomes, states
from support.work import grow, spin

from gpu_dash import (
    CallCancelled,
    GPUResourceManager,
    MemoryLimitExceeded,
    ResourcesUnavailable,
    Settings,
    SettingsError,
    TimeLimitExceeded,
    current_context,
    get_gpu_manager,
    zerogpu_decorator,
)


def on_cpu(auto_cleanup=True, **settings):
    return GPUResourceManager(False, auto_cleanup, settings=Settings(**settings))


def test_decorators_use_the_shared_manager_unless_given_another():
    own = on_cpu()
    zerogpu_decorator(len, name="shared")("")
    zerogpu_decorator(len, name="own", manager=own)("")

    assert [record.function for record in get_gpu_manager().recent_calls()] == ["shared"]
    assert [record.function for record in own.recent_calls()] == ["own"]


def test_recent_calls_are_newest_first(manager):
    for name in "abc":
        zerogpu_decorator(len, name=name)("")

    assert [record.function for record in manager.recent_calls(2)] == ["c", "b"]
    assert manager.recent_calls(0) == []


def test_statistics_describe_the_moment(manager):
    with manager.acquire_resources("high", 300):
        statistics = json.loads(json.dumps(manager.get_statistics()))

    assert statistics.pop("oldest_context_age_s") >= 0
    assert statistics.pop("calls")[0]["state"] == "running"
    assert statistics == {
        "gpu_enabled": False,
        "is_zerogpu": False,
        "active_contexts": 1,
        "waiting": 0,
        "total_memory_used_mb": 300,
        "total_requests": 1,
        "max_concurrent": 3,
        "active_priorities": ["high"],
        "dropped_records": 0,
    }
    assert manager.get_statistics()["oldest_context_age_s"] is None


def test_waiting_calls_run_by_priority_and_their_wait_is_not_their_time(clock):
    manager, order = GPUResourceManager(False, max_concurrent=1), []
    with ThreadPoolExecutor(3) as callers, manager.acquire_resources(memory_required=0):
        for count, priority in enumerate(["low", "normal", "high"], 1):
            callers.submit(
                zerogpu_decorator(order.append, priority=priority, time_limit=30, manager=manager), priority
            )
            eventually(lambda count=count: manager.get_statistics()["waiting"] == count)
        clock.advance(40)

    assert order == ["high", "normal", "low"]
    assert outcomes(manager) == ["ok"] * 4
    assert all(r.wait_s >= 40 for r in manager.recent_calls() if r.function != "acquire_resources")


@pytest.mark.parametrize(
    ("settings", "memory_mb", "message"),
    [
        ({"max_wait_s": 0.05}, 1, r"no room within 0.05 s. GPU_DASH_MAX_WAIT_S"),
        ({"max_waiting": 0}, 1, "too many calls are waiting"),
        ({}, 10**9, r"but the device has \d+ MB in all"),
    ],
)
def test_a_call_with_no_room_is_busy_and_says_why(settings, memory_mb, message):
    manager = on_cpu(max_concurrent=1, **settings)
    late = zerogpu_decorator(len, memory_mb=memory_mb, manager=manager)
    with ThreadPoolExecutor(1) as caller, manager.acquire_resources(memory_required=0):
        refusal = caller.submit(late, "")
        with pytest.raises(ResourcesUnavailable, match=message):
            refusal.result()

    assert outcomes(manager) == ["busy", "ok"]
    everything_comes_back(manager)


def test_cancel_stops_one_call_and_cleanup_all_the_rest():
    manager = on_cpu(max_concurrent=1)
    work = zerogpu_decorator(spin, manager=manager)
    with ThreadPoolExecutor(3) as callers:
        futures = [callers.submit(work) for _ in range(3)]
        eventually(lambda: states(manager) == ["running", "waiting", "waiting"])
        running = manager.get_statistics()["calls"][0]["id"]

        assert manager.cancel(running) and not manager.cancel(running) and not manager.cancel("unknown")
        eventually(lambda: states(manager) == ["running", "waiting"])
        manager.cleanup_all()

    assert all(isinstance(future.exception(), CallCancelled) for future in futures)
    assert outcomes(manager) == ["cancelled"] * 3
    everything_comes_back(manager)


def test_a_block_gets_a_context_and_gives_it_back(manager):
    with manager.acquire_resources("low", 128) as context:
        assert current_context() is context
        assert (manager.get_device_string(context), context.priority, context.memory_allocated) == (
            "cpu",
            "low",
            128,
        )

    assert current_context() is None
    assert outcomes(manager) == ["ok"]
    everything_comes_back(manager)


@pytest.mark.parametrize("error", [ValueError("mine"), StopIteration(), KeyboardInterrupt()])
def test_a_blocks_own_error_passes_through(manager, error):
    with pytest.raises(type(error)) as caught, manager.acquire_resources():
        raise error

    assert caught.value is error
    assert outcomes(manager) == ["error"]
    everything_comes_back(manager)


def test_a_block_that_outlasts_its_priority_is_interrupted():
    manager = on_cpu(low_time_limit_s=0.1)
    with (
        pytest.raises(TimeLimitExceeded, match="GPU_DASH_LOW_TIME_LIMIT_S"),
        manager.acquire_resources("low"),
    ):
        spin()
    with pytest.raises(TimeLimitExceeded), contextlib.ExitStack() as stack:
        stack.enter_context(manager.acquire_resources("low"))
        spin()

    everything_comes_back(manager)


def test_an_interrupt_that_is_still_pending_as_the_block_ends_cannot_skip_its_exit():
    class Slow:  # A C operator that releases the GIL, as torch's do. No check for interrupts follows it.
        __matmul__ = staticmethod(time.sleep)

    manager, slow = on_cpu(normal_time_limit_s=0.05), Slow()
    with pytest.raises(TimeLimitExceeded), manager.acquire_resources():
        _ = slow @ 0.2

    assert states(manager) == []


def test_a_block_over_its_memory_is_interrupted(manager):
    with (
        pytest.raises(MemoryLimitExceeded, match="memory_required"),
        manager.acquire_resources(memory_required=64),
    ):
        grow()


def test_without_auto_cleanup_a_block_has_no_time_limit(clock):
    manager = on_cpu(auto_cleanup=False, normal_time_limit_s=0.02)
    with manager.acquire_resources():
        clock.advance(1000)

    assert outcomes(manager) == ["ok"]


def test_a_block_in_a_generator_never_interrupts_the_code_that_has_its_thread_meanwhile():
    manager = on_cpu(normal_time_limit_s=0.05)

    def steps():
        with manager.acquire_resources() as context:
            yield context

    stream = steps()
    context = next(stream)
    eventually(lambda: context.cancelled)
    time.sleep(0.3)

    with pytest.raises(TimeLimitExceeded):
        next(stream)
    everything_comes_back(manager)


def test_a_block_can_insist_on_a_gpu(manager):
    with pytest.raises(ResourcesUnavailable, match="no GPU"), manager.acquire_resources(cpu_fallback=False):
        pytest.fail("it ran")


@pytest.mark.parametrize("bad", [{"priority": "top"}, {"memory_required": -1}, {"wait": "later"}])
def test_a_bad_argument_is_named(manager, bad):
    with pytest.raises(SettingsError, match=f"^{next(iter(bad))} must"):
        manager.acquire_resources(**bad)


def test_a_dropped_manager_leaves_no_thread():
    before = set(threading.enumerate())
    manager = on_cpu()
    with manager.acquire_resources():
        (writer,) = (t for t in set(threading.enumerate()) - before if t.name == "gpu-dash-history")

    engine = weakref.ref(manager._engine)

    def engine_is_freed():
        gc.collect()
        return engine() is None

    del manager
    eventually(engine_is_freed)
    # A collection can hold the GIL for seconds, so none may run while the thread saves and ends.
    eventually(lambda: not writer.is_alive())
