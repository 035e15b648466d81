"""A call that will not end, and a runner that fails, must not hold up the app."""

import asyncio
import contextlib
import dataclasses
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.stats import running_calls
from support.waiting import eventually, everything_comes_back, outcomes
from support.work import block_in_c, grow, unblock

from gpu_dash import MemoryLimitExceeded, ResourcesUnavailable, TimeLimitExceeded, zerogpu_decorator
from gpu_dash.limits import guard, stuck_calls, torch_state


@pytest.fixture
def one_slot(manager):
    """Leave one slot, which no call waits for. Give an event that is set when the test ends."""
    manager.update_settings(max_concurrent=1, max_wait_s=0)
    done = threading.Event()
    yield done
    done.set()
    everything_comes_back(manager)


def slot_is_free():
    with contextlib.suppress(ResourcesUnavailable):
        return zerogpu_decorator(len)("free") == 4


def overrun(clock, function, **options):
    """Start `function` and take it past its time limit. The clock stays stopped."""
    clock.stop()
    with ThreadPoolExecutor(1) as caller:
        result = caller.submit(zerogpu_decorator(function, time_limit=10, **options))
        eventually(Path("ready").exists)
        clock.advance(10.001)
    assert isinstance(result.exception(), TimeLimitExceeded)
    Path("ready").unlink()


def sit_out_the_wait(clock):
    """A stopped call is first given a second to end, and must then be idle for three."""
    clock.advance(1.001)
    clock.advance(2.9)
    assert not slot_is_free()
    clock.advance(0.101)
    eventually(slot_is_free)


@pytest.fixture
def block(one_slot):
    """A function that no interrupt can stop before the test ends."""
    yield block_in_c
    unblock()


def test_a_call_that_only_waits_gives_back_its_slot_and_keeps_its_memory(manager, clock, block):
    for _ in range(2):
        overrun(clock, block, memory_mb=77)
        sit_out_the_wait(clock)

    assert manager.get_statistics()["total_memory_used_mb"] == 2 * 77
    assert manager._engine.verdict().word != "failing"
    assert running_calls(manager).count("stuck slot given back") == 2


def test_a_stuck_call_does_not_take_the_memory_limit_from_later_ones(manager, clock, block):
    overrun(clock, block)
    sit_out_the_wait(clock)
    eventually(lambda: slot_is_free() and not manager.recent_calls()[0].memory_shared)

    with pytest.raises(MemoryLimitExceeded):
        zerogpu_decorator(grow, memory_mb=64)()


def test_a_call_that_still_computes_keeps_its_slot_for_longer(one_slot, clock, monkeypatch):
    cpu_s = [0.0]

    def never_stop():
        while not one_slot.is_set():
            with contextlib.suppress(BaseException):
                if not cpu_s[0]:
                    Path("ready").touch()
                while not one_slot.is_set():
                    cpu_s[0] = time.thread_time()

    overrun(clock, never_stop)
    for _ in range(4):
        eventually(lambda enough=cpu_s[0] + 0.2: cpu_s[0] > enough)
        clock.advance(0)
        clock.advance(2)
    assert not slot_is_free()

    # A jump to the real limit would look like a long time with no CPU used.
    monkeypatch.setattr(stuck_calls, "COMPUTING_S", 7)
    eventually(slot_is_free)


def test_a_coroutine_that_ignores_its_stop_gives_back_its_slot(manager, one_slot, clock):
    async def deaf():
        asyncio.get_running_loop().call_soon(Path("ready").touch)
        while not one_slot.is_set():
            with contextlib.suppress(BaseException):
                await asyncio.sleep(60)

    async def main():
        with clock.skipping(0.05, once=Path("ready").exists), pytest.raises(TimeLimitExceeded):
            await zerogpu_decorator(deaf, time_limit=0.05)()
        assert not await asyncio.to_thread(slot_is_free)
        await asyncio.to_thread(eventually, lambda: clock.advance(1) or slot_is_free())
        one_slot.set()

    asyncio.run(main())


@pytest.mark.parametrize(
    "broken", [(torch_state, "enter_modes"), (guard.Guard, "__init__"), (guard.Guard, "record_error")]
)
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
