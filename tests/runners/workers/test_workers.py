"""What both kinds of worker must do: `isolate=True` here, and ZeroGPU's under the emulator."""

import asyncio
import contextlib
import gc
import logging
import os
import select
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gradio as gr
import psutil
import pytest
from support.processes import alive
from support.visitor import Visit
from support.waiting import eventually, everything_comes_back, outcomes, states

from gpu_dash import GPUDashError, WorkerDied, zerogpu_decorator
from gpu_dash.core import environment
from gpu_dash.runners.workers.parent import KILL_AFTER_S, START_LIMIT_S

pytestmark = pytest.mark.everywhere


def in_worker(function, **options):
    return zerogpu_decorator(function, isolate=True, name="work", **options)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


class PickyError(gr.Error):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")


@pytest.mark.parametrize("make", [threading.Lock, Unloadable], ids=["dumps", "loads"])
@pytest.mark.parametrize("way", ["argument", "result", "item"])
def test_a_value_that_cannot_cross_is_named_and_leaves_nothing_held(manager, make, way):
    def items():
        while True:
            yield make()
            time.sleep(0.01)

    attempt = {
        "argument": lambda: in_worker(lambda text, payload: None)("fine", payload=make()),
        "result": lambda: in_worker(lambda: make())(),
        "item": lambda: list(in_worker(items)()),
    }[way]

    with pytest.raises(GPUDashError, match="Argument payload" if way == "argument" else "The result"):
        attempt()

    assert outcomes(manager) == ["unpicklable"]
    everything_comes_back(manager)


def test_the_argument_is_named_even_if_finding_it_outlasts_the_wait_before_a_kill(manager, clock):
    class Slow(Unloadable):
        def __reduce__(self):
            clock.advance(KILL_AFTER_S + 0.3)
            return super().__reduce__()

    with pytest.raises(GPUDashError, match="Argument payload"):
        in_worker(lambda payload: None)(Slow())

    everything_comes_back(manager)


def test_select_data_is_named_and_the_visitor_is_told(manager, launch):
    def chosen(event: gr.SelectData):
        return event.value

    with gr.Blocks() as demo:
        gr.Textbox().select(in_worker(chosen), None, gr.Textbox(), api_name="run")

    seen = Visit(launch(demo), "run", event_data={"index": 0, "value": "a"}).seen()

    if "__getattr__" in vars(gr.EventData):  # With it, from Gradio 6, unpickling recurses for ever.
        assert seen["error"].startswith("Argument event (SelectData) of work cannot be pickled")
        assert outcomes(manager) == ["unpicklable"]
    else:
        assert seen["result"] == ["a"]
    everything_comes_back(manager)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("error", "outcome"),
    [(PickyError(7, "no"), "error"), (SystemExit(3), "error"), (MemoryError("none left"), "out_of_memory")],
)
def test_awkward_errors_reach_the_caller_and_the_record(manager, error, outcome, streams):
    def fail():
        raise error

    with pytest.raises((gr.Error, type(error))) as caught:
        list(in_worker(lambda: (yield fail()))()) if streams else in_worker(fail)()

    (record,) = manager.recent_calls()
    assert (record.outcome, record.error_type) == (outcome, type(error).__name__)
    assert "raise error" in record.traceback
    assert not isinstance(error, gr.Error) or caught.value.message == "7: no"
    everything_comes_back(manager)


def test_a_crash_is_named_after_the_items_that_came_before_it(manager):
    def crash():
        yield "before"
        os.kill(os.getpid(), signal.SIGKILL)

    received = []
    with pytest.raises(gr.Error if environment.is_emulated() else WorkerDied, match=r"aborted|signal 9"):
        received.extend(in_worker(crash)())

    assert (received, outcomes(manager)) == (["before"], ["worker_died"])
    everything_comes_back(manager)


def test_a_worker_that_died_while_idle_costs_the_next_call_nothing(manager):
    pid = in_worker(lambda: os.getpid())
    first = pid()
    os.kill(first, signal.SIGKILL)
    eventually(lambda: not psutil.pid_exists(first))

    assert pid() not in (first, os.getpid())
    assert outcomes(manager) == ["ok", "ok"]


def test_a_function_that_is_dropped_takes_its_worker_with_it(manager):
    gc.disable()
    try:
        pid = in_worker(lambda: os.getpid())()
        eventually(lambda: not psutil.pid_exists(pid))
    finally:
        gc.enable()


def test_logging_works_in_a_worker_though_another_thread_held_the_streams_lock_at_the_fork(manager):
    reader, writer = os.pipe()
    with open(writer, "w") as stream, open(reader) as pipe:
        handler, log = logging.StreamHandler(stream), logging.getLogger("blocked")
        log.addHandler(handler)
        # More than the pipe takes, so the thread stays inside the write until someone reads.
        blocked = threading.Thread(target=log.error, args=("x" * 200_000,))
        blocked.start()
        assert select.select([pipe], [], [], 20)[0]

        def drain():
            eventually(Path("forked").exists)
            while "the end" not in pipe.readline():
                pass

        draining = threading.Thread(target=drain, daemon=True)
        draining.start()
        try:
            in_worker(lambda: (Path("forked").touch(), log.error("from the worker")), time_limit=5)()
        finally:
            blocked.join()
            log.error("the end")
            draining.join()
            log.removeHandler(handler)

    assert outcomes(manager) == ["ok"]


def test_a_worker_does_not_hold_open_the_input_of_a_program_that_the_app_feeds(manager):
    warm = in_worker(lambda: None)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        warm()

        assert program.communicate(b"all", timeout=20)[0] == b"all"


def test_a_worker_can_feed_a_program_that_the_app_keeps_running(manager):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as program:
        echo = in_worker(lambda line: (program.stdin.write(line), program.stdout.readline())[1], time_limit=9)

        assert echo(b"one\n") == b"one\n"
        time.sleep(0.3)
        assert echo(b"two\n") == b"two\n"


@pytest.mark.parametrize("ending", ["closed", "raised"])
@pytest.mark.parametrize("helper_polls", [False, True])
def test_no_helper_thread_outlives_a_call_that_ended_early(manager, ending, helper_polls):
    def stream(gpu_context):
        def helper():
            while not (helper_polls and gpu_context.cancelled):
                time.sleep(0.005)

        threading.Thread(target=helper).start()
        while ending == "closed":
            yield os.getpid()
            time.sleep(0.005)
        yield os.getpid()
        raise gr.Error("no")

    decorated = in_worker(stream)
    with contextlib.closing(decorated()) as items:
        pid = next(items)
        if ending == "raised":
            with pytest.raises(gr.Error):
                next(items)
    everything_comes_back(manager)

    if helper_polls and not (environment.is_emulated() and ending == "raised"):
        assert alive(pid)
    else:
        eventually(lambda: not alive(pid))


def test_a_worker_keeps_one_event_loop(manager):
    loops = []

    async def count_loops():
        loops.append(asyncio.get_running_loop())
        return len(loops), len(set(loops))

    counted = in_worker(count_loops)
    assert [asyncio.run(counted()) for _ in range(3)] == [(1, 1), (2, 1), (3, 1)]


def test_two_cold_starts_never_fork_at_once(manager, monkeypatch):
    fork, forking = os.fork, threading.Lock()

    def slow_fork():
        assert forking.acquire(blocking=False)
        time.sleep(0.2)
        forking.release()
        return fork()

    monkeypatch.setattr(os, "fork", slow_fork)
    with ThreadPoolExecutor(2) as callers:
        assert list(callers.map(in_worker(len), ["a", "bb"])) == [1, 2]


@pytest.mark.parametrize("streams", [False, True], ids=["plain", "stream"])
def test_a_worker_that_hangs_as_it_starts_is_killed_and_the_next_call_works(
    manager, monkeypatch, clock, streams
):
    def hang(*arguments):
        Path("pid").write_text(str(os.getpid()))
        Path("hanging").touch()
        time.sleep(600)

    def items():
        yield "fine"

    work = in_worker(items if streams else lambda: ["fine"])
    first_step = (
        "spaces.zero.client.allow"
        if environment.is_emulated()
        else "gpu_dash.runners.workers.child_loop.serve"
    )
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as caller:
        patch.setattr(first_step, hang)
        result = caller.submit(lambda: list(work()))
        eventually(Path("hanging").exists)
        eventually(lambda: clock.advance(100) or result.done())
    with pytest.raises(WorkerDied, match="had not started the call after 300 s"):
        result.result()

    eventually(lambda: not alive(int(Path("pid").read_text())))
    everything_comes_back(manager)
    assert list(work()) == ["fine"]
    assert outcomes(manager) == ["worker_died", "ok"]


def test_the_limit_on_starting_does_not_cut_a_call_that_has_started(manager, clock):
    with ThreadPoolExecutor(1) as caller:
        result = caller.submit(in_worker(lambda: eventually(Path("done").exists), time_limit=600))
        eventually(lambda: states(manager) == ["running"])
        clock.advance(START_LIMIT_S + 1)
        Path("done").touch()

    assert result.result() and outcomes(manager) == ["ok"]
