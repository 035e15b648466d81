"""What each page shows, and where its links lead."""

import html
import re
import time
from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

import gradio as gr
import pytest
from support.history import call
from support.stats import act, call_ids, charts, dashboard_for, draw, link, parts_of, totals, words
from support.waiting import eventually

from benchmarks import traffic
from gpu_dash import GPUResourceManager, Settings, TimeLimitExceeded, zerogpu_decorator
from gpu_dash.core.clock import DAY_S
from gpu_dash.core.records import OUTCOMES
from gpu_dash.dashboard import formatting, live
from gpu_dash.dashboard.charts import over_time
from gpu_dash.dashboard.pages import PAGES
from gpu_dash.dashboard.pages.failures import shorten_place
from gpu_dash.dashboard.sources import RunningApp
from gpu_dash.history import Sample, Store
from gpu_dash.history.rollup_tables import RollupTables
from gpu_dash.history.rows import Batch, peaks_from
from gpu_dash.insights import cures


@pytest.fixture
def store(manager):
    return manager._engine.history.store()


def page(manager, query="", **body):
    return draw(manager, query, **body)["page"]


def all_ids(manager, query):
    """Return the ids on every page of a list of calls, by following its "Next" links."""
    shown = page(manager, query)
    return call_ids(shown) + (all_ids(manager, link(shown, "Next")) if 'rel="next"' in shown else [])


def frames(path, line):
    return f'  File "{path}", line {line}, in draw\n  File "/x/site-packages/y.py", line 1, in z\nKeyError'


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_drawn_whether_empty_or_full(manager, store, name):
    empty, now = page(manager, f"page={name}"), time.time()
    traffic.fill(store, 600, now - 90 * DAY_S, now)

    full = page(manager, f"page={name}&range=90d")

    assert name == "settings" or (
        'class="empty' in empty and 'class="empty' not in full.partition("Advice")[0]
    )


def test_tiles_functions_and_failures_add_up(manager, store):
    gpu = {"device": "cuda:0", "requested_s": 30, "source": "browser"}
    failed = {
        "run_s": 1,
        "startup_s": 0,
        "cold": False,
        "error_type": "KeyError",
        "traceback": frames("/app/app.py", 7),
    }
    calls = [
        call(
            1,
            run_s=4,
            startup_s=2,
            cold=True,
            first_output_s=3,
            peak_memory_mb=700,
            queue_s=11,
            wait_s=1,
            **gpu,
        ),
        call(2, run_s=4, startup_s=0, cold=False, first_output_s=1, wait_s=2, **gpu | {"source": "api"}),
        *(call(name, "error", **failed, **gpu) for name in "ab"),
        call(5, "quota_exceeded", requested_s=30, source="browser"),
        call(6, "queue_full", source="browser")._replace(repeats=4),
    ]
    store.add(Batch(calls))
    zerogpu_decorator(len, name="f", time_limit=20, memory_mb=1024)
    zerogpu_decorator(len, name="unused", in_verdict=False)

    shown = {name: words(page(manager, f"page={name}")).replace("999 ms", "1 s") for name in PAGES}

    assert shown["overview"].startswith(
        "Calls 10 last 24 hours Success rate 50 % 2 failed Turned away 6 5 queue full , 1 quota exceeded "
        "Mean wait 7 s longest 12 s p95 run time 4 s median 1 s GPU seconds held 12 2.0 wasted on failures"
    )
    assert "wasted 2.0 on failures: 16.6 % GPU seconds reserved 120 by 4 calls" in shown["resources"]
    assert "f 10 2 7 s 1 s 4 s 4 s 2 s 700 MB 25 % browser 90 % · API 10 % unused 0" in shown["functions"]
    assert "f normal 20 s 1,024 MB unused left out of the verdict normal 120 s no limit" in shown["functions"]
    assert "KeyError in f app.py:7 in draw Calls 2 First seen Last seen What to try" in shown["failures"]
    assert "quota exceeded in f Calls 1" in shown["failures"] and "queue full and 4 more" in shown["calls"]
    assert totals(charts(page(manager, "page=functions"))["Where a call's time goes"])["Gradio's queue"] == 11


def test_a_figure_leads_to_exactly_the_calls_behind_it(manager, store):
    now = time.time()
    traffic.fill(store, 1500, now - 9 * DAY_S, now)
    since, until = now - 5.3 * DAY_S, now - 2.9 * DAY_S
    chats = [c for c in store.calls_after(since, "", 10**6, "chat") if c.started_at < until]
    faults = {
        c.id
        for c in chats
        if c.outcome not in ("ok", "rejected", "cancelled", "quota_exceeded", "queue_full")
    }
    count = sum(1 + (c.repeats or 0) for c in chats)

    overview = page(manager, f"since={since}&until={until}&function=chat")

    assert words(overview).startswith(f"Calls {count} in the chosen range") and faults
    assert sum(totals(charts(overview)["Calls by outcome"]).values()) == count
    assert all_ids(manager, link(overview, "Calls")) == [c.id for c in reversed(chats)]
    assert set(all_ids(manager, link(overview, f"{len(faults)} failed"))) == faults
    longest = max(chats, key=lambda c: (c.run_s or 0, c.started_at))
    assert call_ids(page(manager, link(overview, "p95")))[0] == longest.id
    longest = max(chats, key=lambda c: (c.queue_s or 0) + (c.wait_s or 0))
    assert call_ids(page(manager, link(overview, "Mean wait")))[0] == longest.id


def test_a_named_range_holds_exactly_its_calls_and_its_days_are_the_viewers(manager, store):
    now = time.time()
    ages_s = (30 * DAY_S - 300, 30 * DAY_S + 1, 89 * DAY_S, 200 * DAY_S)
    store.add(Batch([call(number, at=now - age_s) for number, age_s in enumerate(ages_s)]))

    counts = [words(page(manager, f"range={name}")).split()[1] for name in ("7d", "30d", "90d", "all")]
    edges = charts(page(manager, "range=90d", zone="Asia/Kolkata"))["Calls by outcome"]["edges"]

    assert counts == ["0", "1", "3", "4"]
    assert {f"{datetime.fromtimestamp(at, ZoneInfo('Asia/Kolkata')):%H:%M}" for at in edges[1:-1]} == {
        "00:00"
    }


def test_calls_are_filtered_by_source_and_visitor_and_sorted(manager, store):
    store.add(
        Batch([
            call("a", at=time.time() - 30, source="api", visitor="aaaa", run_s=3, peak_memory_mb=1),
            call("b", at=time.time() - 20, source="mcp", visitor="aaaa", run_s=1, peak_memory_mb=3),
            call("c", at=time.time() - 10, source="api", visitor="bbbb", run_s=2, peak_memory_mb=2),
        ])
    )  # fmt: skip
    expected = {"": "cba", "source=api": "ca", "visitor=+aaaa": "ba", "sort=oldest": "abc"}
    expected |= {"sort=duration": "acb", "sort=memory": "bca", "source=mcp&visitor=bbbb": ""}

    assert {query: "".join(call_ids(page(manager, f"page=calls&{query}"))) for query in expected} == expected
    assert call_ids(page(manager, link(page(manager, "call=b"), "aaaa"))) == ["b", "a"]
    assert call_ids(page(manager, link(page(manager, "page=visitors"), "bbbb"))) == ["c"]
    assert "not valid" in page(manager, "page=calls&after=nonsense")


def test_a_failed_call_keeps_its_own_message_and_is_found_by_it_or_by_its_toast(manager):
    @zerogpu_decorator(name="load")
    def load(key):
        try:
            return {}[key]
        except KeyError as error:
            raise ValueError(f"no model for {key.upper()}") from error

    for key in ("first", "second"):
        with suppress(ValueError):
            load(key)
    with pytest.raises(TimeLimitExceeded, match="time limit") as stopped:
        zerogpu_decorator(lambda: eventually(bool), time_limit=0.01)()
    assert isinstance(stopped.value, gr.Error)
    late, _, first = manager.recent_calls()

    for text in ("MODEL FOR first", "'first'"):
        assert call_ids(page(manager, f"page=calls&search={text}")) == [first.id]
    for text in (late.id, late.id[:8].upper(), f"(call {late.id[:8]})", stopped.value.message):
        assert call_ids(page(manager, f"page=calls&function=load&since=1&until=2&search={text}")) == [late.id]
    shown = words(page(manager, f"call={first.id[:8]}"))
    assert "ValueError: no model for FIRST Caused by KeyError: 'first'" in shown and "SECOND" not in shown
    assert "return {}[key]" in shown and "What to try. Read the traceback" in shown


@pytest.mark.parametrize("selection", ["range=15m", "range=90d"])
@pytest.mark.parametrize(
    ("peaks", "shown"),
    [
        ([(700, False), (20, False)], "700 MB"),
        ([(700, False), (20, True)], "≥ 700 MB"),
        ([(700, True)], "≥ 700 MB"),
        ([(0, True)], "overlapped"),
        ([(0, False)], "0 MB"),
    ],
)
def test_a_functions_peak_is_a_lower_bound_if_any_of_its_calls_overlapped(
    manager, store, selection, peaks, shown
):
    calls = [
        call(number, run_s=1, device="cpu", peak_memory_mb=peak_mb, memory_shared=shared)
        for number, (peak_mb, shared) in enumerate(peaks)
    ]
    store.add(Batch([*calls, call("alone", function="g", run_s=1, peak_memory_mb=5)]))

    drawn = page(manager, f"page=functions&{selection}")

    assert [words(cell) for cell in re.findall(r'data-label="peak">(.*?)</td>', drawn)] == [shown, "5 MB"]
    assert ("may have used more" in drawn) == any(shared for _, shared in peaks)


def test_a_calls_view_has_its_phases_limits_and_reservation(manager, store):
    times = {"queue_s": 12, "wait_s": 1, "startup_s": 2, "cold": True, "run_s": 4, "first_output_s": 5}
    made = call(
        "abc1", "time_limit", requested_s=30, size="large", peak_memory_mb=700, error_type="Late", **times
    )
    store.add(Batch([made._replace(overhead_s=1, time_limit_s=4, memory_limit_mb=1024), call("abc2")]))

    shown = words(page(manager, "call=abc1"))

    assert "20 s in all" in shown and "first output 17 s" in shown
    assert (
        "Gradio's queue 12 s 0 ms wait 1 s 12 s cold start 2 s 13 s run 4 s 15 s overhead 1 s 19 s" in shown
    )
    assert (
        "Run time 4 s of 4 s Peak memory 700 MB of 1,024 MB Reservation held 7 s of 30 s GPU size large"
        in shown
    )
    assert "store_error_text" in shown  # Its message is gone, and the page says why.
    assert sorted(call_ids(page(manager, "call=abc"))) == ["abc1", "abc2"]
    assert "No stored call has this id" in page(manager, "call=f00")


def test_a_group_of_failures_has_its_own_place_dates_visitors_and_calls(manager, store):
    now = time.time()

    def failed(number, path, age_s):
        fields = {"error_type": "KeyError", "traceback": frames(path, 7), "visitor": f"{number:012x}"}
        return call(number, "error", at=now - age_s, **fields)

    store.add(
        Batch(
            [
                failed(1, "/a/x/model.py", 9 * DAY_S),
                failed(2, "/a/x/model.py", 50),
                failed(3, "/a/x/model.py", 40),
            ]
        )
    )
    store.add(Batch([failed(4, "/a/y/model.py", 30)]))

    first, second = page(manager, "page=failures").split('<div class="failure"')[1:]

    assert "x/model.py:7 in draw Calls 2 Visitors 2" in words(first) and "y/model.py:7" in second
    assert [round(now - float(at)) for at in re.findall(r'data-at="(.*?)"', first)] == [9 * DAY_S, 40]
    assert sum(map(int, re.search('oldest first: (.*?)"', first)[1].split(","))) == 2
    assert call_ids(page(manager, link(first, "KeyError"))) == ["3", "2"]
    assert call_ids(page(manager, link(page(manager, "call=4"), "Calls that failed alike"))) == ["4"]
    assert "error in f Calls 3" in words(page(manager, "page=failures", token=""))


def test_a_place_keeps_as_many_folders_as_tell_it_apart():
    places = ["/a/x/m.py:1 in f", "/b/x/m.py:2 in g", r"C:\app\one.py:3 in h", r"C:\app\one.py:4 in h", ""]

    shown = [shorten_place(place, places) for place in places]

    assert shown == ["a/x/m.py:1 in f", "b/x/m.py:2 in g", "one.py:3 in h", "one.py:4 in h", ""]


def test_the_visitors_page_counts_callers_and_their_share(manager, store):
    at = time.time() - 10
    made = [call(n, at=at, visitor=f"{n:012x}", run_s=n, device="cuda:0") for n in range(1, 7)]
    store.add(
        Batch([*made, call(7, "queue_full", at, visitor="7" * 12), call(8, "error", at, visitor=f"{1:012x}")])
    )

    shown = words(page(manager, "page=visitors"))

    assert shown.startswith("Callers 7 at most 7 in a day Turned away 1 14.2 % of callers Met a fault 1")
    assert "share 95.2 %" in shown and re.search(r"000000000006 \w+ \d+ \w+ \d+ 1 6 s 28.5 %", shown)
    manager.update_settings(count_visitors=False)
    assert "Visitors" not in draw(manager)["menu"]


def test_an_unknown_outcome_is_counted_and_shown_by_its_name_as_text(manager, store):
    name = "<b>novel</b>"
    unknown = [call(number, name, run_s=1, source="fax", fallback_reason=name) for number in range(3)]
    store.add(Batch([call("ok", run_s=1), *unknown]))

    pages = {key: page(manager, f"page={key}") for key in PAGES}

    assert not any(name in each for each in pages.values())
    assert words(pages["overview"]).startswith("Calls 4 last 24 hours Success rate 25 % 3 failed")
    assert f"{name} in f Calls 3" in words(pages["failures"]) and "A newer gpu_dash" in pages["failures"]
    assert words(pages["calls"]).count(name) == 6 and "Python 25 % · other 75 %" in words(pages["functions"])
    assert totals(charts(pages["overview"])["Calls by outcome"]) == {"ok": 1, name: 3}
    assert len(call_ids(page(manager, link(pages["failures"], name)))) == 3


def test_during_a_rebuild_a_range_shows_its_true_figures_or_a_note(manager, store, monkeypatch):
    now, step = time.time(), RollupTables.rebuild_step
    store.add(Batch([call(n, "error", at=now - 5 - 600 * n, run_s=1) for n in range(400)]))
    monkeypatch.setattr(RollupTables, "rebuild_step", lambda _: False)  # The test takes the steps itself.
    with store.transaction():
        store.rollups.recount_until(now)

    step(store.rollups)
    recent, partial = (
        page(manager, "range=15m"),
        {name: page(manager, f"page={name}&range=7d") for name in PAGES},
    )
    while step(store.rollups):
        pass

    assert words(recent).startswith("Calls 2 ") and words(page(manager, "range=7d")).startswith("Calls 400 ")
    for name in ("overview", "failures", "functions", "resources", "visitors"):
        assert "History is being upgraded." in partial[name] and 'class="tile"' not in partial[name]
    assert not charts(partial["overview"]) and not charts(partial["functions"])
    assert call_ids(partial["calls"]) == call_ids(page(manager, "page=calls&range=7d"))


def test_every_outcome_has_a_colour_of_its_own_and_every_failure_something_to_try():
    assert set(cures.TO_TRY) == set(OUTCOMES) - {"ok"}
    assert len({formatting.COLOURS[name] for name in OUTCOMES}) == len(OUTCOMES)


def test_a_panel_that_breaks_costs_only_itself(manager, store, monkeypatch):
    store.add(Batch([call(1, run_s=2)]))
    monkeypatch.setattr(over_time, "phases", lambda _: 1 / 0)

    shown = parts_of(act(dashboard_for(manager), query="page=functions"))["page"]

    assert shown.count("could not be drawn") == 1 and "Run time" in charts(shown)


def test_a_time_with_no_calls_or_readings_is_a_gap(manager, store):
    start = int(time.time()) // 15 * 15 - 1200
    samples = [Sample(start + at, "cpu", 100, 0) for at in (0, 15, 400, 415)]
    store.add(Batch([call(at, at=start + at, run_s=2) for at in (0, 11)], peaks_from(samples)))
    query = f"since={start}&until={start + 450}&page="

    ram = charts(page(manager, f"{query}resources"))["RAM"]
    run_times = charts(page(manager, f"{query}functions"))["Run time"]["series"][0]["values"]

    assert ram["series"][0]["values"] == [100, 100, None, 100, 100]
    assert [at - start for at in ram["edges"]] == [0, 15, 20, 400, 415, 420]
    assert [value is None for value in run_times[:4]] == [False, True, False, True]


def test_a_panel_that_can_have_nothing_here_is_left_out(manager):
    assert "GPU memory" not in page(manager, "page=resources")
    assert "Learned durations" not in page(manager, "page=functions")


def test_calls_that_a_failing_disk_leaves_in_memory_can_still_be_opened(manager, monkeypatch):
    monkeypatch.setattr(Store, "add", lambda *_: 1 / 0)
    zerogpu_decorator(len, name="count")("")

    parts = draw(manager, "page=calls")

    assert "cannot be written" in parts["warnings"] and "Not stored yet" in parts["page"]
    assert "Time line" in page(manager, f"call={call_ids(parts['page'])[0]}")


@pytest.mark.parametrize(
    ("on_space", "archive", "said"),
    [
        (False, None, "History is on this disk alone"),
        (
            True,
            None,
            "History is not durable: it is on a disk that each restart wipes. Mount a Storage Bucket",
        ),
        (False, "bucket", "Last synced"),
        (False, "file/bucket", "cannot be used: Not a directory"),
    ],
)
def test_it_says_how_durable_history_is(monkeypatch, tmp_path, on_space, archive, said):
    monkeypatch.setattr("gpu_dash.core.environment.is_space", lambda: on_space)
    (tmp_path / "file").touch()
    source = RunningApp(GPUResourceManager(False, settings=Settings(archive_dir=archive))._engine)
    source.engine.start()

    def notes(is_maintainer):
        return live.storage(source, is_maintainer) + live.warnings(source, is_maintainer)

    eventually(lambda: said in words(notes(True)))
    assert str(tmp_path) not in html.unescape(notes(False))
