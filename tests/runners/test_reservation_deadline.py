"""ZeroGPU's reservation is a deadline too. These run under the emulator, whose client scales by 1.5."""

import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gradio as gr
import pytest
from support.clock import wait_for_watchdogs
from support.processes import alive
from support.stats import running_calls
from support.waiting import eventually, everything_comes_back, outcomes, states

from gpu_dash import zerogpu_decorator

pytestmark = pytest.mark.zerogpu


@pytest.fixture(autouse=True)
def no_file_is_left(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    yield
    assert not list(tmp_path.glob("gpu-dash-*"))


def test_remaining_time_counts_to_the_reservations_end_from_before_the_cold_start(manager):
    allowed = zerogpu_decorator(
        lambda gpu_context: gpu_context.remaining_time + gpu_context.elapsed_time, duration=20
    )

    cold_s, warm_s = allowed(), allowed()

    startup_s = manager.recent_calls()[1].startup_s
    assert 28 - startup_s < cold_s < 30.05 - startup_s
    assert 28 < warm_s < 30.05


def test_remaining_time_counts_to_a_time_limit_that_comes_first(manager):
    remaining = zerogpu_decorator(lambda gpu_context: gpu_context.remaining_time, duration=20, time_limit=9)

    assert 8 < remaining() <= 9


def test_the_live_panel_shows_the_time_that_the_reservation_leaves(manager):
    hold = zerogpu_decorator(lambda: eventually(Path("done").exists), duration=20)
    with ThreadPoolExecutor(1) as caller:
        caller.submit(hold)
        eventually(lambda: states(manager) == ["running"])
        panel = running_calls(manager)
        Path("done").touch()

    assert 25 < float(re.search(r"s of ([\d.]+) s", panel)[1]) <= 30


def first_step(gpu_context):
    while gpu_context.remaining_time > 0.7:
        time.sleep(0.01)


def last_step():
    time.sleep(60)


@pytest.mark.parametrize("streams", [False, True])
def test_a_call_that_outlasts_it_keeps_its_last_stack_and_loses_its_programs(manager, streams):
    def work(gpu_context):
        Path("pid").write_text(str(subprocess.Popen(["sleep", "60"]).pid))
        first_step(gpu_context)
        last_step()

    def items(gpu_context):
        yield work(gpu_context)

    with pytest.raises(gr.Error, match="GPU task aborted"):
        list(zerogpu_decorator(items if streams else work, duration=2)())

    (record,) = manager.recent_calls()
    assert record.outcome == "reservation_exceeded"
    assert re.findall(r", in (\w+)", record.traceback) == ["items"] * streams + ["work", "last_step"]
    eventually(lambda: not alive(int(Path("pid").read_text())), timeout=5)
    everything_comes_back(manager)


def test_a_call_that_the_platform_lets_run_on_is_not_stopped(manager, monkeypatch, clock):
    from spaces.zero.api import APIClient

    schedule = APIClient.schedule
    monkeypatch.setattr(
        APIClient, "schedule", lambda api, **kw: schedule(api, **kw | {"duration_seconds": 60})
    )

    @zerogpu_decorator(duration=1)
    def late(gpu_context):
        eventually(Path("done").exists)
        wait_for_watchdogs()
        return gpu_context.remaining_time, gpu_context.cancelled

    with ThreadPoolExecutor(1) as caller:
        result = caller.submit(late)
        eventually(lambda: states(manager) == ["running"])
        for _ in range(3):
            clock.advance(1)
        Path("done").touch()

    assert result.result() == (0, False)
    assert outcomes(manager) == ["ok"]
