"""The tab's server side, asked over HTTP as any client could ask it."""

import json
import re
import stat
import threading
from contextlib import suppress

import gradio as gr
import httpx
import plotly.graph_objects as go
import pytest
from gradio_client import Client
from support.waiting import eventually, states

from gpu_dash import GPUDashError, GPUResourceManager, Settings, stats_tab, zerogpu_decorator
from gpu_dash.dashboard import charts
from gpu_dash.insights.summaries import Level, Window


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


def asker(demo, url):
    (index,) = (i for i, fn in demo.fns.items() if str(fn.api_name).startswith("gpu_dash_"))

    def ask(query=None, **options):
        response = httpx.post(
            f"{url}gradio_api/run/predict", json={"fn_index": index, "data": [query]}, **options
        )
        return response.raise_for_status().json()["data"][0]

    return ask


def test_a_stranger_learns_nothing_but_how_to_get_in(serve):
    url, ask = serve(token="sesame")
    attempts = [None, "sesame", [], {}, *({"token": t} for t in ("", "wrong", "sésame", True, ["sesame"]))]

    for answer in [*map(ask, attempts), ask(params={"token": "sesame"})]:
        assert answer == {"role": "stranger", "help": "Enter the value of GPU_DASH_TOKEN."}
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
    assert answer["charts"]["calls"]["data"][0]["y"] == [1]
    assert not re.search(r"private words|ValueError|test_tab\.py", json.dumps(answer))


def test_off_a_space_a_token_is_made_kept_and_printed_as_a_link(serve, tmp_path, capsys):
    (url, ask), _ = serve(), serve()

    token = (tmp_path / "home/token").read_text()
    printed = capsys.readouterr().out
    assert f"{url}#gpu-dash-token={token}" in printed and printed.count(token) == 2
    assert stat.S_IMODE((tmp_path / "home/token").stat().st_mode) == 0o600
    assert ask({"token": token})["role"] == "maintainer"


def test_on_a_space_no_token_is_made_and_an_empty_one_opens_nothing(serve, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("gpu_dash.environment.is_space", lambda: True)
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


def test_every_figure_is_valid_plotly(serve):
    figures = serve(public=True)[1]()["charts"]

    assert set(figures) == {"calls", "time", "peak", "memory"}
    assert all(go.Figure(figure).layout.yaxis.title.text for figure in figures.values())


def test_a_chart_that_breaks_costs_only_itself(serve, monkeypatch):
    monkeypatch.setattr(charts, "run_time", lambda *_: 1 / 0)

    answer = serve(public=True)[1]()

    assert answer["charts"]["time"] is None and answer["charts"]["calls"] and answer["panels"]["recent"]


def test_a_time_with_no_samples_is_a_gap():
    levels = [Level(at, "cpu", 100, 0) for at in (0, 15, 400, 415)]

    assert charts.device_memory(levels, Window(0, 900))["data"][0]["y"] == [100, 100, None, 100, 100]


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
    assert re.search(r"Reserved.*<b>64 MB</b>", panels["devices"])
    assert all(job.exception() is None for job in jobs)


def test_a_misplaced_or_mistyped_call_says_so():
    with pytest.raises(GPUDashError, match=r"inside `with gr.Blocks"):
        stats_tab()
    with gr.Blocks(), pytest.raises(TypeError, match="public must be True or False"):
        stats_tab(public="false")
