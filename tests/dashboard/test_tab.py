"""The tab's server side, asked as any client could ask it."""

import asyncio
import html
import json
import re
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import gradio as gr
import httpx
import plotly.graph_objects as go
import pytest
from gpu_dash.dashboard.panels import failures, live
from gpu_dash.dashboard.panels.charts import Charts
from gradio_client import Client
from support.history import call
from support.shapes import blocks
from support.stats import asker, words
from support.visitor import Visit
from support.waiting import eventually, scheduler_state, states
from support.work import fill

from benchmarks import traffic
from gpu_dash import GPUDashError, GPUResourceManager, Settings, stats_tab, zerogpu_decorator
from gpu_dash.core.records import OUTCOMES
from gpu_dash.dashboard import api, cache
from gpu_dash.history import Sample, Store
from gpu_dash.history.rollup_tables import RollupTables
from gpu_dash.history.rows import Batch, peaks_from
from gpu_dash.insights import summaries


@pytest.fixture
def serve(launch):
    """An app with one failed call behind it. Gives its URL, and a way to call the tab's handler by index."""

    def serve(public=False, **settings):
        manager = GPUResourceManager(False, settings=Settings(**settings))
        with suppress(ValueError):
            zerogpu_decorator(lambda text: int(text), name="transcribe", manager=manager)("private words")
        with gr.Blocks() as demo:
            stats_tab(public=public, manager=manager)
        url = launch(demo)
        return url, asker(demo, url)

    return serve


def test_a_stranger_learns_nothing_but_how_to_get_in(serve):
    url, ask = serve(token="sesame")
    attempts = [None, "sesame", [], {}, *({"token": t} for t in ("", "wrong", "sésame", True, ["sesame"]))]

    for answer in [*map(ask, attempts), ask(params={"token": "sesame"})]:
        assert answer == {"role": "stranger", "help": "Enter the value of GPU_DASH_TOKEN.", "sign_in": False}
    for page in ("", "config", "gradio_api/info"):
        assert not re.search("transcribe|sesame|private words", httpx.get(url + page).text)


def test_the_token_opens_everything_from_the_field_or_a_header(serve):
    _, ask = serve(token="sesame")

    for answer in (ask({"token": " sesame "}), ask(headers={"Authorization": "Bearer sesame"})):
        assert answer["role"] == "maintainer"
        assert "private words" in answer["panels"]["recent"]


def test_a_public_tab_shows_figures_but_no_error_text(serve):
    answer = serve(public=True)[1]({"range": ["nonsense"]})

    assert answer["role"] == "viewer" and "transcribe" in answer["panels"]["recent"]
    assert answer["charts"]["calls"]["data"][0]["name"] == "error"
    assert not re.search(r"private words|ValueError|test_tab\.py", json.dumps(answer))


def test_off_a_space_a_token_is_made_kept_and_printed_as_a_link(serve, tmp_path, capsys):
    (url, ask), _ = serve(), serve()

    token = (tmp_path / "home/token").read_text()
    printed = capsys.readouterr().out
    assert f"{url}#gpu-dash-token={token}" in printed and printed.count(token) == 2
    assert stat.S_IMODE((tmp_path / "home/token").stat().st_mode) == 0o600
    assert ask({"token": token})["role"] == "maintainer"


def test_on_a_space_no_token_is_made_and_an_empty_one_opens_nothing(serve, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("gpu_dash.core.environment.is_space", lambda: True)
    monkeypatch.setenv("GPU_DASH_TOKEN", "")
    _, ask = serve()

    answer = ask({"token": ""}, headers={"Authorization": "Bearer"})
    assert answer["role"] == "stranger" and "Add a secret named GPU_DASH_TOKEN" in answer["help"]
    assert not (tmp_path / "home/token").exists() and "token" not in capsys.readouterr().out


def test_the_handler_is_unqueued_and_unlisted(serve):
    url, _ = serve()

    assert not any(event["queue"] for event in httpx.get(url + "config").json()["dependencies"])
    listed = Client(url, verbose=False).view_api(print_info=False, return_format="str")
    assert "gpu_dash" not in listed


@pytest.fixture
def show():
    """Gives the tab's answer to a maintainer, for a manager. It calls the handler without a server."""
    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever)).start()

    def show(manager):
        with gr.Blocks() as demo:
            stats_tab(manager=manager)
        manager._engine.start()
        (handler,) = (each.fn for each in demo.fns.values() if str(each.api_name).startswith("gpu_dash_"))
        token = (manager.settings.home / "token").read_text()

        def ask(**query):
            answer = asyncio.run_coroutine_threadsafe(handler({"token": token, **query}, None), loop)
            return json.loads(json.dumps(answer.result(30), allow_nan=False))

        return ask

    yield show
    asyncio.run_coroutine_threadsafe(loop.shutdown_default_executor(), loop).result(30)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def test_every_figure_is_valid_plotly_whether_empty_or_full(manager, show):
    ask, now = show(manager), time.time()
    empty = ask()["charts"]
    traffic.fill(manager._engine.history.store(), 2000, now - 90 * 86_400, now)
    manager._engine.history.store().add(Batch([call(0, run_s=2)._replace(predicted_s=1.5)]))
    full = ask(range="90 days")

    assert len(full["charts"]) == 9 and len(json.dumps(full)) < 300_000
    assert all(go.Figure(figure).data for figure in full["charts"].values())
    assert all(go.Figure(figure).layout.meta for name, figure in empty.items() if name != "host")
    assert len(full["charts"]["calls"]["layout"]["shapes"]) >= 9


def test_tiles_functions_and_failures_add_up(manager, show):
    gpu = {"device": "cuda:0", "requested_s": 30, "source": "browser"}
    frames = '  File "/app/app.py", line 7, in draw\n  File "/x/site-packages/y.py", line 1, in z\nKeyError'
    calls = [
        call(1, run_s=4, startup_s=2, cold=True, first_output_s=3, peak_memory_mb=700, **gpu),
        call(2, run_s=4, startup_s=0, cold=False, first_output_s=1, **gpu | {"source": "api"}),
        *(
            call(n, "error", run_s=1, startup_s=0, cold=False, error_type="KeyError", traceback=frames, **gpu)
            for n in "ab"
        ),
        call(5, "quota_exceeded", requested_s=30, source="browser"),
    ]
    manager._engine.history.store().add(Batch(calls))
    zerogpu_decorator(len, name="f", time_limit=20, memory_mb=1024)
    zerogpu_decorator(len, name="unused")

    panels = {name: words(panel) for name, panel in show(manager)()["panels"].items()}

    assert panels["tiles"].startswith(
        "Calls 5 last 15 min Success rate 50 % 2 failed · 1 out of quota p95 run time 4 s"
    )
    assert panels["cost"] == "GPU seconds held 12 120 requested GPU seconds wasted 2.0 on failures: 16.6 %"
    assert "f 20 s · 1,024 MB 5 2 1 s 4 s 4 s 700 MB 25 % 2 s browser 80 % · API 20 %" in panels[
        "functions"
    ].replace("999 ms", "1 s")
    assert "unused 120 s 0" in panels["functions"]
    assert panels["failures"].startswith(
        "2 error f KeyError at app.py:7 in draw last What to try. Read the traceback"
    )
    assert "1 quota exceeded f" in panels["failures"]


def test_an_unknown_outcome_is_counted_and_shown_by_its_name_as_text(manager, show):
    name = "<b>novel</b>"
    unknown = [call(number, name, run_s=1, source="fax", fallback_reason=name) for number in range(3)]
    manager._engine.history.store().add(Batch([call("ok", run_s=1), *unknown]))

    answer = show(manager)()

    panels = {key: words(panel) for key, panel in answer["panels"].items()}
    assert name not in json.dumps(answer)
    assert panels["tiles"].startswith("Calls 4 last 15 min Success rate 25 % 3 failed")
    assert panels["failures"].startswith(f"3 {name} f") and "A newer gpu_dash" in panels["failures"]
    assert panels["recent"].count(name) == 6 and "Python 25 % · other 75 %" in panels["functions"]
    for chart in ("calls", "timeline"):
        assert [html.unescape(trace["name"]) for trace in answer["charts"][chart]["data"]] == ["ok", name]
    assert sum(filter(None, answer["charts"]["calls"]["data"][1]["y"])) == 3


def test_during_a_rebuild_a_range_shows_its_true_figures_or_a_note(manager, show, monkeypatch):
    store, now = manager._engine.history.store(), time.time()
    store.add(Batch([call(n, "error", at=now - 5 - 600 * n, run_s=1) for n in range(400)]))
    step = RollupTables.rebuild_step
    monkeypatch.setattr(RollupTables, "rebuild_step", lambda _: False)  # The test takes the steps itself.
    monkeypatch.setattr(cache.Overviews, "fresh", lambda *_: None)
    with store.transaction():
        store.rollups.recount_until(now)
    ask = show(manager)

    step(store.rollups)
    recent, partial = ask(), ask(range="7 days")
    step(store.rollups)
    finished = ask(range="7 days")

    assert words(recent["panels"]["tiles"]).startswith("Calls 2 ")
    assert words(finished["panels"]["tiles"]).startswith("Calls 400 ")
    for panel in ("tiles", "functions", "failures"):
        assert words(partial["panels"][panel]).startswith("History is being upgraded.")
    for chart in ("calls", "percentiles", "phases", "peaks", "seconds"):
        assert (
            not partial["charts"][chart]["data"] and "upgraded" in partial["charts"][chart]["layout"]["meta"]
        )
    assert not partial["panels"]["cost"] and partial["panels"]["recent"] == finished["panels"]["recent"]


def test_every_failure_has_something_to_try():
    assert set(failures.TO_TRY) == set(OUTCOMES) - {"ok", "cancelled"}


def test_a_chart_that_breaks_costs_only_itself(serve, monkeypatch):
    monkeypatch.setattr(Charts, "phases", lambda *_: 1 / 0)

    answer = serve(public=True)[1]()

    assert answer["charts"]["phases"] is None and answer["charts"]["calls"] and answer["panels"]["recent"]


def test_a_time_with_no_calls_or_samples_is_a_gap():
    start = int(time.time()) // 15 * 15 - 450
    window = summaries.Window(start, 15, 30)
    with closing(Store(None)) as store:
        samples = [Sample(start + at, "cpu", 100, 0) for at in (0, 15, 400, 415)]
        store.add(Batch([call(at, at=start + at, run_s=2) for at in (0, 31)], peaks_from(samples)))
        charts = Charts(window, summaries.summarise(store, window), summaries.memory_peaks(store, window), [])

    assert charts.host()["data"][0]["y"] == [100, 100, None, 100, 100]
    assert [y is None for y in charts.percentiles()["data"][0]["y"][:4]] == [False, True, False, True]


def test_many_viewers_share_one_drawing_and_are_not_sent_it_twice(manager, show, monkeypatch):
    monkeypatch.setitem(cache.RANGES, "15 min", cache.Range(900, 600))
    ask = show(manager)

    first, second = ask(), ask()

    assert first["version"] == second["version"]
    assert "charts" not in ask(have=first["version"])


def test_the_verdict_and_live_calls_show_while_the_disk_hangs(manager, show, monkeypatch):
    ask, stalled, freed = show(manager), threading.Event(), threading.Event()
    monkeypatch.setattr(api, "_DRAWING_WAIT_S", 0.05)
    monkeypatch.setattr(live, "_SLOW_WRITE_S", 0)
    monkeypatch.setattr(Store, "add", lambda *_: (stalled.set(), freed.wait()))
    try:
        zerogpu_decorator(len)("")
        stalled.wait()
        panels = ask()["panels"]
    finally:
        freed.set()

    assert "Healthy" in panels["verdict"] and "cannot be read right now" in panels["failures"]
    assert "has kept a write waiting" in panels["storage"]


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
def test_the_tab_says_how_durable_history_is(monkeypatch, tmp_path, on_space, archive, said):
    monkeypatch.setattr("gpu_dash.core.environment.is_space", lambda: on_space)
    (tmp_path / "file").touch()
    engine = GPUResourceManager(False, settings=Settings(archive_dir=archive))._engine
    engine.start()

    eventually(lambda: said in words(live.panels(engine, True, None)["storage"]))
    assert str(tmp_path) not in live.panels(engine, False, None)["storage"]


@pytest.mark.zerogpu
@pytest.mark.fake_gpu
def test_viewers_cost_visitors_no_place_in_the_queue_and_ask_for_no_gpu(manager, launch):
    def work(text):
        held = fill(64)
        Path("running").touch()
        return eventually(Path("done").exists) and held and text

    demo = blocks(zerogpu_decorator(work, name="work"))
    with demo:
        stats_tab(public=True)
    url, requests = launch(demo), scheduler_state()["requests"]
    ask, first = asker(demo, url), Visit(url, "run", "a")
    eventually(Path("running").exists)
    with ThreadPoolExecutor(20) as viewers:
        answers = viewers.map(ask, [{}] * 40)
        second = Visit(url, "run", "b")
        assert all(answer["panels"] for answer in answers)
    eventually(lambda: re.search(r"emulated\).* work [6-9]\d MB", words(ask()["panels"]["devices"])))
    Path("done").touch()

    assert demo._queue.max_size == 1 and [first.seen()["result"], second.seen()["result"]] == [["a"], ["b"]]
    assert scheduler_state()["requests"] == requests + 2


def test_running_and_waiting_calls_show_while_gradios_threads_are_all_taken(launch):
    manager, done = GPUResourceManager(False, max_concurrent=1), threading.Event()
    hold = zerogpu_decorator(
        lambda: done.wait() and None, name="hold", time_limit=50, memory_mb=64, manager=manager
    )
    with gr.Blocks() as demo:
        gr.Button().click(hold, api_name="hold", concurrency_limit=2)
        stats_tab(public=True, manager=manager)
    url = launch(demo, max_threads=2)
    client = Client(url, verbose=False)
    jobs = [client.submit(api_name="/hold") for _ in range(2)]
    try:
        eventually(lambda: states(manager) == ["running", "waiting"])
        panels = asker(demo, url)()["panels"]
    finally:
        done.set()

    assert re.search(r"running.* of 50 s.* of 64 MB.*waiting for a slot", panels["live"])
    assert "64 MB reserved" in panels["devices"] and "Cancel" not in panels["live"]
    assert all(job.exception() is None for job in jobs)


def test_a_misplaced_or_mistyped_call_says_so():
    with pytest.raises(GPUDashError, match=r"inside `with gr.Blocks"):
        stats_tab()
    with gr.Blocks(), pytest.raises(TypeError, match="public must be True or False"):
        stats_tab(public="false")


def test_a_driver_that_hangs_keeps_one_thread_and_the_tab_still_answers(manager, show, monkeypatch):
    ask, answered, asked = show(manager), threading.Event(), []
    assert ask()["panels"]["verdict"]
    monkeypatch.setattr(api, "_LIVE_FRESH_S", 0)
    monkeypatch.setattr(live, "panels", lambda *_: asked.append(1) or (answered.wait(30) and {}))
    stuck = threading.Thread(target=ask)
    stuck.start()
    eventually(lambda: asked)

    assert all(ask()["panels"]["verdict"] for _ in range(3)) and len(asked) == 1
    answered.set()
    stuck.join()
