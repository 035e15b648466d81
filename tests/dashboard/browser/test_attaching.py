"""The tab in each kind of app, and by each way of serving one."""

import inspect
import shutil
import socket
import sys
import time
from contextlib import closing
from pathlib import Path

import gradio as gr
import httpx
import pytest
from playwright.sync_api import expect
from support.processes import free_port, script, serving
from support.stats import OWN_PAGE, chart_data, go_to, open_tab, row, tile, totals
from support.waiting import eventually

from benchmarks import traffic
from gpu_dash import stats_tab, zerogpu_decorator
from gpu_dash.history import Store

pytestmark = pytest.mark.browser

_APP = """
    import os
    from gpu_dash import routes, stats_tab, zerogpu_decorator
    import fastapi, gradio as gr, uvicorn
    zerogpu_decorator(len, name="work")("")
    with gr.Blocks() as demo:
        with gr.Tab("Demo"):
            gr.Markdown("Hello")
        stats_tab(public=True)
    options = {"app_kwargs": {"routes": routes()}}
"""


@pytest.mark.parametrize("kind", ["Interface", "ChatInterface"])
def test_below_an_interface_it_stays_folded_and_silent_until_it_is_asked_for(page, launch, manager, kind):
    work, requests = zerogpu_decorator(lambda text, history=None: text, name="work"), []
    with (
        gr.ChatInterface(work)
        if kind == "ChatInterface"
        else gr.Interface(work, ["text", "text"], "text") as demo
    ):
        stats_tab(public=True)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(launch(demo))
    page.get_by_role("textbox").first.fill("Hello")
    page.keyboard.press("Enter") if kind == "ChatInterface" else page.get_by_role(
        "button", name="Submit"
    ).click()
    expect(page.get_by_role("button", name="Show stats")).to_be_visible()
    assert not [request for request in requests if "gpu-dash" in request]

    page.get_by_role("button", name="Show stats").click()
    go_to(page, "Calls")

    expect(row(page, "work")).to_contain_text("ok")


def shows_its_call(page, url):
    page.goto(url)
    expect(page.get_by_text("Hello")).to_be_visible()
    while not tile(
        page, "Calls"
    ).is_visible():  # A rendered page ignores clicks until its scripts have loaded.
        open_tab(page)
        page.wait_for_timeout(500)
    assert totals(chart_data(page, "Calls by outcome")) == {"ok": 1}
    page.goto(page.get_by_role("link", name="Open as a page").get_attribute("href"))
    assert totals(chart_data(page, "Calls by outcome")) == {"ok": 1} and page.url.startswith(url + OWN_PAGE)
    assert httpx.get(f"{url}gradio_api/gpu-dash/health").text == "healthy"


def accepts_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_mounted_under_a_path(page):
    port = free_port()
    mount = f"    uvicorn.run(gr.mount_gradio_app(fastapi.FastAPI(), demo, '/a/b', **options), port={port})"
    with serving([sys.executable, script(_APP + mount)]):
        eventually(lambda: accepts_connections(port))
        shows_its_call(page, f"http://127.0.0.1:{port}/a/b/")


def test_with_server_side_rendering(page):
    if shutil.which("node") is None:
        pytest.skip("no Node.js on PATH, for server-side rendering")
    port = free_port()
    launch = f"    demo.launch(ssr_mode=True, server_port={port}, prevent_thread_lock=True, **options)\n"
    launch += "    assert demo.node_process\n    open('ready', 'w')\n    demo.block_thread()"
    with serving([sys.executable, script(_APP + launch)]) as link:
        assert link.startswith(f"http://127.0.0.1:{port}/{OWN_PAGE}#")
        eventually(Path("ready").exists, 60)
        shows_its_call(page, f"http://127.0.0.1:{port}/")


def test_serve_shows_stored_history_with_no_app(page, tmp_path):
    now = time.time()
    with closing(Store(tmp_path / "home/history.sqlite3")) as store:
        traffic.fill(store, 400, now - 9 * 86_400, now - 5 * 86_400)
        calls = sum(1 + (call.repeats or 0) for call in store.latest_calls(400))

    with serving([sys.executable, "-m", "gpu_dash", "serve"]) as link:
        page.goto(link)

        expect(page.locator(".verdict:visible")).to_contain_text("The last call was 5 days ago")
        expect(page.locator(".tile").first).to_have_text(f"Calls {calls} last 30 days")
        expect(page.get_by_role("link", name="Settings")).to_have_count(0)
        go_to(page, "Functions")
        assert list(totals(chart_data(page, "Run time"))) == ["p50", "p95", "p99"]
        go_to(page, "Calls")
        page.locator("tr.call").first.click()
        expect(page.get_by_role("heading", name="Time line")).to_be_visible()


def test_on_one_of_several_pages_and_under_css_that_restyles_everything(page, launch, manager):
    zerogpu_decorator(len, name="work")("")
    css = """
        html { font-size: 40px }
        div { line-height: 5 !important; letter-spacing: 9px; text-transform: uppercase }
        div { padding: 3px !important }
        a, h2, svg, table, section, .tile { display: none !important }
    """
    in_launch = "css" in inspect.signature(gr.Blocks.launch).parameters
    with gr.Blocks(**{} if in_launch else {"css": css}) as demo:
        gr.Markdown("Hello")
    with demo.route("Admin"):
        stats_tab(public=True)
    url = launch(demo, **{"css": css} if in_launch else {})

    def look():
        chart_data(page, "Calls by outcome")
        expect(page.locator(".picture svg").first).to_be_visible()
        return page.locator(".tile").first.evaluate("(tile) => [tile.offsetHeight, tile.innerText]")

    page.goto(f"{url}admin")
    in_the_tab = look()
    page.goto(url + OWN_PAGE)

    assert in_the_tab == look()
