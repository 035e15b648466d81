"""Retention under a wrong clock, after a long pause, and after a backup is restored."""

import collections
import math
import shutil
import time
from contextlib import closing
from unittest import mock

import pytest
from support.history import call, counted, ids
from support.waiting import eventually

from gpu_dash import GPUResourceManager, Settings, zerogpu_decorator
from gpu_dash.core.clock import DAY_S
from gpu_dash.history import Sample, Store, pruning, rollups
from gpu_dash.history.archive import segments
from gpu_dash.history.archive.sync import Archiver
from gpu_dash.history.recovery import LocalStore
from gpu_dash.history.retention_clock import RetentionClock, clock_for
from gpu_dash.history.rows import Batch, peaks_from

RETENTION_S = 90 * DAY_S


@pytest.fixture
def path(tmp_path):
    return tmp_path / "home/history.sqlite3"


def run_app(name, days_ahead=0):
    """Start an app with its clock shifted, make one call, and let it prune and sync twice."""
    system_time = time.time
    clock_for.cache_clear()  # As in a new process.
    with mock.patch("time.time", lambda: system_time() + days_ahead * DAY_S):
        manager = GPUResourceManager(False)
        zerogpu_decorator(len, name=name, manager=manager)("")
        history = manager._engine.history
        for _ in range(2):
            if history.archiver:
                assert history.archiver.restored.wait(20)
                history.archiver.sync()
            history._prune(history.store())
        history.close()


def stored(path):
    with closing(Store(path)) as store:
        return {call.function for call in store.latest_calls(100)}


def archived(bucket):
    return {
        call.function
        for each in segments.list_folder(bucket)
        for call in segments.read(each.path).batch.calls
    }


def rows_until(path, at):
    with closing(Store(path)) as store:
        return {
            table: set(store.query(f"SELECT * FROM {table} WHERE at BETWEEN :at - 8e6 AND :at", at=at))
            for table in ("slots", "visitor_days", "group_visitors", "levels", "starts")
        }


@pytest.mark.parametrize("days_ahead", [3, 91, 20_000, -20_000])
def test_one_start_with_a_wrong_clock_erases_no_row_of_the_store(path, days_ahead, caplog):
    now = time.time()
    calls = [call(days, "error", at=now - days * DAY_S - 60, function=f"{days}") for days in (89, 1, 0)]
    with closing(Store(path)) as store:
        store.add(Batch(calls, peaks_from([Sample(now - 60, "cpu", 1, 0)]), [now - 60]))
    before = rows_until(path, now)

    run_app("wrong", days_ahead)

    assert stored(path) == {"89", "1", "0", "wrong"} and rows_until(path, now) == before
    assert caplog.text.count("days ahead of the newest history") == (days_ahead > 90)


@pytest.mark.parametrize("days_ahead", [91, -91])
@pytest.mark.parametrize("wiped", [False, True], ids=["kept disk", "wiped disk"])
def test_one_start_with_a_wrong_clock_erases_nothing_in_the_archive(bucket, path, wiped, days_ahead):
    for name, days in [("first", 0), ("wrong", days_ahead), ("last", 0)]:
        if wiped:
            shutil.rmtree(path.parent, ignore_errors=True)
        run_app(name, days)
        assert archived(bucket) == stored(path) >= {"first", name}


def test_merging_under_a_wrong_clock_keeps_the_fine_chart_steps(bucket, path):
    at = time.time() - 60
    for device in ("cpu", "cuda:0"):
        segments.write(bucket, Batch(peaks=peaks_from([Sample(at, device, 1, 0)])))

    run_app("wrong", 91)

    merged = segments.read(segments.list_folder(bucket)[0].path).batch
    assert set(merged.peaks) == set(peaks_from([Sample(at, device, 1, 0) for device in ("cpu", "cuda:0")]))


def test_history_expires_on_a_disk_that_each_restart_wipes(bucket, path):
    kept = []
    for day in (0, 89.5, 91, 300, 300.1):
        shutil.rmtree(path.parent, ignore_errors=True)
        run_app(f"{day}", day)
        kept.append(sorted(map(float, archived(bucket))))
        assert stored(path) == archived(bucket)

    assert kept == [[0], [0, 89.5], [89.5, 91], [89.5, 91, 300], [300, 300.1]]


def test_a_second_manager_does_not_confirm_the_clock(path):
    with closing(Store(path)) as store:
        store.add(Batch([call("old", at=time.time() - 100 * DAY_S)]))
        for starts in (1, 2):
            history = GPUResourceManager(False)._engine.history
            history.start()
            eventually(lambda n=starts: store.query("SELECT count(*) FROM starts") == [(n,)])
            history.close()

        assert ids(store) == ["old"]


@pytest.fixture
def clocks(monkeypatch):
    """Gives a function that moves the system clock and the monotonic one on by some days."""
    shifts = {"time": 0, "monotonic": 0}

    class Shifted:
        time = staticmethod(lambda: 1e9 + shifts["time"] * DAY_S)
        monotonic = staticmethod(lambda: shifts["monotonic"] * DAY_S)

    def move(system, real):
        shifts.update(time=shifts["time"] + system, monotonic=shifts["monotonic"] + real)

    monkeypatch.setattr("gpu_dash.history.retention_clock.time", Shifted)
    return move


def test_a_jump_while_the_app_runs_is_trusted_only_after_the_whole_retention(clocks):
    clock, days = RetentionClock(), []
    for system, real in [(200, 200), (1000, 0), (89, 89), (2, 2), (0, 0), (1000, 0)]:
        clocks(system, real)
        days.append((clock.now(RETENTION_S) - 1e9) / DAY_S)

    assert days == [200, 200, 289, 291, 1291, 1291]


def test_the_size_cap_and_the_fine_chart_steps_keep_up_while_the_clock_is_in_doubt():
    now = time.time()
    trusted = now - 50 * DAY_S
    with closing(Store(None)) as store:
        store.add(Batch([call(n, at=now - 3000 + n, traceback="x" * 900) for n in range(2000)]))
        store.query("INSERT INTO levels VALUES (5, :at, 'cpu', 1, 0, 0)", at=int(now - DAY_S))
        store._db.commit()
        pruning.prune(store, 0, math.inf, trusted)
        assert store.query("SELECT * FROM levels") == []

        pruning.prune(store, 0, 2**20, trusted)
        assert store.size_bytes() <= 2**20 and ids(store)[-1] == "1999"


def test_a_backup_is_taken_in_after_a_wrong_clock_has_erased_everything(bucket, path):
    run_app("first")
    shutil.copytree(bucket, "backup")
    for _ in range(2):
        run_app("wrong", 91)
    assert stored(path) == archived(bucket) == {"wrong"}

    shutil.copytree("backup", bucket, dirs_exist_ok=True)
    run_app("last")

    assert stored(path) == archived(bucket) == {"first", "wrong", "last"}


def test_calls_that_are_taken_in_again_are_counted_once(bucket, path):
    now = time.time()
    calls = [call(f"{n:04}", "error", at=now - 3000 + n) for n in range(2500)]
    with closing(LocalStore(path)) as local:
        store = local.store()
        store.add(Batch(calls))
        Archiver(bucket, Settings(), local, list).sync()
        pruning.prune(store, calls[1000].started_at, math.inf, now)

        Archiver(bucket, Settings(), local, list).sync()

        store.rollups.finish_rebuild()
        assert len(ids(store)) == counted(store) == 2500
        assert store.query("SELECT sum(calls) FROM visitor_days") == [(2500,)]
        by_width = collections.Counter()
        for width, *packed in store.query(
            "SELECT width, kinds, figures, run_times FROM slots WHERE outcome = 'error'"
        ):
            by_width[width] += sum(rollups.SlotTotals.unpack(*packed).kinds.values())
        assert by_width == dict.fromkeys(rollups.WIDTHS, 2500)


def test_a_store_at_its_size_cap_does_not_take_in_what_it_dropped(bucket, path):
    now = time.time()
    with closing(LocalStore(path)) as local:
        store = local.store()
        store.add(Batch([call(n, at=now - 3000 + n, traceback="x" * 900) for n in range(2000)]))
        Archiver(bucket, Settings(), local, list).sync()
        pruning.prune(store, 0, 2**20, now)
        kept = ids(store)

        Archiver(bucket, Settings(max_history_mb=1), local, list).sync()

        assert ids(store) == kept
