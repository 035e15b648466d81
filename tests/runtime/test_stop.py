"""Stop, a lost visitor, `manager.cancel` and Ctrl-C end the work and free the GPU."""

import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path

import gradio as gr
import pytest
from support.clock import wait_for_watchdogs
from support.processes import environment as variables
from support.processes import script
from support.shapes import blocks
from support.visitor import Visit
from support.waiting import eventually, everything_comes_back, outcomes, scheduler_state, states

from gpu_dash import CallCancelled, GPUResourceManager, Settings, zerogpu_decorator
from gpu_dash.compat import gradio_queue
from gpu_dash.core import environment

everywhere = pytest.mark.everywhere


def plain(text):
    Path("running").touch()
    eventually(Path("done").exists, 60)
    return text


def before_its_first_item(text):
    yield plain(text)


def between_items(text):
    yield text
    yield plain(text)


async def awaited(text):
    Path("running").touch()
    await asyncio.sleep(60)


async def async_stream(text):
    yield text
    await awaited(text)


def own_manager(**settings):
    return GPUResourceManager(environment.is_emulated(), settings=Settings(**settings))


@everywhere
@pytest.mark.parametrize("function", [plain, before_its_first_item, between_items, awaited, async_stream])
def test_stop_ends_a_running_call(manager, decorate, launch, function):
    visit = Visit(launch(blocks(decorate(function))), "run", "hi")
    eventually(Path("running").exists)

    visit.stop()

    everything_comes_back(manager)
    assert outcomes(manager) == ["cancelled"]


@everywhere
@pytest.mark.parametrize("queue", ["ours", "ZeroGPU's"] if environment.is_emulated() else ["ours"])
def test_stop_takes_a_waiting_call_out_of_the_queue_and_it_never_runs(launch, queue):
    manager = own_manager(max_concurrent=2 if queue == "ours" else None)
    hold = zerogpu_decorator(plain, manager=manager)
    url = launch(blocks(zerogpu_decorator(lambda text: Path("ran").touch(), manager=manager)))
    with ThreadPoolExecutor(2) as callers:
        try:
            for _ in range(2):
                callers.submit(hold, "")
            eventually(lambda: states(manager) == ["running"] * 2)
            visit = Visit(url, "run", "hi")
            eventually(
                lambda: "waiting" in states(manager) if queue == "ours" else scheduler_state()["waiting"]
            )

            visit.stop()

            eventually(lambda: len(manager._engine.calls()) == 2)
        finally:
            Path("done").touch()
    everything_comes_back(manager)
    assert outcomes(manager) == ["cancelled", "ok", "ok"] and not Path("ran").exists()


@pytest.mark.zerogpu
def test_a_call_cancelled_in_zerogpus_queue_starts_no_worker_when_its_turn_comes(manager, monkeypatch):
    from spaces.zero import wrappers

    hold = zerogpu_decorator(plain)
    with ThreadPoolExecutor(3) as callers:
        for _ in range(2):
            callers.submit(hold, "")
        eventually(lambda: states(manager) == ["running"] * 2)
        started = []
        monkeypatch.setattr(wrappers, "Worker", lambda *args: started.append(args))
        callers.submit(zerogpu_decorator(len), "")
        eventually(lambda: scheduler_state()["waiting"])
        manager.cancel(manager.get_statistics()["calls"][-1]["id"])
        Path("done").touch()

    everything_comes_back(manager)
    assert not started


@everywhere
def test_a_handler_that_was_stopped_before_its_call_asks_for_no_gpu(manager, launch):
    on_gpu = zerogpu_decorator(lambda: None)
    visit = Visit(launch(blocks(lambda text: (plain(text), on_gpu())[0])), "run", "hi")
    eventually(Path("running").exists)

    with ThreadPoolExecutor(1) as browser:  # With anyio 4.17, Gradio answers only once the handler returns.
        stopping = browser.submit(visit.stop)
        eventually(lambda: visit._event_id in gradio_queue._stopped_ids)
        Path("done").touch()
        stopping.result()

    (record,) = eventually(manager.recent_calls)
    assert (record.outcome, record.device, record.requested_s) == ("cancelled", None, None)


def test_stop_reaches_a_call_that_the_handler_waits_for_on_another_thread(manager, launch):
    async def handler(text):
        return await asyncio.to_thread(zerogpu_decorator(plain), text)

    visit = Visit(launch(blocks(handler)), "run", "hi")
    eventually(Path("running").exists)

    visit.stop()

    eventually(lambda: outcomes(manager) == ["cancelled"])


def test_stop_reaches_a_call_on_a_thread_that_a_plain_handler_joins_and_no_other_visitors(manager, launch):
    def handler(text):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(copy_context().run, zerogpu_decorator(plain), text).result()

    url = launch(blocks(handler).queue(default_concurrency_limit=2))
    visit, other = Visit(url, "run", "hi"), Visit(url, "run", "other")
    eventually(lambda: states(manager) == ["running"] * 2)

    visit.stop()

    eventually(lambda: outcomes(manager) == ["cancelled"])
    Path("done").touch()
    assert other.seen()["result"] == ["other"]


@pytest.mark.parametrize("handler_raises", [False, True])
def test_work_that_is_meant_to_outlive_its_request_is_left_alone(manager, launch, handler_raises):
    def start_in_background(text):
        threading.Thread(target=copy_context().run, args=(zerogpu_decorator(plain), text)).start()
        eventually(Path("running").exists)
        if handler_raises:
            raise gr.Error("no")

    Visit(launch(blocks(start_in_background)), "run", "hi").seen()
    wait_for_watchdogs()
    Path("done").touch()

    eventually(lambda: outcomes(manager) == ["ok"])


@everywhere
@pytest.mark.parametrize(("setting", "outcome"), [(None, "ok"), (True, "cancelled")])
def test_a_visitor_who_leaves_stops_the_call_only_if_that_is_set(launch, setting, outcome):
    manager = own_manager(stop_on_disconnect=setting)
    demo = blocks(zerogpu_decorator(plain, manager=manager))
    visit = Visit(launch(demo), "run", "hi")
    eventually(Path("running").exists)

    visit.leave()
    eventually(lambda: not any(event.alive for job in demo._queue.active_jobs for event in job or ()))
    wait_for_watchdogs()
    Path("done").touch()

    eventually(lambda: outcomes(manager) == [outcome])
    everything_comes_back(manager)


@everywhere
def test_the_managers_cancel_ends_the_work(manager, decorate):
    with ThreadPoolExecutor(1) as caller:
        result = caller.submit(decorate(plain), "hi")
        eventually(Path("running").exists)
        assert manager.cancel(manager.get_statistics()["calls"][0]["id"])

    assert isinstance(result.exception(), CallCancelled) and isinstance(result.exception(), gr.Error)
    everything_comes_back(manager)


@pytest.mark.zerogpu
def test_ctrl_c_frees_the_gpu(manager):
    main = threading.main_thread().ident
    threading.Thread(
        target=lambda: eventually(Path("running").exists) and signal.pthread_kill(main, signal.SIGINT)
    ).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            zerogpu_decorator(plain)("hi")
    finally:
        signal.signal(signal.SIGINT, previous)

    everything_comes_back(manager)
    assert outcomes(manager) == ["cancelled"]


@pytest.mark.parametrize("isolate", [False, True])
def test_ctrl_c_in_a_script_ends_the_call(isolate):
    app = script(f"""
        import pathlib, signal, sys, threading
        from support.waiting import eventually, everything_comes_back, outcomes
        from support.work import spin
        from gpu_dash import get_gpu_manager, zerogpu_decorator
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
        def work():
            try:
                pathlib.Path("running").touch()
                spin()
            finally:
                pathlib.Path("cleaned").touch()
        def say_when_the_caller_waits(caller):
            waits_in = ("mailbox.py", "channel.py")
            eventually(lambda: sys._current_frames()[caller].f_code.co_filename.endswith(waits_in))
            pathlib.Path("waiting").touch()
        threading.Thread(target=say_when_the_caller_waits, args=[threading.get_ident()]).start()
        try:
            zerogpu_decorator(work, isolate={isolate})()
        except KeyboardInterrupt:
            everything_comes_back(get_gpu_manager())
            pathlib.Path("outcomes").write_text(str(outcomes(get_gpu_manager())))
    """)
    with subprocess.Popen([sys.executable, app], env=variables()) as process:
        try:
            eventually(lambda: Path("running").exists() and Path("waiting").exists())
            process.send_signal(signal.SIGINT)
            process.wait(30)
        finally:
            process.kill()

    assert Path("outcomes").read_text() == "['cancelled']" and Path("cleaned").exists()
