import asyncio
import time
import weakref

import pytest
from support.waiting import eventually

from gpu_dash import TimeLimitExceeded, zerogpu_decorator
from gpu_dash.runners import container, guard, watchdog


def test_a_steady_call_is_checked_less_often_but_a_new_call_or_a_near_cap_ends_that(manager, monkeypatch):
    monkeypatch.setattr(watchdog, "DOZE_S", 60)
    monkeypatch.setattr(guard, "_STEADY_AFTER_S", 0)
    monkeypatch.setattr(container, "wake", lambda: None)
    ticks = []

    def tick(now):
        ticks.append(now)
        return 60

    def ticks_during(**limits):
        ticks.clear()
        zerogpu_decorator(time.sleep, **limits)(0.5)
        return len(ticks)

    watchdog.watch(tick)
    try:
        assert 1 <= ticks_during() <= 4 < ticks_during(memory_mb=30)
        ticks_during()
        with pytest.raises(TimeLimitExceeded):
            zerogpu_decorator(time.sleep, time_limit=0.1)(1)
    finally:
        watchdog.unwatch(tick)
        monkeypatch.undo()
        watchdog.watch(tick)  # It wakes the watchdog from its long doze.
        watchdog.unwatch(tick)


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
