"""One thread replaces the store while another is using it."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support.history import archived, call, counted, ids, record
from support.stats import act, dashboard_for, parts_of, words

from gpu_dash.core.records import CallDetails
from gpu_dash.history import Store, recovery
from gpu_dash.history.rows import Batch


@pytest.fixture
def history(bucket, tmp_path, manager, monkeypatch, caplog):
    """A history with one call in a store in memory. Its threads are not started."""
    monkeypatch.setattr(recovery, "RETRY_S", 0)
    (tmp_path / "home").touch()
    history = manager._engine.history
    history.add(record("first"), CallDetails())
    assert ids(history.store()) == ["first"] and not history.local.on_disk
    caplog.clear()
    yield history
    history.local.close()


@pytest.fixture
def replace_before(history, tmp_path, monkeypatch):
    """Have another thread move the store to the disk, just before the next call of a method of it."""

    def replace_before(name):
        store = history.local.store()

        def replace_first(*args, **kwargs):
            delattr(store, name)
            (tmp_path / "home").unlink()
            with ThreadPoolExecutor(1) as other:
                assert other.submit(history.local.store).result() is not store
            return getattr(store, name)(*args, **kwargs)

        setattr(store, name, replace_first)

    return replace_before


def test_a_write_goes_on_in_the_new_store_with_no_warning(history, replace_before, logged_here):
    replace_before("add")
    history.add(record("second"), CallDetails())

    assert ids(history.store()) == ["first", "second"]
    assert history.local.on_disk and history.local.problem is None and not logged_here()


def test_a_call_that_is_written_just_after_the_last_row_was_moved_is_not_lost(history, tmp_path):
    old, is_writing, has_moved, has_written = history.local.store(), *(threading.Event() for _ in range(3))

    def add(batch):
        is_writing.set()
        assert has_moved.wait(20)
        try:
            Store.add(old, batch)
        finally:
            has_written.set()

    def unarchived(limit):
        if not any(batch := Store.unarchived(old, limit)):
            has_moved.set()
            assert has_written.wait(20)
        return batch

    old.add, old.unarchived = add, unarchived
    history.add(record("second"), CallDetails())
    with ThreadPoolExecutor(1) as writer:
        written = writer.submit(history.store)
        assert is_writing.wait(20)
        (tmp_path / "home").unlink()
        history.local.store()

    assert ids(written.result()) == ["first", "second"] and counted(written.result()) == 2


@pytest.mark.parametrize("method", ["unarchived", "size_bytes"], ids=["sending", "restoring"])
def test_a_sync_goes_on_in_the_new_store_with_no_warning(
    history, replace_before, bucket, logged_here, method
):
    replace_before(method)

    history.archiver.sync()

    assert history.local.on_disk and history.archiver.has_read_all and not logged_here()
    assert [each.id for each in archived(bucket)] == ["first"]


def test_a_learner_is_fitted_from_the_new_store_with_no_warning(
    history, replace_before, manager, logged_here
):
    details = CallDetails()
    details.setup = "code"
    history.add(record("timed", run_s=1), details)
    learner = manager._engine.learning.learner_for("f", "code")
    replace_before("latest_runs")

    manager._engine.learning.catch_up(history.store)

    assert history.local.on_disk and learner.calls == 1 and not logged_here()


def test_an_export_goes_on_in_the_new_store(history, replace_before, manager):
    replace_before("first_at")

    assert act(dashboard_for(manager), "export", format="jsonl")["calls"] == 1 and history.local.on_disk


def test_a_page_says_that_history_has_moved(history, replace_before, manager):
    replace_before("first_at")

    page = words(parts_of(act(dashboard_for(manager)))["page"])

    assert "History has just moved" in page and "could not be drawn" not in page


def test_a_move_that_fails_leaves_the_store_usable_and_every_row_still_to_be_archived():
    with closing(Store(None)) as source, closing(Store(None)) as target, ThreadPoolExecutor(1) as other:
        source.add(Batch([call(number) for number in range(1500)]))

        def add_and_fill_the_disk(batch, **options):
            Store.add(target, batch, **options)
            target.query("PRAGMA query_only = ON")

        target.add = add_and_fill_the_disk
        with pytest.raises(sqlite3.OperationalError):
            source.move_into(target)

        assert len(ids(target)) == 1000
        assert len(other.submit(source.unarchived, 5000).result().calls) == 1500
