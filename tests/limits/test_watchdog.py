import asyncio
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.waiting import eventually, outcomes
from support.work import spin

from gpu_dash import TimeLimitExceeded, zerogpu_decorator
from gpu_dash.devices import host
from gpu_dash.limits import container_ram, memory_limits, watchdog


def test_a_steady_call_is_checked_less_often_but_a_new_call_or_a_near_cap_ends_that(manager, monkeypatch):
    monkeypatch.setattr(watchdog, "SLOW_TICK_S", 60)
    monkeypatch.setattr(memory_limits, "_STEADY_AFTER_S", 0)
    monkeypatch.setattr(container_ram, "wake", lambda: None)
    ticks = []

    def tick(now):
        ticks.append(now)
        return 60

    def ticks_during(**limits):
        ticks.clear()
        zerogpu_decorator(time.sleep, **limits)(0.5)
        return len(ticks)

    watchdog.meters.watch(tick)
    try:
        assert 1 <= ticks_during() <= 4 < ticks_during(memory_mb=30)
        ticks_during()
        with pytest.raises(TimeLimitExceeded):
            zerogpu_decorator(time.sleep, time_limit=0.1)(1)
    finally:
        watchdog.meters.unwatch(tick)
        monkeypatch.undo()
        for thread in (watchdog, watchdog.meters):  # This wakes each from its long sleep.
            thread.watch(tick)
            thread.unwatch(tick)


def test_a_meter_that_hangs_delays_no_deadline(manager, monkeypatch, clock):
    read, is_hanging, go_on = host.process_mb, threading.Event(), threading.Event()

    def hang():
        if threading.current_thread().name == "gpu-dash-meters":
            is_hanging.set()
            go_on.wait(60)
        return read()

    def work():
        monkeypatch.setattr(host, "process_mb", hang)
        spin()

    clock.stop()
    with ThreadPoolExecutor(1) as caller:
        try:
            result = caller.submit(zerogpu_decorator(work, time_limit=30))
            assert is_hanging.wait(20)
            clock.jump(30.001)
            assert isinstance(result.exception(20), TimeLimitExceeded)
        finally:
            go_on.set()
    eventually(lambda: not manager._engine.calls())
    assert outcomes(manager) == ["time_limit"]


@pytest.mark.parametrize("is_async", [False, True])
def test_the_watchdog_does_not_keep_a_result_into_the_next_call(manager, monkeypatch, is_async):
    checks = []
    monkeypatch.setattr(watchdog, "watch", checks.append)  # As when it is in the middle of a tick.

    async def make():
        return set()

    result = weakref.ref(
        asyncio.run(zerogpu_decorator(make)()) if is_async else zerogpu_decorator(lambda: set())()
    )

    assert checks
    eventually(lambda: result() is None, timeout=5)
