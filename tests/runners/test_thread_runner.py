import contextvars
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.clock import wait_for_watchdogs
from support.processes import python
from support.waiting import eventually, everything_comes_back, outcomes
from support.work import block_in_c, fill, unblock

from gpu_dash import ResourcesUnavailable, TimeLimitExceeded, zerogpu_decorator


@pytest.mark.parametrize("error", [StopIteration(), SystemExit(3), KeyboardInterrupt(), ValueError("\udc80")])
def test_the_caller_gets_the_very_exception(manager, error):
    def fail():
        raise error

    with pytest.raises(type(error)) as caught:
        zerogpu_decorator(fail)()

    assert caught.value is error
    assert outcomes(manager) == ["error"]
    assert manager._engine.history.store().latest_calls(1)[0].error_type == type(error).__name__


def test_a_generators_return_value_is_kept(manager):
    @zerogpu_decorator
    def inner():
        yield 1
        return 2

    def outer():
        yield (yield from inner())

    assert list(outer()) == [1, 2]


def test_context_variables_follow_the_call(manager):
    variable = contextvars.ContextVar("variable")
    variable.set("mine")

    assert zerogpu_decorator(lambda: variable.get())() == "mine"


@pytest.mark.torch
def test_torchs_modes_follow_the_call_and_do_not_linger(manager):
    import torch

    @zerogpu_decorator
    def modes():
        seen = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        torch.set_grad_enabled(False)
        return seen

    with torch.no_grad():
        assert modes() == (False, False, False)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert modes() == (False, True, True)
    assert modes() == (True, False, False)


def test_a_duration_callable_cannot_fail_a_call_where_spaces_would_not_call_it(manager, caplog):
    assert zerogpu_decorator(lambda: "fine", duration=lambda: 1 / 0)() == "fine"
    assert "would fail on ZeroGPU" in caplog.text


@pytest.mark.parametrize("fails", [False, True])
def test_arguments_and_locals_are_freed_without_the_garbage_collector(manager, fails):
    class Tensor:
        pass

    @zerogpu_decorator
    def use(tensor):
        if fails:
            raise ValueError
        return tensor

    tensor = Tensor()
    alive = weakref.ref(tensor)
    gc.disable()
    try:
        try:
            use(tensor)
        except ValueError:
            assert fails
        del tensor
        eventually(lambda: alive() is None, timeout=5)
    finally:
        gc.enable()


def test_growth_while_calls_overlap_is_charged_to_neither(manager):
    together, filled = threading.Barrier(2), threading.Barrier(2)

    @zerogpu_decorator(memory_mb=50)
    def overlap(megabytes):
        together.wait()
        held = fill(megabytes)
        wait_for_watchdogs()
        filled.wait()
        return len(held)

    with ThreadPoolExecutor(2) as callers:
        list(callers.map(overlap, [1, 150]))

    assert outcomes(manager) == ["ok", "ok"]
    assert all(record.memory_shared for record in manager.recent_calls())
    everything_comes_back(manager)


def test_running_out_of_ram_is_named(manager):
    with pytest.raises(MemoryError):
        zerogpu_decorator(lambda: bytearray(2**60))()

    assert outcomes(manager) == ["out_of_memory"]


def test_an_overdue_thread_does_not_keep_the_program_from_ending():
    output = python("""
        import time
        from gpu_dash import TimeLimitExceeded, zerogpu_decorator
        try:
            zerogpu_decorator(time.sleep, time_limit=0.1)(3600)
        except TimeLimitExceeded:
            print("released")
    """)
    assert "released" in output


def test_a_forked_child_gets_working_limits_of_its_own():
    output = python("""
        import os
        from support.work import spin
        from gpu_dash import TimeLimitExceeded, get_gpu_manager, zerogpu_decorator
        zerogpu_decorator(len, time_limit=60)("")
        limited = zerogpu_decorator(spin, time_limit=0.1)
        if os.fork() == 0:
            try:
                limited()
            except TimeLimitExceeded:
                print("child", [r.outcome for r in get_gpu_manager().recent_calls()], flush=True)
            os._exit(0)
        os.wait()
    """)
    assert "child ['time_limit']" in output


def test_a_stopped_stream_that_leaves_a_thread_running_is_warned_of(manager, clock, caplog):
    done = threading.Event()

    @zerogpu_decorator
    def leaky_stream():
        threading.Thread(target=done.wait, args=(30,)).start()
        yield from range(9)

    stream = leaky_stream()
    next(stream)
    stream.close()
    warning = "leaky_stream was stopped, but a thread that it started runs on"
    eventually(lambda: clock.advance(1) or warning in caplog.text)
    done.set()


def test_a_refusal_says_when_stopped_calls_hold_the_slots(manager, clock):
    manager.update_settings(max_concurrent=1, max_wait_s=0)
    with clock.skipping(0.05, once=Path("ready").exists), pytest.raises(TimeLimitExceeded):
        zerogpu_decorator(block_in_c, time_limit=0.05, name="stuck")()
    with pytest.raises(ResourcesUnavailable, match="have not ended: 1, such as stuck"):
        zerogpu_decorator(len)("")
    unblock()


def test_a_peak_reads_at_most_64_mb_low_when_malloc_is_left_to_itself():
    printed = python(
        """
        import time
        from gpu_dash import get_gpu_manager, zerogpu_decorator

        @zerogpu_decorator
        def small_pieces(megabytes):
            held = [b"x" * 2**16 for _ in range(16 * megabytes)]
            time.sleep(0.1)

        size = 30 * 2**20
        b"x" * size  # Once so large a block has been freed, glibc keeps more.
        for megabytes in (60, 60, 200, 200, 200):
            small_pieces(megabytes)
        print("peak:", get_gpu_manager().recent_calls()[0].peak_memory_mb)
    """,
        CUDA_VISIBLE_DEVICES="",
    )

    assert 200 - 70 < float(printed.rpartition("peak:")[2]) < 210
