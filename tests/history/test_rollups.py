"""Rebuilding the roll-ups from the calls, while other work on the store goes on."""

import math
import subprocess
import sys
import time
from contextlib import closing

import pytest
from support.history import EVERYTHING, call, calls_in, counted, ids
from support.processes import environment, script
from support.waiting import eventually

from benchmarks import traffic
from gpu_dash import zerogpu_decorator
from gpu_dash.core.clock import DAY_S
from gpu_dash.history import Store, pruning, rollup_tables, rollups, visitor_totals
from gpu_dash.history.rows import Batch
from gpu_dash.history.selection import Selection
from gpu_dash.insights import summaries, visitors

NOW = time.time()


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(rollup_tables, "_CALLS_PER_STEP", 20)
    return tmp_path / "home/history.sqlite3"


def outdated(path, calls):
    """Write a store whose roll-ups have another layout."""
    with closing(Store(path)) as store:
        store.add(Batch(calls))
        with store.transaction() as connection:
            connection.execute("UPDATE rollup_state SET layout = 'another'")
            connection.execute("UPDATE slots SET figures = x'00'")


def figures(store):
    """Return every figure in the roll-ups, by where it is."""
    found = {}
    kinds = dict(store.query("SELECT number, key FROM kinds"))
    for row in store.query("SELECT width, outcome, at, function, kinds, figures, run_times FROM slots"):
        slot = rollups.SlotTotals.unpack(*row[4:])
        named = dict(enumerate(slot.sums + slot.maxima)) | {
            kinds[n]: calls for n, calls in slot.kinds.items()
        }
        named |= {f"bin {number}": calls for number, calls in slot.run_times.items()}
        found |= {(*row[:4], name): value for name, value in named.items()}
    for at, visitor, kind, *values in store.query("SELECT * FROM visitor_days"):
        found |= {(at, visitor, kinds[kind], index): value for index, value in enumerate(values)}
    found |= dict.fromkeys(store.query("SELECT * FROM group_visitors"), 1)
    found |= dict.fromkeys(store.query("SELECT * FROM message_numbers"), 1)
    return found | {call_id: kinds[kind] for call_id, kind in store.query("SELECT id, kind FROM calls")}


def assert_counted_once(store):
    with closing(Store(None)) as fresh:
        fresh.add(Batch(store.calls_after(0, "", 10**6)))
        assert store.rollups.is_complete() and figures(store) == pytest.approx(figures(fresh))


def test_a_rebuild_counts_each_call_once_while_new_and_restored_calls_arrive(path):
    old, restored = (list(traffic.calls(300, NOW - 3 * DAY_S, NOW - 5 * 3600, seed)) for seed in (1, 2))
    outdated(path, [*old, *(call(f"tie {number}", at=NOW - DAY_S) for number in range(50))])

    with closing(Store(path)) as store:
        steps = 0
        while store.rollups.rebuild_step():
            store.add(Batch([call(f"new {steps}", "error", run_s=1)]))
            store.add(Batch(restored[steps::30] + old[steps::30]), archived=True)
            steps += 1

        assert steps > 15 and len(ids(store)) > 500
        assert_counted_once(store)


@pytest.mark.parametrize("meanwhile", ["a restore", "another rebuild"])
def test_a_step_is_discarded_if_another_process_changes_its_calls_meanwhile(path, monkeypatch, meanwhile):
    outdated(path, [call(number, at=NOW - 99 + number) for number in range(30)])
    slot_totals = rollups.slot_totals
    with closing(Store(path)) as store, closing(Store(path)) as other:

        def interfere(*arguments):
            monkeypatch.setattr(rollups, "slot_totals", slot_totals)
            if meanwhile == "a restore":
                other.add(Batch([call("restored", at=NOW - 75.5)]), archived=True)
            else:
                other.rollups.rebuild_step()
            return slot_totals(*arguments)

        monkeypatch.setattr(rollups, "slot_totals", interfere)
        store.rollups.finish_rebuild()

        assert counted(store) == 30 + (meanwhile == "a restore")


def test_a_caller_who_is_restored_while_the_day_is_totalled_is_counted(path, monkeypatch):
    total = visitor_totals._total
    with closing(Store(path)) as store, closing(Store(path)) as other:
        store.add(Batch([call(1, at=NOW - 2 * DAY_S, visitor="first")]))

        def interfere(*arguments):
            other.add(Batch([call(2, at=NOW - 2 * DAY_S, visitor="second")]), archived=True)
            return total(*arguments)

        monkeypatch.setattr(visitor_totals, "_total", interfere)
        store.rollups.finish_rebuild()

        assert [day.callers for day in visitors.count_visitors(store, EVERYTHING).by_day] == [2]


def test_the_callers_of_past_days_are_read_from_their_totals_alone(path):
    with closing(Store(path)) as store:
        traffic.fill(store, 300, NOW - 5 * DAY_S, NOW - 2 * DAY_S)
        before = visitors.count_visitors(store, EVERYTHING)
        store.rollups.finish_rebuild()
        with store.transaction() as connection:
            connection.execute("DELETE FROM visitor_days")

        assert len(before.by_day) >= 3 and visitors.count_visitors(store, EVERYTHING) == before


def test_pruning_deletes_the_roll_ups_that_name_visitors_and_quote_messages(path):
    tables = ("visitor_days", "group_visitors", "visitor_totals", "message_numbers", "message_filters")
    with closing(Store(path)) as store:
        traffic.fill(store, 300, NOW - 30 * DAY_S, NOW - 20 * DAY_S, error_text=True)
        store.rollups.finish_rebuild()
        assert all(store.query(f"SELECT 1 FROM {table}") for table in tables)

        pruning.prune(store, NOW, math.inf, NOW)

        assert [table for table in tables if store.query(f"SELECT 1 FROM {table}")] == []


def test_two_processes_rebuild_and_add_calls_at_once(path):
    outdated(path, list(traffic.calls(1500, NOW - 3 * DAY_S, NOW - 5 * 3600)))
    app = script(f"""
        import sys
        from pathlib import Path
        from benchmarks import traffic
        from gpu_dash.history import Store, rollup_tables
        from gpu_dash.history.rows import Batch
        rollup_tables._CALLS_PER_STEP = 10
        print(flush=True)
        sys.stdin.read()
        store = Store(Path({str(path)!r}))
        calls = list(traffic.calls(300, {NOW - 3 * DAY_S}, {NOW - 5 * 3600}, seed=int(sys.argv[1])))
        for start in range(60):
            store.rollups.rebuild_step()
            store.add(Batch(calls[start::60]), archived=start % 2 == 0)
        store.rollups.finish_rebuild()
    """)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment()}
    with (
        subprocess.Popen([sys.executable, app, "1"], **pipes) as first,
        subprocess.Popen([sys.executable, app, "2"], **pipes) as second,
    ):
        first.stdout.readline(), second.stdout.readline()
        first.stdin.close(), second.stdin.close()

    with closing(Store(path)) as store:
        assert (first.returncode, second.returncode, len(ids(store))) == (0, 0, 2100)
        assert counted(store) == calls_in(store)
        assert_counted_once(store)


def test_recent_ranges_are_complete_first(path):
    outdated(path, [call(number, at=NOW - 600 * number) for number in range(100)])
    with closing(Store(path)) as store:
        hour, day = (Selection(NOW - span_s, NOW + 1) for span_s in (3600, DAY_S))
        assert not summaries.is_complete(store, hour)

        store.rollups.rebuild_step()

        assert summaries.is_complete(store, hour) and not summaries.is_complete(store, day)
        assert summaries.summarise(store, hour).whole.call_count() == 7


def test_the_app_rebuilds_in_the_background_and_stores_new_calls(path, manager):
    outdated(path, [call(number, at=NOW - 600 * number) for number in range(100)])

    zerogpu_decorator(len)("")

    eventually(manager._engine.history.store().rollups.is_complete)
    assert counted(manager._engine.history.store()) == 101 and not manager._engine.history.local.set_aside


def test_roll_ups_that_another_version_takes_over_are_not_misread(path):
    with closing(Store(path)) as store:
        outdated(path, [call(1)])
        assert counted(store) == 0 and not summaries.is_complete(store, Selection(NOW - 900, NOW))

        store.add(Batch([call(2)]))
        store.rollups.finish_rebuild()

        assert counted(store) == 2


def test_a_damaged_roll_up_is_rebuilt_and_the_store_is_kept(path):
    with closing(Store(path)) as store:
        store.add(Batch([call(1, at=NOW)]))
        with store.transaction() as connection:
            connection.execute("UPDATE slots SET figures = x'00'")

        store.add(Batch([call(2, at=NOW)]))
        store.rollups.finish_rebuild()

        assert counted(store) == 2 and store.damage is None


def test_an_infinite_value_does_not_stop_a_rebuild(path):
    outdated(path, [call(1)._replace(memory_limit_mb=math.inf)])
    with closing(Store(path)) as store:
        store.rollups.finish_rebuild()

        assert counted(store) == 1


@pytest.mark.parametrize("steps_before", [0, 2, 4])
def test_pruned_calls_may_be_restored_in_the_middle_of_a_rebuild(path, steps_before):
    calls = [call(number, "error", at=NOW - 5 * 3600 - 1500 * number) for number in range(150)]
    outdated(path, calls)
    with closing(Store(path)) as store:
        for _ in range(steps_before):
            store.rollups.rebuild_step()
        pruning.prune(store, calls[70].started_at, math.inf, NOW)

        pruning.allow_restoring(store, since=0)
        store.add(Batch(calls), archived=True)
        store.rollups.finish_rebuild()

        assert counted(store) == 150
        assert_counted_once(store)


def test_an_unknown_outcome_or_source_is_counted_even_if_it_has_the_name_of_a_sum():
    with closing(Store(None)) as store:
        store.add(Batch([call(1), call(2, "run_s", run_s=5, source="cold"), call(3, "ran", function="g")]))
        summary = summaries.summarise(store, Selection(0, math.inf))

    whole = summary.whole
    assert (whole.call_count(), whole.faults, whole.outcomes) == (3, 2, {"ok": 1, "run_s": 1, "ran": 1})
    assert (whole.sums["run_s"], whole.sums["ran"], whole.sums["cold"]) == (5, 1, 0)
    assert summary.by_function["g"].outcomes == {"ran": 1}
    assert sum(step.count_with("run_s") for step in summary.by_step) == 1
