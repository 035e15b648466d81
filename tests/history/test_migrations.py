"""Opening stores that other versions wrote, and upgrading them safely."""

import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing

import pytest
from support.history import FORMAT_1, call, copy_format_1_store, counted, ids
from support.processes import environment, python, script

from benchmarks import migration, traffic
from gpu_dash import zerogpu_decorator
from gpu_dash.core.clock import DAY_S
from gpu_dash.history import Store, StoredCall, fork_lock, migrations, pruning
from gpu_dash.history.archive.folder import Archive
from gpu_dash.history.migrations import MIGRATIONS, Migration
from gpu_dash.history.recovery import LocalStore
from gpu_dash.history.rows import Batch
from gpu_dash.history.selection import Selection
from gpu_dash.insights import summaries
from gpu_dash.insights.failure_groups import failure_groups

LATER_STEP = Migration(
    2,
    "a later step",
    [
        "ALTER TABLE calls ADD COLUMN colour TEXT",
        "ALTER TABLE levels ADD COLUMN watts REAL",
        "CREATE TABLE deploys (id TEXT)",
        "CREATE INDEX calls_by_colour ON calls (colour)",
    ],
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "home/history.sqlite3"


def schema(path):
    with closing(sqlite3.connect(path)) as connection:
        return set(connection.execute("SELECT name, sql FROM sqlite_master"))


@pytest.mark.parametrize("source", ["store", "segment"])
def test_format_1_opens_whole(path, source):
    """The fixtures were written once, and must never be written again."""
    expected = copy_format_1_store(path)
    with closing(Store(path if source == "store" else None)) as store:
        if source == "segment":
            list(Archive(FORMAT_1).restore(store, since=0, may_move=False))
        store.rollups.finish_rebuild()
        window = Selection(day := expected[0]["started_at"] // DAY_S * DAY_S, day + 5 * DAY_S)
        whole, ran = summaries.summarise(store, window).whole, [c for c in expected if c["run_s"] is not None]

        stored = [{name: getattr(c, name) for name in expected[0]} for c in store.calls_after(0, "", 99)]
        assert stored == expected and whole.call_count() == len(expected)
        assert whole.sums["run_s"] == pytest.approx(sum(c["run_s"] for c in ran))
        assert whole.percentiles[-1] == pytest.approx(max(c["run_s"] for c in ran), rel=0.02)
        assert whole.maxima["peak_memory_mb"] == max(c["peak_memory_mb"] for c in ran)
        assert any(group.place.endswith("/app.py:41 in generate") for group in failure_groups(store, window))
        assert [peak.used_mb for peak in summaries.memory_peaks(store, window, DAY_S)] == [900, 1200]
        assert len(summaries.starts(store, window, DAY_S)) == 1


def test_an_upgraded_store_has_the_tables_of_a_new_one_and_a_column_for_each_field(path, tmp_path):
    copy_format_1_store(path)
    Store(tmp_path / "new.sqlite3").close()

    with closing(Store(path)) as store:
        columns = {name for (name,) in store.table("name", "pragma_table_info('calls')")}
        assert store.query("PRAGMA user_version") == [(2,)]

    assert schema(path) == schema(tmp_path / "new.sqlite3")
    assert columns == {*StoredCall._fields, "archived", "unsent", "kind"}


def test_the_steps_have_unique_names_and_come_in_order_of_format():
    assert len({step.name for step in MIGRATIONS}) == len(MIGRATIONS)
    assert [step.format for step in MIGRATIONS] == sorted(step.format for step in MIGRATIONS)


def test_calls_that_format_1_had_not_archived_are_still_sent_once(path):
    expected = copy_format_1_store(path)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE calls SET archived = id != ?", (expected[0]["id"],))

    with closing(Store(path)) as store:
        store.add(Batch([call("new")]))
        assert {each.id for each in store.unarchived(99).calls} == {expected[0]["id"], "new"}
        store.mark_all_unarchived()
        assert [each.id for each in store.unarchived(99).calls] == ids(store)
        store.mark_archived(store.unarchived(99))
        assert not any(store.unarchived(99))


def test_earlier_and_later_states_of_one_format_share_a_store(path, monkeypatch):
    with closing(Store(path)) as earlier:
        earlier.add(Batch([call(1)]))
        with monkeypatch.context() as patched:
            patched.setattr(migrations, "MIGRATIONS", [*MIGRATIONS, LATER_STEP])
            with closing(Store(path)) as later:
                assert later.query("SELECT id, colour FROM calls") == [("1", None)]
        earlier.add(Batch([call(2)], starts=[time.time()]))

    with closing(LocalStore(path)) as reopened:
        reopened.store().add(Batch([call(3)]))
        assert counted(reopened.store()) == 3 and reopened.on_disk and not reopened.set_aside


def test_a_step_that_fails_changes_nothing_and_the_store_is_not_set_aside(path, monkeypatch):
    with closing(Store(path)) as store:
        store.add(Batch([call(1), call(2)]))
    before = schema(path)
    fails_on_two_calls = "CREATE UNIQUE INDEX one_call ON calls (function)"
    broken = LATER_STEP._replace(statements=[*LATER_STEP.statements, fails_on_two_calls])
    monkeypatch.setattr(migrations, "MIGRATIONS", [*MIGRATIONS, broken])

    with closing(LocalStore(path)) as local:
        local.store()
        assert "UNIQUE constraint failed" in local.problem and not local.on_disk

    assert schema(path) == before and list(path.parent.iterdir()) == [path]


def test_a_database_that_is_no_history_is_set_aside_unchanged(path):
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("CREATE TABLE calls (x); PRAGMA user_version = 1")
    before = path.read_bytes()

    with closing(LocalStore(path)) as local:
        local.store()
        assert [(path.parent / name).read_bytes() for name in local.set_aside] == [before]


def test_a_store_that_gets_a_newer_format_while_it_is_open_is_neither_written_nor_archived(path):
    with closing(Store(path)) as store, closing(sqlite3.connect(path)) as newer:
        newer.execute("PRAGMA user_version = 3")

        for use in (lambda: store.add(Batch([call(1)])), lambda: store.unarchived(9)):
            with pytest.raises(migrations.NewerFormat):
                use()
        assert ids(store) == [] and store.damage is None


def test_format_1_code_that_has_the_store_open_can_neither_add_calls_nor_archive_ours(path):
    """These are the statements of the release. Their errors are not the kind that it takes for damage."""
    copy_format_1_store(path)
    with closing(sqlite3.connect(path)) as old:
        row = old.execute("SELECT * FROM calls").fetchone()
        with closing(Store(path)) as store:
            store.add(Batch([call("ours", "platform_error")]))

        with pytest.raises(sqlite3.OperationalError, match="values were supplied"):
            old.execute(f"INSERT INTO calls VALUES ({', '.join('?' * len(row))})", ("theirs", *row[1:]))
        with pytest.raises(sqlite3.IntegrityError, match="a newer gpu_dash"):
            old.execute("UPDATE calls SET archived = 0")
        assert ("ours",) not in old.execute("SELECT id FROM calls WHERE NOT archived").fetchall()


def test_kill_9_before_any_write_of_an_upgrade_loses_and_doubles_nothing():
    output = python("""
        import itertools, os, signal, sqlite3
        from contextlib import closing
        from pathlib import Path
        from support.history import EVERYTHING, copy_format_1_store, counted, ids
        from gpu_dash.history import Store, rollup_tables
        from gpu_dash.insights.failure_groups import failure_groups

        calls = copy_format_1_store(Path("unbroken/history.sqlite3"))
        rollup_tables._CALLS_PER_STEP = len(calls) // 2
        connect = sqlite3.connect

        def upgrade(path):
            with closing(Store(path)) as store:
                store.rollups.finish_rebuild()
                failures = failure_groups(store, EVERYTHING)
                return ids(store), counted(store), failures, store.query("PRAGMA integrity_check")

        def die_before_write(number):
            counter = itertools.count()

            def count(statement):
                is_read = statement.startswith(("SELECT", "BEGIN")) or statement.endswith("user_version")
                if not is_read and next(counter) == number:
                    os.kill(os.getpid(), signal.SIGKILL)

            def traced(*args, **kwargs):
                connection = connect(*args, **kwargs)
                connection.execute("PRAGMA cache_size = 1")  # So that unfinished writes reach the file.
                connection.set_trace_callback(count)
                return connection

            sqlite3.connect = traced

        expected = upgrade(Path("unbroken/history.sqlite3"))
        assert expected[1] == len(calls)
        for number in itertools.count():
            copy_format_1_store(path := Path(f"{number}/history.sqlite3"))
            if (pid := os.fork()) == 0:
                die_before_write(number)
                upgrade(path)
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            assert status in (0, -signal.SIGKILL) and upgrade(path) == expected, number
            if status == 0:
                break
        print(number)
    """)

    assert int(output.split()[-1]) > 25


def test_two_processes_may_create_or_upgrade_a_store_at_the_same_moment(tmp_path):
    paths = [tmp_path / f"{number}/history.sqlite3" for number in range(16)]
    for path in paths[::2]:
        calls = copy_format_1_store(path)
    app = script("""
        import sys
        from pathlib import Path
        from support.history import call
        from gpu_dash.history import Store
        from gpu_dash.history.rows import Batch
        for line in sys.stdin:
            store = Store(Path(line.strip()))
            store.add(Batch([call(sys.argv[1])]))
            store.rollups.finish_rebuild()
            store.close()
            print("done", flush=True)
    """)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment()}
    with (
        subprocess.Popen([sys.executable, app, "a"], **pipes) as first,
        subprocess.Popen([sys.executable, app, "b"], **pipes) as second,
    ):
        for path in paths:
            for process in (first, second):
                print(path, file=process.stdin, flush=True)
            assert [first.stdout.readline(), second.stdout.readline()] == ["done\n"] * 2

    for number, path in enumerate(paths):
        with closing(Store(path)) as store:
            assert counted(store) == len(ids(store)) == 2 + (0 if number % 2 else len(calls))
        shutil.rmtree(path.parent)


def test_calls_and_forks_go_on_during_a_long_step(path, manager, monkeypatch):
    Store(path).close()
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"
    monkeypatch.setattr(migrations, "MIGRATIONS", [*MIGRATIONS, Migration(2, "endless", [endless])])
    monkeypatch.setattr(fork_lock, "_FORK_WAIT_S", 600)
    connections, in_step, connect = [], threading.Event(), sqlite3.connect

    def traced(*args, **kwargs):
        connections.append(connection := connect(*args, **kwargs))
        connection.set_trace_callback(lambda statement: statement == endless and in_step.set())
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    manager._engine.start()
    assert in_step.wait(20)
    try:
        assert zerogpu_decorator(len)("a") == zerogpu_decorator(len, isolate=True)("a") == 1
    finally:
        monkeypatch.setattr(migrations, "MIGRATIONS", MIGRATIONS)
        connections[0].interrupt()

    assert counted(manager._engine.history.store()) == 2


def test_an_upgrade_of_a_full_store_deletes_no_call_and_the_cap_holds_again_later(path):
    path.parent.mkdir()
    migration.write_format_1(path, 2000)
    cap, now = path.stat().st_size + 2**15, time.time()
    with closing(Store(path)) as store:
        while store.rollups.rebuild_step():
            pruning.prune(store, 0, cap, now)
        pruning.prune(store, 0, cap, now)
        assert len(ids(store)) == 2000 and store.size_bytes() > 1.5 * cap

        store.add(Batch(list(traffic.calls(100, now - 3, now - 2, seed=1))))
        pruning.prune(store, 0, cap, now)
        assert 1500 < len(ids(store)) < 2100

        store.add(Batch(list(traffic.calls(2000, now - 2, now - 1, seed=2))))
        pruning.prune(store, 0, cap, now)
        assert store.size_bytes() <= cap
