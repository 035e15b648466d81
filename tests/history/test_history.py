"""The local store, and what becomes of calls when its disk fails."""

import math
import shutil
import sqlite3
import threading
import time
from contextlib import closing, suppress

import pytest
from support.history import call, counted, ids
from support.processes import python
from support.waiting import eventually

from gpu_dash import GPUResourceManager, Settings, zerogpu_decorator
from gpu_dash.core.clock import DAY_S
from gpu_dash.history import Store, fork_lock, pruning, recorder, recovery
from gpu_dash.history.rows import Batch


@pytest.fixture
def path(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home/history.sqlite3"


def test_calls_samples_and_starts_outlast_the_process(path):
    for _ in range(2):
        python("from gpu_dash import zerogpu_decorator; zerogpu_decorator(len, time_limit=9)('')")

    with closing(Store(path)) as store:
        assert [(call.function, call.time_limit_s) for call in store.latest_calls(10)] == [("len", 9)] * 2
        assert store.query("SELECT count(*) FROM levels WHERE device = 'cpu' AND used_mb > 0")[0][0] >= 4
        assert store.query("SELECT count(*) FROM starts") == [(2,)]


def test_a_call_comes_back_whole_and_is_counted_once():
    full = call(
        1, "error", cold=False, memory_shared=True, run_s=0.1 + 0.2, requested_s=9, error="é\0", traceback="t"
    )
    with closing(Store(None)) as store:
        store.add(Batch([full, full]))
        store.add(Batch([full]), archived=True)

        assert repr(store.calls_after(0, "", 5)) == repr([full]) and counted(store) == 1


@pytest.mark.parametrize("kept", [False, True])
def test_error_text_stays_off_the_disk_unless_a_setting_keeps_it(tmp_path, kept):
    manager = GPUResourceManager(False, settings=Settings(store_error_text=kept))

    @zerogpu_decorator(manager=manager)
    def fail(prompt):
        try:
            int(prompt)
        except ValueError as error:
            raise RuntimeError(prompt) from error

    with suppress(RuntimeError):
        fail("my-" + "secret")
    (stored,) = manager._engine.history.store().latest_calls(5)

    assert "ValueError" in stored.traceback and "RuntimeError" in stored.traceback
    assert any(b"my-secret" in path.read_bytes() for path in (tmp_path / "home").iterdir()) == kept
    assert stored.error == ("my-secret" if kept else None) and manager.recent_calls()[0].error == "my-secret"


def test_a_store_of_a_newer_format_is_left_untouched_and_calls_go_on(path, manager):
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    before = path.read_bytes()

    assert zerogpu_decorator(len)("ab") == 2
    assert counted(manager._engine.history.store()) == 1
    assert "from a newer gpu_dash" in manager._engine.history.local.problem
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("intact_pages", [0, 1, 4], ids=["header", "schema", "rows"])
def test_a_damaged_store_is_set_aside_and_reported_and_a_new_one_begun(path, manager, intact_pages, caplog):
    with closing(Store(path)) as store:
        store.add(Batch([call(number) for number in range(200)]))
    whole = path.read_bytes()
    damaged = whole[: 4096 * intact_pages].ljust(len(whole), b"\xa5")
    path.write_bytes(damaged)
    history = manager._engine.history

    assert zerogpu_decorator(len)("ab") == 2
    eventually(lambda: history.local.set_aside and counted(history.store()) == 1)

    (aside,) = path.parent.glob("*.damaged-*.sqlite3")
    assert aside.read_bytes() == damaged and aside.name in caplog.text and history.local.on_disk


def test_calls_made_while_the_home_cannot_be_opened_are_stored_once_it_can(tmp_path, manager, clock):
    (tmp_path / "home").touch()
    history = manager._engine.history
    zerogpu_decorator(len)("")
    assert counted(history.store()) == 1 and "cannot be opened" in history.local.problem

    (tmp_path / "home").unlink()
    clock.advance(recovery.RETRY_S)

    assert counted(history.store()) == 1 and history.local.on_disk and history.local.problem is None


def test_a_home_that_is_deleted_under_the_app_is_made_again_with_its_calls(path, manager):
    history = manager._engine.history
    zerogpu_decorator(len)("")
    history.store()

    path.parent.rename("gone")
    shutil.rmtree("gone")
    zerogpu_decorator(len)("")

    assert counted(history.store()) == 2 and path.exists()


def test_a_stalled_disk_delays_no_call_and_what_overflows_is_counted(manager, monkeypatch):
    stalled, freed, add = threading.Event(), threading.Event(), Store.add
    monkeypatch.setattr(recorder, "_BUFFER_SIZE", 5)
    monkeypatch.setattr(Store, "add", lambda *args: (stalled.set(), freed.wait(), add(*args)))
    manager._engine.history.start()
    stalled.wait()

    assert [zerogpu_decorator(len)("a") for _ in range(8)] == [1] * 8
    freed.set()
    assert counted(manager._engine.history.store()) == 5
    assert manager.get_statistics()["dropped_records"] == 3


@pytest.mark.parametrize(
    ("spoil", "cure", "why"),
    [
        ("query_only = ON", "query_only = OFF", "readonly"),
        ("max_page_count = 1", "max_page_count = 9999", "full"),
    ],
)
def test_records_wait_out_a_read_only_or_full_disk(manager, monkeypatch, spoil, cure, why):
    monkeypatch.setattr(recorder, "WRITE_EVERY_S", 0.01)
    history = manager._engine.history
    store = history.store()
    store.query(f"PRAGMA {spoil}")
    assert [zerogpu_decorator(len)("a") for _ in range(100)] == [1] * 100
    eventually(lambda: why in (history.local.problem or ""))

    store.query(f"PRAGMA {cure}")
    eventually(lambda: counted(store) == 100 and history.local.problem is None)


def test_old_history_is_dropped_after_the_retention(path):
    now = time.time()
    with closing(Store(path)) as store:
        store.add(Batch([call("old", at=now - 4 * DAY_S), call("new", at=now - DAY_S)]))
        manager = GPUResourceManager(False, settings=Settings(retention_days=2))
        manager._engine.start()

        eventually(lambda: ids(store) == ["new"] and counted(store) == 1)


def test_the_recorder_writes_and_prunes_on_its_schedule(path, manager, clock, monkeypatch):
    assert recorder.WRITE_EVERY_S < 1  # The docs promise that `kill -9` loses under a second.
    monkeypatch.setattr(recorder, "WRITE_EVERY_S", 600)
    with closing(Store(path)) as store:
        manager._engine.start()
        eventually(lambda: manager._engine.history.disk_mb)
        store.add(Batch([call("expired", at=time.time() - 100 * DAY_S), call("kept", at=time.time() - 99)]))
        zerogpu_decorator(len)("")
        assert "len" not in store.function_names()

        def functions():
            clock.advance(600)
            return [call.function for call in store.latest_calls(9)]

        eventually(lambda: functions() == ["len", "f"])


def test_the_size_cap_drops_the_oldest_calls_and_they_are_not_counted_again(path):
    now = time.time()
    calls = [call(f"{number:05}", at=now - 5000 + number, traceback="x" * 400) for number in range(5000)]
    with closing(Store(path)) as store:
        store.add(Batch(calls))
        pruning.prune(store, 0, 2**20, now)
        kept, before = ids(store), counted(store)
        store.add(Batch(calls), archived=True)

        assert (
            500 < len(kept) < 2500 and kept[-1] == "04999" and (ids(store), counted(store)) == (kept, before)
        )
    assert path.stat().st_size <= 2**20


def test_the_size_cap_counts_the_roll_ups_and_keeps_the_newest_calls():
    now = time.time()
    with closing(Store(None)) as store:
        store.add(Batch([call(f"{n:04}", at=now - 14_000 + 5 * n, run_s=1) for n in range(2800)]))
        pruning.prune(store, 0, 2**19, now)

        assert len(ids(store)) > 300 and ids(store)[-1] == "2799" and store.size_bytes() <= 2**19


def test_calls_that_were_dropped_are_not_counted_again_when_they_come_from_memory():
    calls = [call(number, at=time.time() - 100 + number) for number in range(10)]
    with closing(Store(None)) as store, closing(Store(None)) as in_memory:
        for each in (store, in_memory):
            each.add(Batch(calls))
        pruning.prune(store, calls[5].started_at, math.inf, time.time())
        before = counted(store)

        in_memory.move_into(store)

        assert counted(store) == before and len(ids(store)) == 5


def test_odd_values_keep_no_other_call_out_of_the_store(manager):
    with suppress(ZeroDivisionError):
        zerogpu_decorator(lambda: exec(compile("1 / 0", "caf\udce9.py", "exec")))()
    zerogpu_decorator(len, time_limit=1e30)("")
    zerogpu_decorator(len)("")

    assert counted(manager._engine.history.store()) + manager.get_statistics()["dropped_records"] == 3
    assert {call.outcome for call in manager._engine.history.store().latest_calls(5)} == {"ok", "error"}


def test_a_fork_waits_until_no_thread_of_ours_is_inside_sqlite(manager, monkeypatch):
    monkeypatch.setattr(fork_lock, "_FORK_WAIT_S", 30)
    store, inside = manager._engine.history.store(), threading.Event()

    def linger():
        inside.set()
        eventually(lambda: store._lock._waiting_forks)
        inside.clear()

    store._db.create_function("linger", 0, linger)
    threading.Thread(target=store.query, args=("SELECT linger()",)).start()
    inside.wait()

    assert not zerogpu_decorator(inside.is_set, isolate=True)()
