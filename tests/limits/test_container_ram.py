"""The guard reads files that stand for the kernel's. Each test writes the usage that it wants seen."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest
from support.clock import wait_for_watchdogs
from support.waiting import eventually, everything_comes_back, outcomes, states
from support.work import MB

from gpu_dash import MemoryLimitExceeded
from gpu_dash.devices import cgroups
from gpu_dash.limits import container_ram
from gpu_dash.runners.workers import parent

pytestmark = pytest.mark.everywhere


@pytest.fixture
def use(tmp_path, monkeypatch):
    """Set how much of a 1,000 MB container is in use."""
    group = tmp_path / "sys/fs/cgroup"
    group.mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    (group / "memory.max").write_text(str(1000 * MB))

    def use(megabytes, cache_mb=0):
        for name, text in (
            ("memory.stat", f"inactive_file {cache_mb * MB}"),
            ("memory.current", megabytes * MB),
        ):
            (new := group / uuid.uuid4().hex).write_text(str(text))
            new.replace(group / name)

    use(100)
    monkeypatch.setattr(container_ram._guard, "groups", cgroups.find_limits(tmp_path))
    return use


def hold():
    eventually(Path("done").exists, 60)


def test_the_newest_call_of_the_lowest_priority_is_stopped_and_its_record_says_so(
    manager, decorate, runner, use, monkeypatch
):
    def greedy():
        try:
            hold()
        finally:
            use(100)

    # A killed worker cannot lower the usage, which has to fall before its call is released.
    end = parent.RemoteCall._end
    monkeypatch.setattr(parent.RemoteCall, "_end", lambda *arguments: (use(100), end(*arguments)))

    calls = [("low", hold, "older"), ("low", greedy, "newer"), ("high", hold, "newest")]
    calls = calls[1:] if runner == "zerogpu" else calls  # The emulator has two GPUs.
    with ThreadPoolExecutor(3) as callers:
        try:
            results = {}
            for priority, function, name in calls:
                results[name] = callers.submit(decorate(function, priority=priority, name=name))
                eventually(lambda: states(manager) == ["running"] * len(results))
            wait_for_watchdogs()
            use(950)
            (record,) = eventually(lambda: manager.recent_calls()[-1:])
        finally:
            Path("done").touch()

    assert (record.function, record.outcome) == ("newer", "memory_limit")
    assert "the container had 50 MB of its 1000 MB" in record.error and "container" in record.error_type
    assert isinstance(results["newer"].exception(), MemoryLimitExceeded)
    assert outcomes(manager).count("ok") == len(calls) - 1
    everything_comes_back(manager)


def test_a_reading_taken_just_before_the_stopped_call_ends_stops_no_other(monkeypatch):
    older, newer = (Mock(display_state="running", made_at=at, released=False) for at in (1, 2))
    for call in (older, newer):
        call.status.ended_at, call.spec.priority = None, "low"
    readings = iter([900, 50, 50, 900, 50])

    def free(exact_below):
        if newer.stop_at_once.called:
            newer.released, newer.display_state = True, "ended"
        return next(readings) * MB

    guard = container_ram._ContainerGuard()
    guard.groups = [Mock(limit=1000 * MB, free=free)]
    monkeypatch.setattr(container_ram, "watchdog", Mock())
    monkeypatch.setattr(container_ram, "_sources", {lambda: Mock(calls=lambda: [older, newer])})
    monkeypatch.setattr(container_ram._guard, "groups", [])

    for _ in range(4):
        guard.check(0)
    assert (newer.stop_at_once.call_count, older.stop_at_once.call_count) == (1, 0)
    guard.check(0)  # This shortage is a new one.
    assert older.stop_at_once.call_count == 1


def test_page_cache_stops_no_call(manager, decorate, use):
    with ThreadPoolExecutor(1) as caller:
        caller.submit(decorate(hold))
        eventually(lambda: states(manager) == ["running"])
        wait_for_watchdogs()
        use(1000, cache_mb=600)
        wait_for_watchdogs()
        Path("done").touch()

    assert outcomes(manager) == ["ok"]


def test_an_app_that_idles_close_to_its_limit_still_runs_calls_until_they_take_what_is_left(
    manager, decorate, use
):
    use(960)
    wait_for_watchdogs()
    with ThreadPoolExecutor(1) as caller:
        result = caller.submit(decorate(hold))
        eventually(lambda: states(manager) == ["running"])
        wait_for_watchdogs()
        assert states(manager) == ["running"]
        use(990)

    assert isinstance(result.exception(), MemoryLimitExceeded)
