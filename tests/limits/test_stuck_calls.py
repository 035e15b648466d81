"""A call that will not end, and a runner that fails, must not hold up the app."""

import asyncio
import contextlib
import dataclasses
import threading
import time

import pytest
from support.stats import words
from support.waiting import eventually, everything_comes_back, outcomes
from support.work import grow

from gpu_dash import MemoryLimitExceeded, ResourcesUnavailable, TimeLimitExceeded, zerogpu_decorator
from gpu_dash.dashboard.panels import live
from gpu_dash.limits import guard, stuck_calls, torch_state


@pytest.fixture
def one_slot(manager, monkeypatch):
    monkeypatch.setattr(stuck_calls, "WAITING_S", 0.5)
    monkeypatch.setattr(guard, "_HURRY_S", 0.05)
    manager.update_settings(max_concurrent=1, max_wait_s=20)
    done = threading.Event()
    yield done
    done.set()
    everything_comes_back(manager)


def test_a_call_that_only_waits_gives_back_its_slot_and_keeps_its_memory(manager, one_slot):
    for _ in range(2):
        with pytest.raises(TimeLimitExceeded):
            zerogpu_decorator(one_slot.wait, time_limit=0.05, memory_mb=77)(60)

    assert zerogpu_decorator(len)("free") == 4
    assert manager.get_statistics()["total_memory_used_mb"] == 2 * 77
    assert manager._engine.verdict().word != "failing"
    eventually(
        lambda: words(live.panels(manager._engine, False, None)["live"]).count("stuck slot given back") == 2
    )


def test_a_stuck_call_does_not_take_the_memory_limit_from_later_ones(manager, one_slot):
    with pytest.raises(TimeLimitExceeded):
        zerogpu_decorator(one_slot.wait, time_limit=0.05)(60)
    eventually(lambda: zerogpu_decorator(len)("") == 0 and not manager.recent_calls()[0].memory_shared)

    with pytest.raises(MemoryLimitExceeded):
        zerogpu_decorator(grow, memory_mb=64)()


def test_a_call_that_still_computes_keeps_its_slot_for_longer(manager, one_slot, monkeypatch):
    def never_stop():
        while not one_slot.is_set():
            with contextlib.suppress(BaseException):
                while not one_slot.is_set():
                    pass

    manager.update_settings(max_wait_s=1.5)
    with pytest.raises(TimeLimitExceeded):
        zerogpu_decorator(never_stop, time_limit=0.05)()
    with pytest.raises(ResourcesUnavailable):
        zerogpu_decorator(len)("")

    monkeypatch.setattr(stuck_calls, "COMPUTING_S", 1)
    assert zerogpu_decorator(len)("") == 0


def test_a_coroutine_that_ignores_its_stop_gives_back_its_slot(manager, one_slot):
    async def deaf():
        while not one_slot.is_set():
            with contextlib.suppress(BaseException):
                await asyncio.sleep(60)

    async def main():
        with pytest.raises(TimeLimitExceeded):
            await zerogpu_decorator(deaf, time_limit=0.05)()
        assert await asyncio.to_thread(zerogpu_decorator(len), "") == 0
        one_slot.set()

    asyncio.run(main())


@pytest.mark.parametrize("broken", [(torch_state, "enter"), (guard.Guard, "__init__"), (guard.Guard, "note")])
def test_an_error_in_the_thread_runner_ends_the_call_with_a_record(manager, monkeypatch, broken):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(*broken, lambda *_: 1 / 0)
        zerogpu_decorator(int)("x")

    assert zerogpu_decorator(int)("1") == 1
    assert outcomes(manager) == ["error", "ok"]
    everything_comes_back(manager)


def test_an_error_in_the_async_runner_ends_the_call_with_a_record(manager, monkeypatch):
    monkeypatch.setattr(guard.Guard, "__init__", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        asyncio.run(zerogpu_decorator(asyncio.sleep)(0))

    assert outcomes(manager) == ["error"]
    everything_comes_back(manager)


def test_a_frozen_exception_passes_through_a_nested_call(manager):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    @zerogpu_decorator
    def inner():
        yield time.sleep(0)
        raise Frozen(7)

    with pytest.raises(Frozen):
        zerogpu_decorator(lambda: list(inner()))()
    assert manager.recent_calls()[0].error_type == "Frozen"
