"""What only ZeroGPU has. These run under the emulator, with the rules in test_on_emulator.py."""

import contextlib
import math
import os
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import gradio as gr
import psutil
import pytest
from support.clock import wait_for_watchdogs
from support.shapes import blocks
from support.visitor import Visit
from support.waiting import eventually, everything_comes_back, outcomes, scheduler_state, states
from support.work import fill, spin

from gpu_dash import ResourcesUnavailable, TimeLimitExceeded, WorkerDied, stats_tab, zerogpu_decorator
from gpu_dash.limits import descendants
from gpu_dash.runners.workers import parent

pytestmark = pytest.mark.zerogpu


def test_a_cold_start_is_not_the_calls_time_and_the_worker_is_reused(manager, clock, monkeypatch):
    from spaces.zero import torch as client_torch

    start_cuda = client_torch.init
    monkeypatch.setattr(client_torch, "init", lambda uuid: (start_cuda(uuid), clock.jump(2)))
    pid = zerogpu_decorator(lambda: os.getpid(), time_limit=0.15)

    with clock.stopped():
        assert pid() == pid() != os.getpid()
    warm, cold = manager.recent_calls()
    assert (cold.cold, warm.cold, warm.startup_s) == (True, False, 0)
    assert (cold.startup_s, cold.run_s) == (pytest.approx(2), 0)


@pytest.mark.parametrize(
    ("options", "requested_s", "size"),
    [
        ({}, 90, "large"),
        ({"time_limit": math.inf}, 90, "large"),
        ({"time_limit": 30}, 60, "large"),
        ({"duration": 20, "time_limit": 30}, 30, "large"),
        ({"duration": 3.5}, 6, "large"),
        ({"duration": timedelta(seconds=10), "size": "xlarge"}, 10, "xlarge"),
        ({"duration": lambda steps: steps * 2}, 12, "large"),
    ],
)
def test_one_request_is_made_for_the_reservation_that_is_recorded(
    manager, monkeypatch, options, requested_s, size
):
    from spaces.zero.api import APIClient

    asked, schedule = [], APIClient.schedule
    monkeypatch.setattr(
        APIClient, "schedule", lambda api, **kw: asked.append(kw["duration_seconds"]) or schedule(api, **kw)
    )

    zerogpu_decorator(lambda steps, gpu_context: None, **options)(4)

    (record,) = manager.recent_calls()
    assert (asked, record.requested_s, record.size) == ([requested_s], requested_s, size)


def test_a_worker_is_retired_after_an_interrupt_with_its_helper_threads(manager, clock):
    @zerogpu_decorator(time_limit=0.2)
    def overrun():
        Path("pid").write_text(str(os.getpid()))
        threading.Thread(target=spin).start()
        Path("ready").touch()
        spin()

    with clock.skipping(0.2, once=Path("ready").exists), pytest.raises(TimeLimitExceeded):
        overrun()

    eventually(lambda: not psutil.pid_exists(int(Path("pid").read_text())))


def test_a_closed_stream_leaves_its_worker_warm(manager):
    @zerogpu_decorator
    def pids():
        while True:
            yield os.getpid()
            time.sleep(0.01)

    first = next(pids())
    everything_comes_back(manager)

    assert next(pids()) == first


@pytest.mark.parametrize(
    ("duration", "title", "outcome"),
    [
        (4000, "ZeroGPU quota exceeded", "quota_exceeded"),
        (8000, "ZeroGPU illegal duration", "illegal_duration"),
    ],
)
def test_a_refusal_is_named_and_reaches_the_caller_unchanged(manager, duration, title, outcome):
    with pytest.raises(gr.Error) as caught:
        zerogpu_decorator(lambda: None, duration=duration)()

    assert (type(caught.value), caught.value.title) == (gr.Error, title)
    assert outcomes(manager) == [outcome]
    assert manager.recent_calls()[0].run_s is None


def test_no_gpu_is_told_from_quota_though_it_carries_the_same_title(manager):
    hold = zerogpu_decorator(lambda: eventually(Path("done").exists))
    with ThreadPoolExecutor(2) as callers:
        holders = [callers.submit(hold) for _ in range(2)]
        eventually(lambda: states(manager) == ["running"] * 2)
        with pytest.raises(gr.Error) as caught:
            hold()
        Path("done").touch()

    assert all(holder.result() for holder in holders)
    assert caught.value.title == "ZeroGPU quota exceeded"
    assert outcomes(manager) == ["no_gpu", "ok", "ok"]


@pytest.mark.fake_gpu
def test_an_expired_reservation_is_told_from_a_crash(manager):
    def crash():
        held = fill(60)
        wait_for_watchdogs()
        os._exit(len(held) and 1)

    for function in (zerogpu_decorator(spin, duration=1), zerogpu_decorator(crash)):
        with pytest.raises(gr.Error, match="GPU task aborted"):
            function()

    assert outcomes(manager) == ["reservation_exceeded", "worker_died"]
    assert manager.recent_calls()[0].peak_memory_mb == pytest.approx(60, abs=10)
    everything_comes_back(manager)


@pytest.mark.fake_gpu
def test_live_memory_comes_from_the_worker_and_asks_for_no_gpu(manager):
    @zerogpu_decorator
    def hold():
        held = fill(80)
        return eventually(Path("done").exists) and len(held)

    with ThreadPoolExecutor(1) as caller:
        caller.submit(hold)
        eventually(lambda: 75 < manager._engine.readings()[0].used_mb < 100)
        requests = scheduler_state()["requests"]
        manager._engine.readings()
        Path("done").touch()

    assert scheduler_state()["requests"] == requests


def test_large_values_cross_both_ways_and_leave_no_file(manager, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    data = os.urandom(3_000_000)

    assert zerogpu_decorator(lambda value: value[::-1])(data) == data[::-1]
    with pytest.raises(gr.Error, match="GPU limit"):
        zerogpu_decorator(len, duration=4000)(data)
    assert not list(tmp_path.glob("gpu-dash-*"))


def test_a_block_outside_a_decorated_function_is_refused_with_the_reason(manager):
    with pytest.raises(ResourcesUnavailable, match="only inside a decorated function"):
        manager.acquire_resources()
    assert manager.get_statistics()["is_zerogpu"] is True
    assert manager.get_statistics()["max_concurrent"] is None


def test_a_call_inside_a_bare_spaces_gpu_runs_inline_on_its_gpu(manager):
    import spaces

    inner = zerogpu_decorator(lambda gpu_context: (os.getpid(), gpu_context.device))
    requests = scheduler_state()["requests"]

    assert spaces.GPU(lambda: inner() == (os.getpid(), "cuda:0"))()
    assert scheduler_state()["requests"] == requests + 1


def test_auto_wrap_leaves_decorated_handlers_and_the_tab_alone(manager, launch, monkeypatch, caplog):
    monkeypatch.setattr("spaces.gradio.gradio_auto_wrap_enabled", True)
    with blocks(zerogpu_decorator(lambda text: text)) as demo:
        stats_tab(public=True)
    url, requests = launch(demo), scheduler_state()["requests"]

    assert Visit(url, "run", "hi").seen()["result"] == ["hi"]
    assert not any(hasattr(event.fn, "zerogpu") for event in demo.fns.values())
    assert scheduler_state()["requests"] == requests + 1 and outcomes(manager) == ["ok"]
    assert "SPACES_GRADIO_AUTO_WRAP" in caplog.text


def test_a_gpu_is_released_when_the_client_fails_without_releasing_it(manager, monkeypatch):
    def cannot_fork():
        raise OSError("no more processes")

    monkeypatch.setattr(os, "fork", cannot_fork)
    with pytest.raises(OSError, match="no more processes"):
        zerogpu_decorator(len)("")

    assert outcomes(manager) == ["platform_error"]
    everything_comes_back(manager)


def test_a_worker_that_dies_just_as_it_is_reused_is_named_and_its_gpu_released(manager, monkeypatch):
    from spaces.utils import SimpleQueue

    pid = zerogpu_decorator(lambda: os.getpid())
    worker, empty = psutil.Process(pid()), SimpleQueue.empty

    def die_first(queue):
        """The client looks at its queue after it has decided to reuse the worker."""
        worker.kill()
        eventually(lambda: queue._reader.closed)
        return empty(queue)

    monkeypatch.setattr(SimpleQueue, "empty", die_first)

    with pytest.raises(WorkerDied, match="ended just as the call was sent to it"):
        pid()

    assert outcomes(manager) == ["ok", "worker_died"]
    everything_comes_back(manager)


def test_a_dead_worker_is_not_reused_while_its_exit_is_still_being_noted(manager, monkeypatch):
    waitpid, may_note = os.waitpid, threading.Event()

    def reap_then_stall(pid, options):
        """Hold up the client's thread that waits for the worker, as a busy machine does."""
        reaped = waitpid(pid, options)
        if not options:
            may_note.wait(5)
        return reaped

    monkeypatch.setattr(os, "waitpid", reap_then_stall)
    pid = zerogpu_decorator(lambda: os.getpid())
    first = pid()
    psutil.Process(first).kill()
    eventually(lambda: not psutil.pid_exists(first))

    try:
        assert pid() != first
    finally:
        may_note.set()

    assert [(record.outcome, record.cold) for record in manager.recent_calls()] == [("ok", True)] * 2


def test_a_killed_worker_is_not_reused_while_it_is_still_exiting(manager, monkeypatch):
    pid = zerogpu_decorator(lambda: os.getpid())
    first = psutil.Process(pid())

    # A process that holds many GB takes seconds to exit. This one stays until the test ends.
    with monkeypatch.context() as slowly:
        slowly.setattr(descendants, "kill_with_descendants", lambda processes: None)
        parent.kill(first)

    try:
        assert pid() != first.pid
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            first.kill()


def test_a_worker_starts_though_openssl_was_locked_as_it_was_forked(manager, monkeypatch):
    parent, make_context = os.getpid(), ssl.SSLContext.__new__

    def only_in_the_parent(*arguments, **options):
        assert os.getpid() == parent, "this is where a worker would hang"
        return make_context(*arguments, **options)

    monkeypatch.setattr(ssl.SSLContext, "__new__", only_in_the_parent)

    assert zerogpu_decorator(lambda: os.getpid())() != parent
