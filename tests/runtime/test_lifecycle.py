"""The states that a call goes through, on each path from its start to its release."""

import asyncio
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.machine import LARGE, SMALL
from support.waiting import eventually, everything_comes_back, outcomes, states
from support.work import block_in_c, spin, unblock

from gpu_dash import GPUResourceManager, ResourcesUnavailable, Settings, TimeLimitExceeded, zerogpu_decorator
from gpu_dash.core.call import Call
from gpu_dash.core.mailbox import Mailbox
from gpu_dash.devices import cuda


@pytest.fixture
def path_of(monkeypatch):
    """Gives the states that the call of a function has moved to, as one line."""
    moves, move_to = [], Call.move_to

    def note(call, state):
        if moved := move_to(call, state):
            moves.append((call.spec.name, state.name))
        return moved

    monkeypatch.setattr(Call, "move_to", note)
    return lambda name: " ".join(state for own, state in moves if own == name)


@pytest.fixture
def full():
    """A manager whose one slot is taken, and whose calls may wait for an hour."""
    manager = GPUResourceManager(False, settings=Settings(max_concurrent=1, max_wait_s=3600))
    go_on = threading.Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(zerogpu_decorator(go_on.wait, manager=manager, time_limit=10**6))
        eventually(lambda: states(manager) == ["running"])
        yield manager, pool
        go_on.set()
        manager.cleanup_all()
    everything_comes_back(manager)


def test_a_call_that_succeeds_or_raises_is_admitted_once(decorate, path_of):
    assert decorate(len, name="good")("abc") == 3
    with pytest.raises(TypeError):
        decorate(len, name="bad")(3)

    assert path_of("good") == path_of("bad") == "QUEUED ADMITTED RELEASED"


def test_a_rejected_call_is_never_queued(manager, path_of):
    with pytest.raises(ValueError):
        zerogpu_decorator(len, check=float, name="f")("no number")

    assert path_of("f") == "RELEASED"


def test_a_call_that_finds_no_room_is_refused_when_its_wait_ends(full, clock, path_of):
    manager, pool = full
    result = pool.submit(zerogpu_decorator(len, manager=manager, name="f"), "abc")
    eventually(lambda: states(manager) == ["running", "waiting"])

    clock.advance(3500)
    assert path_of("f") == "QUEUED"
    clock.advance(100)

    assert isinstance(result.exception(20), ResourcesUnavailable)
    assert path_of("f") == "QUEUED RELEASED"


def test_a_fallback_is_queued_again_and_gives_one_record(full, clock, path_of):
    manager, pool = full
    result = pool.submit(zerogpu_decorator(len, fallback=str.upper, manager=manager, name="f"), "abc")
    eventually(lambda: states(manager) == ["running", "waiting"])

    clock.advance(3600)

    assert result.result(20) == "ABC"
    assert path_of("f") == "QUEUED QUEUED ADMITTED RELEASED"
    assert [(record.outcome, record.fallback_reason) for record in manager.recent_calls()] == [("ok", "busy")]


def test_a_call_whose_gpu_fails_is_placed_again(machine, monkeypatch, path_of):
    machine.has(LARGE, SMALL)
    monkeypatch.setattr(cuda, "try_allocation", lambda device: "it is broken" if device == "cuda:0" else None)
    manager = machine.manager()

    with manager.acquire_resources(memory_required=100) as context:
        assert context.device == "cuda:1"

    assert path_of("acquire_resources") == "PLACING QUEUED ADMITTED PLACING QUEUED ADMITTED RELEASED"


def test_a_call_that_will_not_stop_has_its_result_before_it_is_released(manager, clock, path_of):
    with ThreadPoolExecutor() as pool, ExitStack() as afterwards:
        result = pool.submit(zerogpu_decorator(block_in_c, time_limit=3600, name="f"))
        eventually(Path("ready").exists)
        afterwards.callback(unblock)
        clock.advance(3600)

        assert isinstance(result.exception(20), TimeLimitExceeded)
        assert (path_of("f"), states(manager)) == ("QUEUED ADMITTED", ["overdue"])

    eventually(lambda: path_of("f") == "QUEUED ADMITTED RELEASED")
    assert outcomes(manager) == ["time_limit"]


def test_an_async_call_that_ends_before_its_start_has_returned_keeps_its_value(manager, monkeypatch):
    """Another thread admits the call, and is paused just after it wakes the call's task."""
    manager.update_settings(max_concurrent=1)
    go_on, put, tasks = threading.Event(), Mailbox.put, []

    def put_and_pause(mailbox, item):
        put(mailbox, item)
        if sys._getframe(1).f_code.co_name == "start":
            eventually(lambda: tasks and tasks[0].done())
            paused.set()

    async def quick():
        tasks.append(asyncio.current_task())
        asyncio.get_running_loop().call_soon(paused.wait, 20)  # It runs before the task's own callbacks.
        return 1

    async def call_it():
        asyncio.get_running_loop().call_soon(go_on.set)
        return await zerogpu_decorator(quick)()

    paused = threading.Event()
    monkeypatch.setattr(Mailbox, "put", put_and_pause)
    with ThreadPoolExecutor() as pool:
        pool.submit(zerogpu_decorator(go_on.wait))
        eventually(lambda: states(manager) == ["running"])
        assert asyncio.run(call_it()) == 1
    assert paused.is_set()
    everything_comes_back(manager)


@pytest.mark.zerogpu
def test_a_fallback_from_our_own_queue_is_recorded_with_no_zerogpu_size():
    manager = GPUResourceManager(settings=Settings(max_concurrent=1, max_wait_s=0))
    with ThreadPoolExecutor() as pool:
        pool.submit(zerogpu_decorator(spin, manager=manager))
        eventually(lambda: states(manager) == ["running"])
        assert zerogpu_decorator(len, fallback=str.upper, manager=manager)("a") == "A"
        (record,) = manager.recent_calls()
        manager.cleanup_all()

    assert (record.fallback_reason, record.device, record.size) == ("busy", "cpu", None)
    everything_comes_back(manager)


def test_a_released_call_keeps_no_argument_alive(manager):
    function, argument = zerogpu_decorator(len, fallback=len), set()
    reference = weakref.ref(argument)
    gc.disable()
    try:
        function(argument)
        del argument
        eventually(lambda: reference() is None, timeout=5)
    finally:
        gc.enable()
