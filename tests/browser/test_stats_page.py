import sys
from contextlib import suppress
from datetime import datetime, timedelta, timezone

import gradio as gr
import pytest
from gradio_client import Client
from playwright.sync_api import expect
from support.processes import script, serving
from support.stats import open_tab, row, wait_for_chart

from gpu_dash import stats_tab, zerogpu_decorator

pytestmark = pytest.mark.browser


def app(**options):
    with gr.Blocks() as demo:
        with gr.Tab("Demo"):
            gr.Markdown("Hello")
        stats_tab(**options)
    return demo


def test_it_polls_only_while_it_is_open_and_loads_nothing_from_elsewhere(page, launch, manager):
    url, requests = launch(app(public=True)), []
    page.on("request", lambda request: requests.append(request.url))

    def ours_during(milliseconds):
        requests.clear()
        page.wait_for_timeout(milliseconds)
        return [request for request in requests if "gpu_dash" in request or "plotly" in request]

    page.goto(url)
    assert not ours_during(2500)
    requests.clear()
    open_tab(page)
    wait_for_chart(page, "memory", "true")
    assert all(request.startswith(url) for request in requests if "font" not in request)
    assert ours_during(2500) and not [request for request in requests if "queue" in request]
    open_tab(page, "Demo")
    page.wait_for_timeout(500)
    assert not ours_during(2500)


def test_a_locked_tab_opens_with_the_token(page, launch, monkeypatch):
    monkeypatch.setenv("GPU_DASH_TOKEN", "sesame")
    zerogpu_decorator(len, name="count")("")
    page.goto(launch(app()))
    open_tab(page)

    expect(page.get_by_text("These stats are private.")).to_be_visible()
    for token, shown in (
        ("wrong", page.get_by_text("That is not the token.")),
        ("sesame", row(page, "count")),
    ):
        page.get_by_label("Stats token").fill(token)
        page.get_by_role("button", name="Unlock").click()
        expect(shown).to_be_visible()


def test_the_printed_link_opens_the_tab_and_the_charts_outlast_a_restart(page):
    source = script("""
        from gpu_dash import stats_tab, zerogpu_decorator
        import gradio as gr
        with gr.Blocks() as demo:
            with gr.Tab("Demo"):
                gr.Button().click(zerogpu_decorator(lambda: None, name="work"), api_name="work")
            stats_tab()
        demo.launch()
    """)
    for calls in (1, 2):
        with serving([sys.executable, source]) as link:
            Client(link.partition("#")[0], verbose=False).predict(api_name="/work")
            page.goto(link)

            expect(row(page, "work")).to_have_count(calls)
            wait_for_chart(page, "calls", f"traces[0].y.reduce((a, b) => a + b) === {calls}")
            assert "token" not in page.url
    expect(page.get_by_text("The app is not answering.")).to_be_visible()


def test_names_and_errors_stay_text_and_times_are_the_viewers(page, launch, manager, tmp_path):
    markup = '<img src=x onerror="window.hit=1"><a href="/x">**b**</a> %{y} ${1}'
    with suppress(ValueError):
        zerogpu_decorator(lambda: int(markup), name=markup)()
    url = launch(app())
    page.goto(f"{url}#gpu-dash-token={(tmp_path / 'home/token').read_text()}")

    expect(page.locator(".gd-name")).to_have_text(markup)
    expect(page.locator(".gd-error summary")).to_contain_text(markup)
    wait_for_chart(page, "time", "true")
    page.locator('[data-chart="time"] .point').hover(force=True)
    expect(page.locator(".hovertext")).to_contain_text(markup)
    assert page.locator(".gpu-dash img, .gpu-dash a").count() == 0 and not page.evaluate("window.hit")
    tokyo = datetime.fromtimestamp(manager.recent_calls()[0].started_at, timezone(timedelta(hours=9)))
    expect(page.locator(".gd-call time")).to_contain_text(f"{tokyo:%H:%M:}")
    wait_for_chart(page, "time", f"traces[0].x[0].startsWith('{tokyo:%Y-%m-%dT%H:%M}')")
