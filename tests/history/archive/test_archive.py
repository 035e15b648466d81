"""History that outlasts the local disk."""

import errno
import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest
from support.history import archived, call, counted, ids
from support.processes import environment, python, script
from support.waiting import eventually

from gpu_dash import GPUResourceManager, Settings, zerogpu_decorator
from gpu_dash.core.clock import DAY_S
from gpu_dash.history import Sample, Store
from gpu_dash.history.archive import segments, sync
from gpu_dash.history.archive.sync import Archiver
from gpu_dash.history.recovery import LocalStore
from gpu_dash.history.rows import Batch, peaks_from


def aged(path):
    os.utime(path, (0, 0))
    return path


def test_a_wiped_disk_is_restored_with_nothing_counted_twice(bucket, tmp_path):
    for runs in (1, 2, 3):
        python(f"""
            from support.history import counted
            from support.waiting import eventually
            from gpu_dash import get_gpu_manager, zerogpu_decorator
            for _ in range(5):
                zerogpu_decorator(len)("")
            store = get_gpu_manager()._engine.history.store
            eventually(lambda: store().query("SELECT count(*) FROM starts") == [({runs},)])
            eventually(lambda: counted(store()) == 5 * {runs})
        """)
        shutil.rmtree(tmp_path / "home")

    assert len(archived(bucket)) == 15


def test_segments_are_written_every_minute_while_the_app_runs(bucket, manager, clock):
    archiver = manager._engine.history.archiver
    manager._engine.start()
    assert archiver.restored.wait(20)

    def has_synced_since(at):
        clock.advance(1)  # The thread may have read the time just before the jump.
        return archiver.synced_at > at

    for count in (1, 2):
        zerogpu_decorator(len)("")
        called_at = time.time()
        assert archiver._send_at - clock.now() < 60
        clock.advance(sync.SYNC_EVERY_S)
        eventually(lambda at=called_at: has_synced_since(at))
        assert len({call.id for call in archived(bucket)}) == count


def signalled(number, before="", ready=lambda: True):
    """Signal an app that has ended two calls and is in a third, once `ready()`. Return its exit status."""
    app = script(f"""
        import os, pathlib, signal
        {before}
        from support.work import spin
        from gpu_dash import get_gpu_manager, zerogpu_decorator
        zerogpu_decorator(len)("")
        get_gpu_manager()._engine.history.archiver.restored.wait()
        zerogpu_decorator(len)("")
        zerogpu_decorator(lambda: (pathlib.Path("running").touch(), spin()))()
    """)
    with subprocess.Popen([sys.executable, app], env=environment(), stderr=subprocess.DEVNULL) as process:
        try:
            eventually(Path("running").exists)
            eventually(ready)
            process.send_signal(number)
            return process.wait(30)
        finally:
            process.kill()


def test_sigterm_archives_everything_and_still_ends_the_process(bucket):
    assert signalled(signal.SIGTERM) == -signal.SIGTERM
    assert sorted(call.outcome for call in archived(bucket)) == ["cancelled", "ok", "ok"]


def test_a_sigterm_handler_that_was_there_still_runs(bucket):
    assert signalled(signal.SIGTERM, "signal.signal(signal.SIGTERM, lambda *_: os._exit(7))") == 7
    assert len(archived(bucket)) == 2


def test_what_a_killed_process_left_is_in_the_store_and_is_archived_at_the_next_start(bucket, tmp_path):
    def has_stored_both():
        with closing(Store(tmp_path / "home/history.sqlite3")) as store:
            return counted(store) == 2

    assert signalled(signal.SIGKILL, ready=has_stored_both) == -signal.SIGKILL
    assert len(archived(bucket)) < 2

    manager = GPUResourceManager(False)
    manager._engine.start()

    eventually(lambda: manager._engine.history.archiver.synced_at)
    assert len(archived(bucket)) == counted(manager._engine.history.store()) == 2


@pytest.mark.parametrize("shared", ["home", "archive"])
def test_two_processes_may_share(bucket, tmp_path, shared):
    app = script("""
        from gpu_dash import zerogpu_decorator
        from gpu_dash.history import recorder
        from gpu_dash.history.archive import folder as archive, sync as archiver
        import time
        archiver.SYNC_EVERY_S = recorder.WRITE_EVERY_S = 0.01
        archive._MERGE_TODAY_AT = 4
        for _ in range(300):
            zerogpu_decorator(time.sleep)(0.003)
    """)
    homes = [str(tmp_path / ("home" if shared == "home" else f"home{number}")) for number in (1, 2)]
    apps = [subprocess.Popen([sys.executable, app], env=environment(GPU_DASH_HOME=home)) for home in homes]
    assert [app.wait(100) for app in apps] == [0, 0]

    assert len({call.id for call in archived(bucket)}) == 600
    with closing(LocalStore(Path(homes[0], "history.sqlite3"))) as local:
        Archiver(bucket, Settings(), local, list).sync()
        assert counted(local.store()) == len(ids(local.store())) == 600


def test_small_segments_are_merged_and_nothing_is_lost_or_doubled(bucket, replica):
    now = time.time()
    noon = now // DAY_S * DAY_S - DAY_S / 2
    for number in range(120):
        at = noon - number % 3 * DAY_S + number
        segments.write(bucket, Batch([call(number, at=at)], peaks_from([Sample(at, "cpu", number, 0)]), [at]))
    (first, one), (second, other) = replica(), replica()

    for each in (one, other, one, other, one, one):  # Both merge the same files.
        each.sync()
    third, late = replica()
    late.sync()

    assert len(segments.list_folder(bucket)) == 3 and len(archived(bucket)) == 120
    for store in (first, second, third):
        assert counted(store) == store.query("SELECT count(*) FROM starts")[0][0] == 120
        assert store.query("SELECT used_mb FROM levels WHERE width = 86400 ORDER BY 1") == [
            (117,),
            (118,),
            (119,),
        ]


def test_the_parts_of_a_merged_segment_are_kept_if_it_does_not_read_back(bucket, replica, monkeypatch):
    parts = {segments.write(bucket, Batch([call(n, at=time.time() // DAY_S * DAY_S - 99)])) for n in range(2)}
    write = segments.write_merged

    def write_nothing(*arguments):
        (path := write(*arguments)).write_bytes(b"")
        return path

    monkeypatch.setattr(segments, "write_merged", write_nothing)

    replica()[1].sync()

    assert parts < set(bucket.iterdir())


def test_replicas_that_take_turns_settle(bucket, replica):
    for number in range(6):
        segments.write(bucket, Batch([call(number, at=time.time() // DAY_S * DAY_S - 99)]))
    both, listings = [replica()[1], replica()[1]], []

    for each in both * 3:
        each.sync()
        listings.append(list(bucket.iterdir()))

    assert listings == [listings[0]] * 6 and len(archived(bucket)) == 6


def test_a_backlog_is_cut_by_day_so_that_the_oldest_expires_first(bucket, replica):
    store, each = replica()
    store.add(
        Batch([call(days, at=time.time() - days * DAY_S) for days in (80, 40, 0)], starts=[time.time()])
    )
    each.sync()

    replica(retention_days=60)[1].sync()

    assert [call.id for call in archived(bucket)] == ["40", "0"]


def test_the_rows_of_a_segment_that_was_set_aside_are_sent_again(bucket, replica):
    store, each = replica()
    for number in range(2):
        store.add(Batch([call(number)]))
        each.sync()
    (first := segments.list_folder(bucket)[0].path).write_bytes(b"junk")
    aged(first)

    replica()[1].sync()
    each.sync()

    assert {call.id for call in archived(bucket)} == {"0", "1"}


def test_the_retention_and_the_size_cap_delete_the_oldest_segments(bucket, replica):
    now = time.time()
    for days in range(1, 7):
        segments.write(
            bucket, Batch([call(days, at=now - days * DAY_S + 60, traceback=os.urandom(300_000).hex())])
        )

    replica(retention_days=5)[1].sync()
    assert [call.id for call in archived(bucket)] == list("54321")
    replica(max_history_mb=1)[1].sync()
    assert [call.id for call in archived(bucket)] == list("321")


def rewritten(change):
    return lambda data: gzip.compress(change(gzip.decompress(data)))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: data[:40] + b"junk" + data[44:],
        rewritten(lambda text: text.replace(b'"low"', b"[]")),
        rewritten(lambda text: text.replace(b'"ok"', b"null")),
        rewritten(lambda text: text.replace(b'"f"', rb'"\ud800"')),
        rewritten(lambda text: text.replace(b"1.5", b"NaN")),
        rewritten(lambda text: text + b'["call"]\n'),
    ],
)
def test_a_damaged_segment_is_set_aside_and_reported_and_the_rest_are_read(bucket, replica, spoil):
    segments.write(bucket, Batch([call("good")]))
    bad = segments.write(bucket, Batch([call("bad", run_s=1.5, at=int(time.time()))]))
    bad.write_bytes(damaged := spoil(bad.read_bytes()))
    store, each = replica()

    each.sync()
    assert bad.exists() and not each.warnings  # It could still be on its way.
    aged(bad)
    each.sync()

    assert ids(store) == ["good"] and each.problem is None
    assert (bucket / "damaged" / bad.name).read_bytes() == damaged and "set aside" in each.warnings[0]


def test_newer_and_foreign_files_are_left_untouched(bucket, replica):
    newer = gzip.compress(json.dumps({"format": 3}).encode() + b"\nanything")
    files = {f"1-{'a' * 16}.v3.jsonl.gz": b"?", f"2-{'b' * 16}.v1.jsonl.gz": newer, "notes.txt": b"mine"}
    for name, data in files.items():
        (bucket / name).write_bytes(data)
        aged(bucket / name)
    _, each = replica()

    each.sync()

    assert {path.name: path.read_bytes() for path in bucket.iterdir()} == files
    assert each.warnings == ["Archive files from a newer gpu_dash are left untouched and unread: 2."]


def test_an_archive_that_goes_away_is_reported_and_catches_up_when_it_is_back(bucket, replica):
    store, each = replica()
    store.add(Batch([call(1)]))
    each.sync()
    synced_at, away = each.synced_at, bucket.rename("away")
    store.add(Batch([call(2)]))

    each.sync()
    assert "No such file" in each.problem and each.synced_at == synced_at and not bucket.exists()
    away.rename(bucket)
    each.sync()

    assert each.problem is None and sorted(call.id for call in archived(bucket)) == ["1", "2"]


def test_a_new_archive_gets_all_that_the_old_one_had(bucket, replica):
    store, each = replica()
    store.add(Batch([call(1)]))
    each.sync()
    shutil.rmtree(bucket)
    bucket.mkdir()

    each.sync()

    assert [call.id for call in archived(bucket)] == ["1"]


def test_a_full_archive_is_tidied_keeps_no_half_written_file_and_loses_nothing(bucket, replica, monkeypatch):
    store, each = replica()
    store.add(Batch([call(1)]))
    segments.write(bucket, Batch([call("expired", at=5)]))
    real_open = Path.open

    def onto_a_full_disk(path, mode):
        if mode == "rb":
            return real_open(path, mode)
        real_open(path, mode).close()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patched:
        patched.setattr(Path, "open", onto_a_full_disk)
        each.sync()
    assert "No space left" in each.problem and not list(bucket.iterdir())

    each.sync()
    assert len(archived(bucket)) == 1


def test_a_hung_archive_delays_neither_calls_nor_the_store_nor_the_exit(bucket, manager, monkeypatch):
    hung, freed = threading.Event(), threading.Event()
    monkeypatch.setattr(segments, "write", lambda *_: (hung.set(), freed.wait()))
    history = manager._engine.history
    try:
        zerogpu_decorator(len)("")
        hung.wait()
        zerogpu_decorator(len)("")

        assert counted(history.store()) == 2
        history.close(wait_s=0.1)
    finally:
        freed.set()


def test_calls_reach_the_archive_though_the_local_disk_takes_none(bucket, manager):
    history = manager._engine.history
    history.store().query("PRAGMA query_only = ON")
    zerogpu_decorator(len)("")

    history.close()

    assert len({call.id for call in archived(bucket)}) == 1


def test_a_damaged_store_is_refilled_from_the_archive(bucket, tmp_path):
    segments.write(bucket, Batch([call(1)]))
    (path := tmp_path / "history.sqlite3").write_bytes(b"not a database" * 99)

    with closing(LocalStore(path)) as local:
        Archiver(bucket, Settings(), local, list).sync()

        assert ids(local.store()) == ["1"]


def test_on_a_space_a_folder_on_its_own_disk_does_not_pass_for_a_bucket(bucket, replica, monkeypatch):
    monkeypatch.setenv("SPACE_ID", "owner/app")
    _, each = replica()

    each.sync()

    assert each.is_mounted == (bucket.stat().st_dev != os.stat("/").st_dev)


def test_rows_that_change_while_they_are_being_archived_stay_due():
    with closing(Store(None)) as store:
        store.add(Batch((), peaks_from([Sample(now := time.time(), "cpu", 1, 0)])))
        batch = store.unarchived(10)
        store.add(Batch((), peaks_from([Sample(now, "cpu", 2, 0)])))
        store.mark_archived(batch)

        assert {level.used_mb for level in store.unarchived(10).peaks} == {2}
