import dataclasses
import sqlite3
import threading
import time
from contextlib import closing, suppress

import pytest
from support.processes import python
from support.waiting import eventually

from gpu_dash import CallRecord, GPUResourceManager, Settings, zerogpu_decorator
from gpu_dash.history import Sample, Store, recorder
from gpu_dash.insights import summaries


def record(id, started_at, outcome="ok", **fields):
    return CallRecord(
        id=str(id), function="f", outcome=outcome, priority="low", started_at=started_at, **fields
    )


def test_calls_and_samples_outlast_the_process(tmp_path):
    for _ in range(2):
        python("from gpu_dash import zerogpu_decorator; zerogpu_decorator(len)('')")

    with closing(Store(tmp_path / "home/history.sqlite3")) as store:
        assert [call.function for call in store.latest_calls(10)] == ["len", "len"]
        assert store.query("SELECT count(*) FROM samples WHERE device = 'cpu' AND used_mb > 0")[0][0] >= 2


def test_a_record_comes_back_whole_and_only_once():
    full = record(
        1, 5.0, "error", cold=False, memory_shared=True, run_s=0.5, requested_s=9, error="é", traceback="t"
    )
    with closing(Store(None)) as store:
        store.add([full, full], [])

        assert [repr(call) for call in store.latest_calls(5)] == [repr(full)]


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
    assert dataclasses.replace(stored, error="my-secret") == manager.recent_calls()[0]


def newer_format(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")


@pytest.mark.parametrize("spoil", [lambda path: path.write_bytes(b"not a database" * 100), newer_format])
def test_a_file_that_cannot_be_used_is_left_alone_and_calls_go_on(tmp_path, manager, spoil):
    path = tmp_path / "home/history.sqlite3"
    path.parent.mkdir()
    spoil(path)
    before = path.read_bytes()

    assert zerogpu_decorator(len)("ab") == 2
    assert len(manager._engine.history.store().latest_calls(5)) == 1
    assert "cannot be opened" in manager._engine.history.problem
    assert path.read_bytes() == before


def test_a_stalled_disk_delays_no_call_and_what_overflows_is_counted(manager, monkeypatch):
    stalled, freed, add = threading.Event(), threading.Event(), Store.add
    monkeypatch.setattr(recorder, "_BUFFER", 5)
    monkeypatch.setattr(Store, "add", lambda *args: (stalled.set(), freed.wait(), add(*args)))
    manager._engine.history.start()
    stalled.wait()

    assert [zerogpu_decorator(len)("a") for _ in range(8)] == [1] * 8
    freed.set()
    assert len(manager._engine.history.store().latest_calls(10)) == 5
    assert manager.get_statistics()["dropped_records"] == 3


def test_records_wait_out_a_full_disk(manager):
    history = manager._engine.history
    store = history.store()
    store.query("PRAGMA query_only = ON")
    zerogpu_decorator(len)("")
    eventually(lambda: history.problem)

    store.query("PRAGMA query_only = OFF")
    eventually(lambda: store.latest_calls(5) and history.problem is None)


def test_old_history_is_dropped_after_the_retention(tmp_path):
    now = time.time()
    with closing(Store(tmp_path / "home/history.sqlite3")) as store:
        store.add([record("old", now - 3 * 86_400), record("new", now - 86_400)], [])
        history = GPUResourceManager(False, settings=Settings(retention_days=2))._engine.history
        history.start()

        eventually(lambda: [call.id for call in store.latest_calls(5)] == ["new"])


def test_summaries_count_every_call_in_a_bounded_number_of_points():
    calls = [record(i, 10_000 + i, "error" if i % 10 == 0 else "ok", run_s=i % 7) for i in range(5000)]
    with closing(Store(None)) as store:
        store.add(calls, [Sample(10_000 + i, "cpu", i, 0) for i in range(5000)])
        window = summaries.window(store, 3600, now=15_000)
        counts, times = summaries.counts(store, window), summaries.run_times(store, window)

        assert sum(count.calls for count in counts if count.outcome == "error") == 360
        assert sum(count.calls for count in counts) == sum(point.calls for point in times) == 3600
        assert len(counts) <= 122 and len(times) <= 802 and len(summaries.levels(store, window)) <= 401
        assert max(point.value for point in times) == 6
        assert summaries.window(store, 86_400, now=15_000).since == 9995
