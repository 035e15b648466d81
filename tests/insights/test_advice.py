"""Each rule of the advice, on made-up histories, and then each place where it is shown."""

import itertools
import json
import mmap
import random
import re
import sys
import time
from contextlib import closing

import gradio as gr
import pytest
from support.history import call
from support.processes import run
from support.stats import draw, words
from support.visitor import Visit
from support.waiting import eventually

from gpu_dash import Settings, stats_tab, zerogpu_decorator
from gpu_dash.history import Store
from gpu_dash.history.rows import Batch
from gpu_dash.insights import advice

_numbers = itertools.count()
_BEGAN = time.time() - 5000
WELL_SET = {"requested_s": 9, "duration_kind": "fixed"}
ON_ZEROGPU = {
    "setup": "a",
    "duration_kind": "default",
    "duration_scale": 1.5,
    "requested_s": 90,
    "size": "large",
}
ON_ZEROGPU |= {"device": "cuda:0", "cold": False, "startup_s": 0.0, "priority": "normal"}


def calls(count, outcome="ok", **fields):
    """Later than all that were made before. They run for about 5 s."""
    chance = random.Random(count)
    return [
        call(number, outcome, at=_BEGAN + number / 100, run_s=chance.uniform(4.5, 5.5))._replace(
            **ON_ZEROGPU | {"cold": place == 0, "startup_s": float(place == 0)} | fields
        )
        for place, number in zip(range(count), _numbers, strict=False)
    ]


def report(made, **settings):
    with closing(Store(None)) as store:
        store.add(Batch(made))
        return advice.report(store, advice.App(Settings(**settings), is_durable=True))


def only(made, kind, **settings):
    (item,) = report(made, **settings).advice
    assert item.kind == kind
    if item.paste and item.paste_in.startswith("the decorator"):
        eval(f"zerogpu_decorator({item.paste})", {"zerogpu_decorator": zerogpu_decorator, "validate": print})
    return item


def test_with_too_few_calls_it_says_so_and_advises_nothing():
    assert report([]) == ([], ["There are no calls to base advice on yet."])
    found = report(calls(29, kept_mb=50, memory_limit_mb=9000, peak_memory_mb=5))
    assert not found.advice and found.notes[0].startswith("Too few calls to advise on: f (29).")


def test_a_long_flood_of_full_queue_refusals_changes_no_advice():
    made = calls(200)
    flood = [call(f"refused {n}", "queue_full", source="api")._replace(repeats=9) for n in range(10_001)]
    served = [each._replace(source="api") for each in made]
    assert report(served + flood) == report(served) and report(served).advice


def test_calls_of_other_code_or_on_the_cpu_as_a_fallback_are_no_evidence():
    made = calls(99, setup="old") + calls(99, fallback_reason="no_gpu", size=None) + calls(5)
    assert not report(made).advice


def test_the_default_reservation_gets_a_duration_and_the_runs_of_each_tier():
    item = only(calls(200), "duration")

    assert item.paste == "duration=5"
    for tier, daily_s in {"anonymous": 120, "free": 300, "pro": 2400}.items():
        assert item.runs_a_day[tier] == pytest.approx([(daily_s - s) / 5 + 0.5 for s in (90, 8)], rel=0.01)
    assert report(calls(200) + calls(1, **WELL_SET)) == ([], [])


def timed(seconds, **fields):
    return [
        made._replace(run_s=run_s) for made, run_s in zip(calls(len(seconds), **fields), seconds, strict=True)
    ]


@pytest.mark.parametrize(
    ("seconds", "fields", "varies"),
    [
        ([0.2] * 60, {}, False),
        ([1.0] * 60, {"cold": False, "startup_s": 0.0}, False),
        ([25.0] + [1.0] * 59, {}, False),
        ([20.0, 24.0] * 30, {}, False),
        ([1.0, 1.0, 1.0, 20.0] * 15, {}, True),
        ([2.0 + step / 2 for step in range(60)], {}, True),
    ],
    ids=["short", "no cold start measured", "one compiles", "long", "two kinds", "spread"],
)
def test_times_are_said_to_vary_only_if_the_run_times_do(seconds, fields, varies):
    assert ("Times vary widely" in only(timed(seconds, **fields), "duration").effect) == varies


def test_cold_starts_do_not_make_run_times_vary():
    made = timed([1.0] * 50) + timed([1.0] * 10, cold=True, startup_s=15.0)
    assert "vary" not in only(made, "duration").effect


def test_a_line_is_pasted_where_the_option_is_really_set(monkeypatch):
    monkeypatch.setenv("GPU_DASH_FUNCTIONS", "{f = {duration = 60}}")
    assert only(calls(200), "duration").paste_in == "this function's limits in GPU_DASH_FUNCTIONS"
    assert only(calls(200), "duration", functions={"f": {"memory_mb": 9}}).paste_in == "the decorator"


def test_xlarge_is_not_scaled_and_costs_double():
    item = only(calls(200, size="xlarge", duration_scale=1.0, requested_s=60), "duration")
    assert item.paste == "duration=8"
    assert item.runs_a_day["anonymous"] == pytest.approx((1, 10.9), abs=0.1)


def test_times_from_other_hardware_and_auto_get_no_duration():
    assert not report(calls(200, duration_scale=None, requested_s=None, size=None)).advice
    assert not report(calls(200, duration_kind="auto")).advice


@pytest.mark.parametrize(("requested_s", "who"), [(121, "anonymous"), (450, "anonymous and free")])
def test_a_reservation_that_locks_out_a_tier_needs_no_completed_call(requested_s, who):
    refused = calls(1, "quota_exceeded", requested_s=requested_s, run_s=None)
    item = only(refused, "lockout")
    assert (item.title, item.paste) == (f"Its reservation locks out {who} visitors", "duration=80")
    assert "not been measured" in item.effect

    item = only(calls(200, requested_s=requested_s), "lockout")
    assert (item.paste, item.runs_a_day["anonymous"].before) == ("duration=5", 0)


def test_a_function_that_only_start_up_calls_gets_no_advice_about_visitors():
    compiling = {"function": "compile", "requested_s": 2250, "duration_kind": "fixed", "cold": True}
    visits = calls(3, source="browser", **WELL_SET)

    assert not report(calls(1, **compiling)).advice
    assert not report(calls(40, startup_s=9, **compiling) + visits).advice
    assert only(calls(1, **compiling) + calls(1, source="api", **compiling), "lockout")
    cut = calls(
        10, "reservation_exceeded", function="compile", requested_s=3, run_s=2.9, duration_kind="fixed"
    )
    assert only(cut + visits, "cut_short").runs_a_day is None


def test_work_that_is_too_long_for_a_tier_is_not_promised_to_fit():
    assert "still more than" in only(calls(50, requested_s=225, run_s=140), "lockout").effect
    for fields in ({"run_s": 140}, {"run_s": 90, "duration_kind": "auto"}):
        item = only(calls(50, requested_s=147, **fields), "lockout")
        assert item.paste is None and "stopped 50 of its last 50 calls" in item.effect


def test_a_lower_time_limit_ends_the_lockout_of_auto():
    made = calls(40, duration_kind="auto", requested_s=195, time_limit_s=120)
    assert only(made, "lockout").paste == "time_limit=70"
    assert not report(made + calls(1, duration_kind="auto", requested_s=120, time_limit_s=70)).advice


def test_workers_that_never_start_and_one_slow_first_call_do_not_set_the_duration():
    stuck = calls(2, "reservation_exceeded", run_s=None, cold=None, startup_s=None)
    assert only(calls(1, run_s=60, cold=False) + calls(60) + stuck, "duration").paste == "duration=5"


def test_cuts_are_reported_for_auto_and_early_but_not_once_the_cause_is_gone():
    cut = {"requested_s": 3, "run_s": 2.9}
    assert only(calls(10, "reservation_exceeded", duration_kind="fixed", **cut), "cut_short")
    assert only(calls(40) + calls(9, "reservation_exceeded", duration_kind="auto", **cut), "cut_short")
    earlier = calls(30, "reservation_exceeded", duration_kind="fixed", **cut)
    assert not report(earlier + calls(200, duration_kind="callable", requested_s=9)).advice


def test_a_callable_is_judged_by_what_it_asked():
    made = [c for seconds in (30, 150) for c in calls(20, duration_kind="callable", requested_s=seconds)]
    assert "20 of its last 40 calls asked for too much" in only(made, "lockout").evidence


@pytest.mark.parametrize("whole", [0, 10, 200])
def test_calls_that_are_cut_short_raise_it_well_past_what_they_got(whole):
    tight = {"requested_s": 6, "duration_kind": "fixed"}
    made = calls(whole, **tight) + calls(30, "reservation_exceeded", run_s=5.9, **tight)
    item = only(made, "cut_short")
    duration = int(item.paste.removeprefix("duration="))

    assert duration * 1.5 >= 9 and "may still be too little" in item.effect
    assert not report(made + calls(1, duration_kind="fixed", requested_s=round(duration * 1.5))).advice


def test_calls_that_the_time_limit_stopped_do_not_shorten_it():
    made = calls(100, time_limit_s=20) + calls(10, "time_limit", run_s=20, time_limit_s=20)
    assert 21 <= 1.5 * int(only(made, "duration").paste.removeprefix("duration=")) <= 30


XLARGE = {"size": "xlarge", "duration_scale": 1.0, "total_mb": 96_000, "peak_memory_mb": 4000} | WELL_SET


def test_the_size_that_fits():
    assert only(calls(40, loaded_mb=20_000, **XLARGE), "size").paste == 'size="large"'
    assert not report(calls(40, loaded_mb=40_000, **XLARGE)).advice
    assert not report(
        calls(2, "out_of_memory", setup="on large") + calls(40, loaded_mb=20_000, **XLARGE)
    ).advice

    full = calls(40, loaded_mb=40_000, peak_memory_mb=6000, total_mb=48_000, **WELL_SET)
    for made in (full, calls(40, **WELL_SET) + calls(3, "out_of_memory", **WELL_SET)):
        assert only(made, "size").paste == 'size="xlarge"'


@pytest.mark.parametrize(
    ("cap_mb", "fields", "paste"),
    [
        (8192, {}, "memory_mb=1664"),
        (1024, {}, "memory_mb=1536"),
        (2048, {}, None),
        (8192, {"total_mb": None}, None),
        (8192, {"memory_shared": True}, None),
    ],
)
def test_a_cap_far_from_the_peak(cap_mb, fields, paste):
    fields = {"memory_limit_mb": cap_mb, "peak_memory_mb": 1000} | WELL_SET | fields
    made = calls(40, **{"total_mb": 48_000} | fields)
    assert [item.paste for item in report(made).advice] == ([paste] if paste else [])


def test_a_cap_that_stops_calls_is_raised_and_a_ceiling_in_the_way_is_named():
    fields = {"memory_limit_mb": 1024, "peak_memory_mb": 300, "total_mb": 48_000} | WELL_SET
    made = calls(40, **fields) + calls(3, "memory_limit", **fields)
    item = only(made, "memory_mb", normal_memory_mb=1024)
    assert item.paste == "memory_mb=1536" and "normal_memory_mb" in item.paste_in


def test_a_leak_is_told_from_a_cache_that_has_filled():
    assert "8.0 MB behind" in only(calls(60, kept_mb=8, **WELL_SET), "leak").evidence
    assert not report(calls(30, kept_mb=8, **WELL_SET) + calls(30, kept_mb=0, **WELL_SET)).advice


@pytest.mark.everywhere
@pytest.mark.parametrize("leaks", [True, False])
@pytest.mark.fake_gpu
def test_a_real_leak_is_measured_and_a_large_result_is_not_one(decorate, manager, leaks):
    kept = []

    @decorate
    def work():
        time.sleep(0.002)
        data = b"x" * 3 * 2**20
        if leaks:  # In new pages: a long test run leaves the heap with room to spare.
            kept.append(mmap.mmap(-1, len(data)))
            kept[-1].write(data)
        time.sleep(0.002)
        return data

    for _ in range(32):
        work()
    found = advice.report(manager._engine.history.store(), manager._engine.app())
    assert ("leak" in [item.kind for item in found.advice]) == leaks


def test_early_input_errors_point_to_check_until_it_catches_them():
    frames = '  File "/app/app.py", line 7, in f\nValueError'
    bad = {"error_type": "ValueError", "traceback": frames} | WELL_SET
    good = calls(40, **WELL_SET)
    made = good + calls(4, "error", run_s=0.01, **bad)

    assert "ValueError at app.py:7 in f" in only(made, "check").evidence
    assert not report(good + calls(4, "error", **bad)).advice
    assert not report(made + calls(1, "rejected", error_type="ValueError", run_s=None, setup=None)).advice


def test_many_cold_starts():
    item = only(calls(40, cold=True, startup_s=4, requested_s=15), "cold_starts")
    assert "40 of its last 40" in item.evidence
    assert item.runs_a_day["anonymous"] == pytest.approx((12.2, 15.5), abs=0.2)


def test_the_command_gives_text_and_json(tmp_path):
    with closing(Store(tmp_path / "home/history.sqlite3")) as store:
        store.add(Batch(calls(200, function="é\x1b[2J\nforged", queue_size=1, source="browser")))
    command = [sys.executable, "-m", "gpu_dash", "advise"]

    status, text = run(command, SPACE_ID="a/b")
    assert status == 0 and "\x1b" not in text and "\nforged" not in text
    assert "In the decorator: duration=5" in text and re.search(
        r"Estimated .* anonymous 6\.5 -> 2[23]\.", text
    )
    assert "GPU_DASH_ARCHIVE_DIR=" in text

    queue, duration = json.loads(run([*command, "--json"])[1])["advice"]
    assert queue["paste"] == "demo.queue(max_size=32)"
    assert duration["estimate"]["runs_a_day"]["anonymous"] == pytest.approx(
        {"before": 6.5, "after": 22.9}, 0.01
    )


def test_the_tab_shows_it_to_maintainers_alone_and_as_text(manager):
    name = "<img src=x>"
    work = zerogpu_decorator(lambda: None, name=name, memory_mb=4096)
    for _ in range(30):
        work()

    for query in ("page=overview", "page=functions"):
        page = draw(manager, query)["page"]
        assert f"Its memory cap is far above its peak {name}" in words(page) and name not in page
        assert "In the decorator: memory_mb=" in words(page) and "Estimate." in page
        assert "memory_mb" not in draw(manager, query, token="")["page"]


@pytest.mark.zerogpu
@pytest.mark.parametrize("has_tab", [True, False])
def test_the_log_has_what_is_known_at_launch_once(manager, launch, caplog, has_tab):
    @zerogpu_decorator(duration=120)
    def slow():
        return "done"

    with gr.Blocks() as demo:
        gr.Button().click(slow, outputs=gr.Textbox())
        if has_tab:
            stats_tab()
    url = launch(demo)
    if not has_tab:  # Then only a request shows that the app is being served.
        Visit(url, "slow").seen()
    eventually(lambda: "demo.queue(max_size=32)" in caplog.text)
    Visit(url, "slow").seen()

    assert caplog.text.count("locks out anonymous visitors") == 1 and "180 s of quota" in caplog.text
    assert manager._engine.history.store().latest_calls(1)[0].queue_size == 1


@pytest.mark.zerogpu
def test_the_log_at_launch_leaves_out_a_function_that_ran_at_start_up(manager, launch, caplog):
    zerogpu_decorator(lambda: None, duration=1500, name="compile")()
    slow = zerogpu_decorator(lambda: None, duration=120, name="slow")
    with gr.Blocks() as demo:
        gr.Button().click(slow)
        stats_tab()
    launch(demo)

    eventually(lambda: "demo.queue(max_size=32)" in caplog.text)  # It comes after every lockout.
    assert caplog.text.count("locks out") == 1 and "180 s of quota" in caplog.text
