"""The dashboard's routes and access rules in a launched app, asked as any client could ask them."""

import json
import re
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import fastapi
import gradio as gr
import httpx
import pytest
from fastapi.testclient import TestClient
from gradio_client import Client
from support.processes import free_port
from support.shapes import blocks
from support.stats import OWN_PAGE, parts_of, post, words
from support.visitor import Visit
from support.waiting import eventually, scheduler_state, states
from support.work import fill

from gpu_dash import (
    GPUDashError,
    GPUResourceManager,
    Settings,
    routes,
    stats_tab,
    zerogpu_decorator,
)
from gpu_dash.dashboard import endpoints
from gpu_dash.dashboard.api import ACTIONS

CALLS = {"query": "page=calls"}


@pytest.fixture
def serve(launch):
    """Give a function that serves an app with one failed call behind it, and returns its URL."""

    def serve(public=False, options=(), **settings):
        manager = GPUResourceManager(False, settings=Settings(**settings))
        with suppress(ValueError):
            zerogpu_decorator(lambda text: int(text), name="transcribe", manager=manager)("private words")
        with gr.Blocks() as demo:
            stats_tab(public=public, manager=manager)
        return launch(demo, **dict(options))

    return serve


def test_a_stranger_learns_nothing_but_how_to_get_in(serve):
    url = serve(token="sesame")
    bodies = [{}, *({"token": token} for token in ("", "wrong", "sésame", True, ["sesame"])), {"query": 3}]

    for action in ACTIONS:
        for answer in [
            *(post(url, action, body) for body in bodies),
            post(url, action, params={"token": "sesame"}),
        ]:
            assert answer.keys() == {"role", "parts", "status"} and answer["parts"].keys() == {"access"}
            assert (answer["role"], answer["status"]) == ("stranger", 403)
            assert "private. Enter the value of GPU_DASH_TOKEN." in words(parts_of(answer)["access"])
    for page in ("", "config", "gradio_api/info", OWN_PAGE):
        assert not re.search("transcribe|sesame|private words", httpx.get(url + page).text)


def test_the_token_opens_everything_from_the_field_or_a_header(serve):
    url = serve(token="sesame")
    bearer = {"Authorization": "Bearer sesame"}

    for answer in (post(url, body=CALLS | {"token": " sesame "}), post(url, body=CALLS, headers=bearer)):
        assert answer["role"] == "maintainer" and "private words" in parts_of(answer)["page"]


def test_off_a_space_a_token_is_made_kept_and_printed_as_a_link(serve, tmp_path, capsys):
    url, _ = serve(), serve()

    token = (tmp_path / "home/token").read_text()
    printed = capsys.readouterr().out
    assert f"{url}{OWN_PAGE}#gpu-dash-token={token}" in printed and printed.count(token) == 2
    assert stat.S_IMODE((tmp_path / "home/token").stat().st_mode) == 0o600
    assert post(url, body={"token": token})["role"] == "maintainer"


def test_with_a_token_of_ones_own_the_address_is_printed_without_it(launch, monkeypatch, capsys):
    monkeypatch.setenv("GPU_DASH_TOKEN", "my-own-secret")
    with gr.Blocks() as demo:
        stats_tab()
    url, printed = launch(demo), capsys.readouterr().out

    assert f"which GPU_DASH_TOKEN opens: {url}{OWN_PAGE}\n" in printed and "my-own-secret" not in printed


def test_on_a_space_no_token_is_made_and_an_empty_one_opens_nothing(serve, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("gpu_dash.core.environment.is_space", lambda: True)
    monkeypatch.setenv("GPU_DASH_TOKEN", "")

    answer = post(serve(), body={"token": ""}, headers={"Authorization": "Bearer"})

    assert answer["role"] == "stranger" and "Add a secret named GPU_DASH_TOKEN" in parts_of(answer)["access"]
    assert not (tmp_path / "home/token").exists() and "token" not in capsys.readouterr().out


@pytest.mark.parametrize("added_by", ["tab", "routes"])
def test_it_stays_behind_the_apps_own_login_but_the_health_route_does_not(launch, added_by, monkeypatch):
    monkeypatch.setenv("GPU_DASH_TOKEN", "sesame")
    with gr.Blocks() as demo:
        if added_by == "tab":
            stats_tab(public=True)
    url = launch(demo, auth=("kim", "secret"), app_kwargs={"routes": routes()})

    with httpx.Client(base_url=url + OWN_PAGE) as client:

        def statuses():
            pages = [client.get(path) for path in ("", "static/page.js")]
            return [
                each.status_code for each in (*pages, client.post("actions/view", json={"token": "sesame"}))
            ]

        assert statuses() == [401] * 3 and client.get("health").text == "idle"
        client.post(f"{url}login", data={"username": "kim", "password": "secret"}).raise_for_status()
        assert statuses() == [200] * 3


def test_it_stays_behind_a_mounted_apps_auth_dependency():
    with gr.Blocks() as demo:
        stats_tab(public=True)
    app = gr.mount_gradio_app(
        fastapi.FastAPI(), demo, "/a", auth_dependency=lambda request: request.headers.get("user")
    )

    def status(**headers):
        return TestClient(app).post(f"/a/{OWN_PAGE}actions/view", json={}, headers=headers).status_code

    assert (status(), status(user="kim")) == (401, 200)


def test_routes_alone_add_a_private_page_and_print_its_link(launch, capsys):
    url = launch(gr.Interface(str, "text", "text", flagging_mode="never"), app_kwargs={"routes": routes()})

    token = re.search(rf"{url}{OWN_PAGE}#gpu-dash-token=(\S+)", capsys.readouterr().out)[1]
    assert (post(url)["role"], post(url, body={"token": token})["role"]) == ("stranger", "maintainer")
    moved = httpx.get(f"{url}{OWN_PAGE[:-1]}?call=1", follow_redirects=True)
    assert moved.url == f"{url}{OWN_PAGE}?call=1" and "static/page.js" in moved.text


@pytest.mark.skipif(not hasattr(gr, "Server"), reason="this Gradio has no gr.Server")
def test_routes_work_on_a_server_that_has_a_route_for_every_path(monkeypatch, capsys):
    monkeypatch.setenv("GRADIO_SERVER_MODE_ENABLED", "")  # Launching sets it for the whole process.
    server = gr.Server()
    server.get("/site/{anything:path}")(lambda anything: "the app's own")
    server.get("/gradio_api/gpu-{anything:path}")(lambda anything: "the app's own")
    options = {
        "server_name": "127.0.0.1",
        "server_port": free_port(),
        "prevent_thread_lock": True,
        "quiet": True,
    }
    url = server.launch(app_kwargs={"routes": routes()}, **options)[1]
    try:
        token = re.search(rf"{url}{OWN_PAGE}#gpu-dash-token=(\S+)", capsys.readouterr().out)[1]
        assert "Idle" in parts_of(post(url, body={"token": token}))["verdict"]
        assert httpx.get(f"{url}{OWN_PAGE}health").text == "idle"
    finally:
        server.get_blocks().close(verbose=False)


def test_each_of_two_tabs_has_its_own_manager_and_access(launch, capsys):
    other = GPUResourceManager(False)
    zerogpu_decorator(len, name="of_the_other", manager=other)
    with gr.Blocks() as inner:
        second = stats_tab("Other", public=True, manager=other)
    with gr.Blocks() as demo:
        stats_tab()
        inner.render()
    url = launch(demo)

    assert f"{OWN_PAGE}?tab={second.elem_id}#" in capsys.readouterr().out
    assert post(url)["role"] == post(url, params={"tab": "gone"})["role"] == "stranger"
    assert "of_the_other" in parts_of(post(url, params={"tab": second.elem_id}))["selection"]


def test_a_bad_request_is_refused_with_its_cause(serve):
    url = serve(public=True) + OWN_PAGE
    refusals = [
        ("actions/view", b"[", 400, "must be a JSON object"),
        ("actions/view", b"\xff" * 9, 400, "must be a JSON object"),
        ("actions/view", b"[" * 100_000, 400, "must be a JSON object"),
        ("actions/view", b" " * (endpoints.MAX_BODY_BYTES + 1), 413, "at most 262,144 bytes"),
        ("actions/view", b'{"query": "page=nothing"}', 400, "page must be one of overview, calls"),
        ("actions/nothing", b"{}", 404, "The actions are view"),
    ]

    for path, content, status, cause in refusals:
        response = httpx.post(url + path, content=content)
        assert response.status_code == status and cause in response.text
    for name in ("%2e%2e/auth.py", "nothing.js", "styles"):
        assert httpx.get(f"{url}static/{name}").status_code == 404


def test_a_file_that_has_not_changed_is_not_sent_again(serve):
    address = f"{serve()}{OWN_PAGE}static/dashboard.js"

    first = httpx.get(address)

    assert first.headers["content-type"].startswith("text/javascript")
    assert httpx.get(address, headers={"If-None-Match": first.headers["etag"]}).status_code == 304


def test_a_visitor_who_never_opens_it_gets_under_2_kb_and_no_handler(launch):
    def serve(has_tab):
        with gr.Blocks() as demo:
            with gr.Tab("Demo"):
                gr.Markdown("Hello")
            if has_tab:
                stats_tab()
        return launch(demo)

    plain, url = serve(False), serve(True)

    for page in ("", "config"):
        assert len(httpx.get(url + page).content) - len(httpx.get(plain + page).content) < 2000
    (event,) = httpx.get(url + "config").json()["dependencies"]
    assert not event["queue"] and not event["backend_fn"]
    assert "gpu_dash" not in Client(url, verbose=False).view_api(print_info=False, return_format="str")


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
    first = Visit(url, "run", "a")
    eventually(Path("running").exists)
    with ThreadPoolExecutor(20) as viewers:
        answers = viewers.map(post, [url] * 40)
        second = Visit(url, "run", "b")
        assert all(answer["parts"]["verdict"] for answer in answers)
    eventually(lambda: re.search(r"emulated\).* work [6-9]\d MB", words(parts_of(post(url))["devices"])))
    Path("done").touch()

    assert demo._queue.max_size == 1 and [first.seen()["result"], second.seen()["result"]] == [["a"], ["b"]]
    assert scheduler_state()["requests"] == requests + 2


@pytest.mark.zerogpu
def test_each_functions_reservation_and_size_are_shown(manager, launch):
    zerogpu_decorator(len, name="varied", duration=lambda text: len(text), size="xlarge")("12345")
    with gr.Blocks() as demo:
        for name, size in [("small", "large"), ("big", "xlarge")]:
            gr.Button().click(zerogpu_decorator(len, name=name, duration=20, size=size), gr.Textbox())
        stats_tab(public=True)

    shown = words(parts_of(post(launch(demo), body={"query": "page=functions"}))["page"])

    assert "big normal 120 s no limit 20 s xlarge small normal 120 s no limit 30 s large" in shown
    assert "varies, last 5 s xlarge" in shown


def test_it_opens_and_shows_who_runs_and_waits_while_gradios_threads_are_all_taken(launch):
    manager, done = GPUResourceManager(False, max_concurrent=1), threading.Event()
    hold = zerogpu_decorator(
        lambda: done.wait() and None, name="hold", time_limit=50, memory_mb=64, manager=manager
    )
    with gr.Blocks() as demo:
        gr.Button().click(hold, api_name="hold", concurrency_limit=2)
        stats_tab(public=True, manager=manager)
    url = launch(demo, max_threads=2)
    client = Client(url, verbose=False)
    jobs = [client.submit(api_name="/hold") for _ in range(4)]
    try:
        eventually(
            lambda: states(manager) == ["running", "waiting"] and len(manager._engine.queued_visitors()) == 2
        )
        parts = parts_of(post(url))
        assert httpx.get(f"{url}{OWN_PAGE}static/page.js").is_success
    finally:
        done.set()

    running = words(parts["running"])
    assert re.search(
        r"running.* of 50 s.* of 64 MB.*waiting for a slot.* hold . 2 in Gradio's queue waited up to", running
    )
    assert "64 MB reserved" in parts["devices"] and "Cancel" not in running
    assert all(job.exception() is None for job in jobs)


def test_a_name_that_cannot_be_shown_is_refused_and_the_page_keeps_working(serve):
    url, token = serve(token="sesame"), {"token": "sesame"}

    refusal = post(url, "change_settings", token | {"edits": {"functions": {"\ud800": {"time_limit": 5}}}})

    assert refusal["status"] == 400 and refusal["error"].encode()
    for query in ("page=settings", "page=calls&search=\ud800&function=%ED%A0%80%00"):
        assert "could not be drawn" not in json.dumps(
            post(url, body=token | {"query": query, "zone": "\ud800"})["parts"]["page"]
        )


def test_a_misplaced_or_mistyped_call_says_so():
    with pytest.raises(GPUDashError, match=r"inside `with gr.Blocks"):
        stats_tab()
    with gr.Blocks(), pytest.raises(TypeError, match="public must be True or False"):
        stats_tab(public="false")
