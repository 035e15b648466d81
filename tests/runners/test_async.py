import asyncio
import contextlib
import gc
import time
from pathlib import Path

import gradio as gr
import pytest
from support.waiting import eventually, everything_comes_back, outcomes, states
from support.work import fill, spin

from gpu_dash import (
    CallCancelled,
    GPUResourceManager,
    MemoryLimitExceeded,
    ResourcesUnavailable,
    Settings,
    TimeLimitExceeded,
    current_context,
    zerogpu_decorator,
)
from gpu_dash.runners.workers import async_bridge, parent

everywhere = pytest.mark.everywhere


async def wait():
    await asyncio.sleep(60)


async def compute():
    spin()


async def swallow_the_first_cancellation():
    with contextlib.suppress(BaseException):
        await wait()
    await wait()


@everywhere
@pytest.mark.parametrize("work", [wait, compute, swallow_the_first_cancellation])
def test_a_coroutine_is_stopped_at_its_limit_and_its_loop_lives_on(
    manager, decorate, clock, monkeypatch, work
):
    assert async_bridge._CANCEL_AGAIN_S < parent.KILL_AFTER_S / 2
    monkeypatch.setattr(parent, "KILL_AFTER_S", 20)  # However slow the machine, the worker gets to clean up.

    @decorate(time_limit=0.2)
    async def generate(overrun, gpu_context):
        assert current_context() is gpu_context
        try:
            Path("ready").touch()
            return await work() if overrun else "done"
        finally:
            Path("cleaned").touch()

    async def main():
        with clock.skipping(0.2, once=Path("ready").exists), pytest.raises(TimeLimitExceeded):
            await generate(True)
        await asyncio.to_thread(eventually, Path("cleaned").exists)
        with clock.stopped():
            return await generate(False)

    assert asyncio.run(main()) == "done"
    assert outcomes(manager) == ["time_limit", "ok"]
    everything_comes_back(manager)


@everywhere
@pytest.mark.fake_gpu
def test_an_async_stream_runs_in_one_task_and_is_stopped_after_its_items(manager, decorate):
    @decorate(memory_mb=64)
    async def hoard():
        held = []
        for _ in range(200):
            held.append(fill(8))
            yield await asyncio.sleep(0.005, id(asyncio.current_task()))

    async def main(tasks):
        with pytest.raises(MemoryLimitExceeded):
            async for task in hoard():
                tasks.append(task)
        return tasks

    tasks = asyncio.run(main([]))
    assert len(tasks) > 2 and len(set(tasks)) == 1
    everything_comes_back(manager)


@everywhere
def test_closing_an_async_stream_or_cancelling_a_task_cancels_the_call(manager, decorate):
    @decorate()
    async def ticks():
        try:
            while True:
                yield await asyncio.sleep(0.01)
        finally:
            await asyncio.sleep(0)
            Path("closed").touch()

    async def main():
        stream = ticks()
        await anext(stream)
        await stream.aclose()
        await asyncio.to_thread(eventually, Path("closed").exists)
        task = asyncio.create_task(decorate(wait)())
        await asyncio.to_thread(eventually, lambda: states(manager) == ["running"])
        task.cancel()
        await asyncio.to_thread(everything_comes_back, manager)
        return task.cancelled()

    assert asyncio.run(main())
    assert outcomes(manager) == ["cancelled", "cancelled"]


@everywhere
def test_errors_and_nested_calls(manager, decorate, runner):
    inner = decorate(asyncio.sleep)

    @decorate()
    async def outer():
        raise KeyError(await inner(0, "key"))

    with pytest.raises(gr.Error if runner == "zerogpu" else KeyError):
        asyncio.run(outer())

    (record,) = manager.recent_calls()
    assert (record.outcome, record.error_type, record.error) == ("error", "KeyError", "'key'")


def test_it_is_awaited_on_its_callers_loop_and_waits_for_a_slot_without_blocking_it():
    manager = GPUResourceManager(False, settings=Settings(max_concurrent=1, max_waiting=1))

    async def main():
        gate = asyncio.Event()
        enter = zerogpu_decorator(gate.wait, manager=manager)
        tasks = [asyncio.create_task(enter()) for _ in range(2)]
        await asyncio.to_thread(eventually, lambda: states(manager) == ["running", "waiting"])
        with pytest.raises(ResourcesUnavailable):
            await enter()
        gate.set()
        return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == [True, True]
    everything_comes_back(manager)


def test_the_record_says_what_a_stopped_coroutine_was_awaiting(manager, clock):
    async def announce_and_wait():
        asyncio.get_running_loop().call_soon(Path("ready").touch)
        await wait()

    with clock.skipping(0.05, once=Path("ready").exists), pytest.raises(TimeLimitExceeded):
        asyncio.run(zerogpu_decorator(announce_and_wait, time_limit=0.05)())

    assert "await asyncio.sleep(60)" in manager.recent_calls()[0].traceback


def test_other_tasks_on_the_loop_are_never_interrupted(manager):
    async def bystander():
        until = time.monotonic() + 0.5
        while time.monotonic() < until:
            pass
        return "unharmed"

    async def main():
        return await asyncio.gather(
            zerogpu_decorator(wait, time_limit=0.1)(), later(bystander), return_exceptions=True
        )

    async def later(function):
        await asyncio.sleep(0.02)
        return await function()

    stopped, result = asyncio.run(main())
    assert isinstance(stopped, TimeLimitExceeded) and result == "unharmed"


def test_the_manager_can_cancel_a_coroutine(manager):
    async def main():
        task = asyncio.create_task(zerogpu_decorator(wait)())
        await asyncio.to_thread(eventually, lambda: states(manager) == ["running"])
        await asyncio.to_thread(manager.cleanup_all)
        await task

    with pytest.raises(CallCancelled):
        asyncio.run(main())
    everything_comes_back(manager)


def test_a_loop_that_is_closed_under_a_stream_leaks_no_slot(manager):
    @zerogpu_decorator
    async def ticks():
        while True:
            yield

    loop, stream = asyncio.new_event_loop(), ticks()
    loop.run_until_complete(anext(stream))
    loop.close()

    everything_comes_back(manager)
    assert outcomes(manager) == ["cancelled"]
    del stream
    gc.collect()


def test_a_closed_stream_gets_a_moment_to_finish_its_clean_up(manager):
    @zerogpu_decorator
    async def ticks():
        try:
            yield
        finally:
            await asyncio.sleep(0.05)
            Path("closed").touch()

    async def main():
        async with contextlib.aclosing(ticks()) as stream:
            await anext(stream)
        await asyncio.to_thread(everything_comes_back, manager)

    asyncio.run(main())
    assert Path("closed").exists()


@everywhere
def test_an_object_whose_call_method_is_async_is_limited_too(decorate):
    class Model:
        async def __call__(self):
            await wait()

    with pytest.raises(TimeLimitExceeded):
        asyncio.run(decorate(Model(), time_limit=0.1)())


def test_ctrl_c_inside_a_coroutine_reaches_its_caller_and_counts_as_cancelled(manager):
    async def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        asyncio.run(zerogpu_decorator(interrupted)())

    assert outcomes(manager) == ["cancelled"]
    everything_comes_back(manager)
