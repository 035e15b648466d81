"""The programs that a call starts: which of them end with it, and whose RAM they use."""

import asyncio
import contextlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from support.processes import alive
from support.waiting import eventually, everything_comes_back, outcomes
from support.work import fill, spin

from gpu_dash import MemoryLimitExceeded, TimeLimitExceeded, current_context, zerogpu_decorator

FAMILY = "sleep 60 & echo $$ $! > pids.new; mv pids.new pids; echo started; wait"
"""A shell that waits for a child of its own."""


@pytest.fixture
def past_its_limit(clock):
    """A block whose call reaches its 0.5 s time limit once the file `pids` exists."""

    @contextlib.contextmanager
    def block():
        with clock.skipping(0.5, once=Path("pids").exists), pytest.raises(TimeLimitExceeded):
            yield

    return block()


def family_has_ended():
    pids = [int(pid) for pid in Path("pids").read_text().split()]
    return len(pids) == 2 and eventually(lambda: not any(map(alive, pids)), timeout=10)


def run():
    subprocess.run(FAMILY, shell=True)


def capture():
    subprocess.run(FAMILY, shell=True, capture_output=True)


def poll():
    program = subprocess.Popen(FAMILY, shell=True, start_new_session=True)
    while program.poll() is None:
        time.sleep(0.01)


def system():
    os.system(FAMILY)


def read_a_pipe():
    os.popen(FAMILY).read()


def run_with_a_timeout():
    subprocess.run(FAMILY, shell=True, timeout=50)


async def await_a_thread():
    await asyncio.to_thread(run)


async def await_it():
    await (await asyncio.create_subprocess_shell(FAMILY)).wait()


@pytest.mark.everywhere
@pytest.mark.parametrize("wait", [run, capture, poll, system, read_a_pipe, run_with_a_timeout])
def test_a_program_that_the_call_waits_for_ends_with_its_children(manager, decorate, past_its_limit, wait):
    with past_its_limit:
        decorate(wait, time_limit=0.5)()

    assert family_has_ended()
    everything_comes_back(manager)


@pytest.fixture
def slow_watchdogs(monkeypatch):
    """As on a busy machine, the watchdogs list processes so slowly that an interrupted call ends first."""
    list_children = psutil.Process.children

    def children(process, recursive=False):
        if threading.current_thread().name in ("gpu-dash-watchdog", "gpu-dash-meters"):
            time.sleep(0.15)
        return list_children(process, recursive)

    monkeypatch.setattr(psutil.Process, "children", children)


@pytest.mark.everywhere
def test_no_child_is_left_when_the_worker_ends_before_its_watchdog_is_done(
    decorate, past_its_limit, slow_watchdogs
):
    with past_its_limit:
        decorate(run_with_a_timeout, time_limit=0.5)()

    assert family_has_ended()


def test_no_child_is_left_when_both_watchdogs_stop_the_call(manager, slow_watchdogs):
    held = []

    def grow():
        eventually(Path("pids").exists)
        held.append(fill(200))

    @zerogpu_decorator(memory_mb=50)
    def grow_while_waiting():
        threading.Thread(target=grow).start()
        run_with_a_timeout()

    with pytest.raises(MemoryLimitExceeded):
        grow_while_waiting()

    assert family_has_ended()


@pytest.mark.parametrize("seconds", [0, 0.1, 0.35])
def test_no_child_is_left_when_the_calls_own_cleanup_kills_the_program(
    manager, past_its_limit, slow_watchdogs, seconds
):
    """The watchdog looks at the programs every 0.2 s. The call ends after one look, or during a later one."""

    @zerogpu_decorator(time_limit=0.5)
    def kill_it():
        program = subprocess.Popen(FAMILY, shell=True)
        try:
            spin()
        finally:
            program.kill()
            time.sleep(seconds)

    with past_its_limit:
        kill_it()

    assert family_has_ended()


@pytest.mark.parametrize("wait", [await_it, await_a_thread])
def test_a_program_that_a_coroutine_awaits_ends_too(manager, past_its_limit, wait):
    async def main():
        with past_its_limit:
            await zerogpu_decorator(wait, time_limit=0.5)()
        assert await asyncio.to_thread(family_has_ended)

    asyncio.run(main())


@pytest.mark.everywhere
def test_a_program_that_a_closed_stream_was_reading_ends_too(manager, decorate):
    def lines():
        program = subprocess.Popen(FAMILY, shell=True, stdout=subprocess.PIPE)
        yield from program.stdout

    with contextlib.closing(decorate(lines)()) as stream:
        assert next(stream) == b"started\n"

    assert family_has_ended()
    everything_comes_back(manager)


def test_a_program_that_the_app_keeps_or_has_let_go_stays(manager, past_its_limit):
    kept, let_go = {"deep": []}, []

    def start_servers(older):
        server = subprocess.Popen(["sleep", "60"])
        kept["deep"].append(server)
        let_go.append(psutil.Process(subprocess.Popen(["sleep", "60"]).pid))
        Path("pids").touch()
        spin()

    with subprocess.Popen(["sleep", "60"]) as older:
        try:
            with past_its_limit:
                zerogpu_decorator(start_servers, time_limit=0.5)(older)
            everything_comes_back(manager)
            assert [alive(program.pid) for program in (older, *kept["deep"], *let_go)] == [True] * 3
        finally:
            for program in (older, *kept["deep"], *let_go):
                program.kill()
                program.wait()


def convert(megabytes, seconds):
    """Run a shell whose own child holds the memory."""
    code = f"import time; held = [b'x' * 2**20 for _ in range({megabytes})]; time.sleep({seconds})"
    return subprocess.call(["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", code])


def test_in_a_worker_childrens_ram_counts(manager):
    limited = zerogpu_decorator(convert, memory_mb=150, isolate=True)

    assert limited(80, 1) == 0
    assert manager.recent_calls()[0].peak_memory_mb == pytest.approx(85, abs=15)
    with pytest.raises(MemoryLimitExceeded):
        limited(250, 30)
    assert outcomes(manager) == ["ok", "memory_limit"]


def test_the_weights_that_a_forked_child_shares_do_not_count(manager):
    weights = fill(300)

    @zerogpu_decorator(memory_mb=50, isolate=True)
    def fork():
        if (pid := os.fork()) == 0:
            time.sleep(0.5)
            os._exit(weights.count(b"y"))
        return os.waitpid(pid, 0)[1]

    assert fork() == 0


@pytest.mark.everywhere
@pytest.mark.parametrize("start", [run, poll])
@pytest.mark.parametrize("step", ["_close_pipe_fds", "_execute_child"])
def test_a_stop_that_comes_while_popen_starts_a_program_ends_it(
    manager, decorate, past_its_limit, monkeypatch, start, step
):
    original = getattr(subprocess.Popen, step)

    def pause_after(*given):
        original(*given)
        eventually(lambda: current_context().cancelled)

    monkeypatch.setattr(subprocess.Popen, step, pause_after)
    with past_its_limit:
        decorate(start, time_limit=0.5)()

    assert family_has_ended()
    everything_comes_back(manager)
