"""What only `isolate=True` has."""

import importlib
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import gradio as gr
import psutil
import pytest
from gradio.context import LocalContext
from support.processes import alive, environment, script
from support.waiting import eventually, everything_comes_back, outcomes
from support.work import MB, fill, spin

from gpu_dash import GPUDashError, MemoryLimitExceeded, SettingsError, TimeLimitExceeded, zerogpu_decorator
from gpu_dash.devices import cuda
from gpu_dash.runners.workers import child_loop, fork

isolated = zerogpu_decorator(isolate=True)


def test_the_worker_stays_warm_after_an_error_whose_frames_reach_the_caller(manager):
    @isolated
    def pid(key):
        return {"here": os.getpid()}[key]

    first = pid("here")
    with pytest.raises(KeyError, match="there") as caught:
        pid("there")

    assert pid("here") == first != os.getpid()
    assert "os.getpid()}[key]" in str(caught.value.__cause__)
    assert [record.cold for record in manager.recent_calls()] == [False, False, True]


def test_an_error_that_cannot_be_pickled_keeps_its_name_and_message(manager):
    class Local(Exception):
        pass

    def fail():
        raise Local("why")

    with pytest.raises(RuntimeError, match="Local: why"):
        isolated(fail)()


def test_one_allocation_far_over_the_cap_is_refused_and_the_bound_is_lifted_afterwards(manager):
    megabytes = 1000 + 64 * os.cpu_count()
    allocate = zerogpu_decorator(lambda size: len(fill(size)), isolate=True, memory_mb=100)

    with pytest.raises(MemoryLimitExceeded):
        allocate(megabytes)

    assert manager.recent_calls()[0].peak_memory_mb < 10
    assert allocate(50) == 50 * MB


def test_threads_fit_under_a_small_cap(manager):
    def helpers():
        together = threading.Barrier(17)
        for _ in range(16):
            threading.Thread(target=together.wait).start()
        together.wait()

    zerogpu_decorator(helpers, isolate=True, memory_mb=16)()

    assert outcomes(manager) == ["ok"]


def test_a_stream_does_not_run_far_ahead_of_a_slow_caller(manager):
    @isolated
    def flood():
        for number in range(1000):
            Path("reached").write_text(str(number))
            yield fill(1)

    stream = flood()
    next(stream)
    time.sleep(0.5)

    assert int(Path("reached").read_text()) < 20
    assert sum(1 for _ in stream) == 999


def test_the_programs_that_a_stopped_call_started_end_with_it(manager, clock):
    def run_a_program():
        program = subprocess.Popen(["sleep", "600"])
        Path("pid").write_text(str(program.pid))
        Path("ready").touch()
        program.wait()

    with clock.skipping(0.3, once=Path("ready").exists), pytest.raises(TimeLimitExceeded):
        zerogpu_decorator(run_a_program, isolate=True, time_limit=0.3)()

    eventually(lambda: not alive(int(Path("pid").read_text())))


def test_a_worker_does_not_keep_the_apps_port(manager):
    warm = isolated(lambda: None)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        warm()

    with socket.create_server(address) as again:
        assert again.getsockname() == address


def test_an_idle_worker_ends(manager, monkeypatch):
    @isolated
    def pid():
        fork.IDLE_S = 0.1  # Only now, or on a slow machine the worker could end before its first call.
        return os.getpid()

    monkeypatch.setattr(fork, "_SAFE_MARGIN_S", 0.1)
    first = pid()
    eventually(lambda: not psutil.pid_exists(first))

    monkeypatch.setattr(fork, "IDLE_S", 0.1)
    monkeypatch.setattr(fork, "_SAFE_MARGIN_S", 20)
    assert pid() != first


def test_workers_are_gone_when_the_parent_is_killed_even_while_they_hold_the_gil():
    app = script("""
        import ctypes, pathlib
        from gpu_dash import zerogpu_decorator
        idle = zerogpu_decorator(lambda: None, isolate=True)
        idle()
        busy, sleep = pathlib.Path("busy"), ctypes.PyDLL(None).sleep
        zerogpu_decorator(lambda: (busy.touch(), sleep(600)), isolate=True)()
    """)
    with subprocess.Popen([sys.executable, app], env=environment()) as parent:
        try:
            eventually(Path("busy").exists)
            workers = psutil.Process(parent.pid).children()
        finally:
            parent.kill()

    assert len(workers) == 2
    eventually(lambda: not any(alive(worker.pid) for worker in workers))


@pytest.mark.torch
def test_torch_works_in_the_worker_after_the_parent_has_used_it_and_its_modes_follow(manager):
    import torch

    def multiply():
        return (torch.ones(512, 512) @ torch.ones(512, 512)).mean().item(), torch.is_grad_enabled()

    zerogpu_decorator(multiply)()
    with torch.no_grad():
        assert zerogpu_decorator(multiply, isolate=True, time_limit=20, memory_mb=64)() == (512, False)


def test_it_is_refused_with_the_reason_once_cuda_is_initialised_or_without_fork(manager, monkeypatch):
    earlier = isolated(len)
    monkeypatch.setattr(cuda, "initialised_torch", Mock)

    with pytest.raises(SettingsError, match="CUDA is already initialised"):
        isolated(len)
    with pytest.raises(GPUDashError, match="CUDA is already initialised"):
        earlier("")
    everything_comes_back(manager)
    monkeypatch.delattr(os, "fork")
    with pytest.raises(SettingsError, match="needs fork"):
        isolated(len)


def test_stop_iteration_arrives_as_itself(manager):
    with pytest.raises(StopIteration):
        isolated(lambda: next(iter([])))()


def test_the_worker_has_no_terminal_that_could_suspend_it(manager):
    assert isolated(lambda: os.getsid(0) == os.getpid())()


def test_an_interrupt_never_splits_a_long_message_to_the_visitor(manager):
    def chatter():
        while True:
            gr.Progress()(0, "x" * 300_000)

    token = LocalContext.event_id.set("an event")
    try:
        for _ in range(10):
            with pytest.raises(TimeLimitExceeded):
                zerogpu_decorator(chatter, isolate=True, time_limit=0.03)()
    finally:
        LocalContext.event_id.reset(token)
    everything_comes_back(manager)


def test_a_worker_that_hangs_after_its_function_was_stopped_is_killed_in_five_seconds(
    manager, monkeypatch, clock
):
    monkeypatch.setattr(child_loop, "_flush", lambda: (Path("hanging").touch(), time.sleep(600)))
    work = zerogpu_decorator(lambda: (Path("ready").touch(), spin()), isolate=True, time_limit=30)

    clock.stop()
    with ThreadPoolExecutor(1) as caller:
        result = caller.submit(work)
        eventually(Path("ready").exists)
        clock.advance(30.001)
        eventually(Path("hanging").exists)
        clock.advance(5.001)

    assert isinstance(result.exception(), TimeLimitExceeded)
    everything_comes_back(manager)


@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=pytest.mark.torch)])
def test_new_workers_draw_new_random_numbers_that_the_apps_seed_repeats(manager, library):
    module = importlib.import_module("numpy.random" if library == "numpy" else library)

    def two_workers():
        (module.seed if library == "numpy" else module.manual_seed)(7)
        return [isolated(lambda: float(module.rand(1)[0]))() for _ in range(2)]

    first, second = two_workers()
    assert first != second and two_workers() == [first, second]


def test_a_fork_that_cuda_refuses_is_explained(manager, caplog):
    def use_cuda():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")

    with pytest.raises(RuntimeError):
        zerogpu_decorator(use_cuda, isolate=True)()
    assert "torch.cuda.is_available()" in caplog.text
