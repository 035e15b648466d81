import csv
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timedelta, timezone

import gradio as gr
import pytest
from gradio_client import Client
from playwright.sync_api import expect
from support.processes import script, serving
from support.stats import open_tab, row, wait_for_chart
from support.waiting import eventually
from support.work import spin

from benchmarks import traffic
from gpu_dash import CallCancelled, TimeLimitExceeded, stats_tab, zerogpu_decorator
from gpu_dash.history import export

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
    wait_for_chart(page, "host", "true")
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
            wait_for_chart(page, "calls", f"traces[0].y.reduce((a, b) => a + b, 0) === {calls}")
            assert "token" not in page.url
    expect(page.get_by_text("The app is not answering.")).to_be_visible()


def test_names_and_errors_stay_text_and_times_are_the_viewers(page, launch, manager, tmp_path):
    markup = '<img src=x onerror="window.hit=1"><a href="/x">**b**</a> %{y} ${1}'
    for _ in range(3):
        with suppress(ValueError):
            zerogpu_decorator(lambda: int(markup), name=markup)()
    url = launch(app())
    page.goto(f"{url}#gpu-dash-token={(tmp_path / 'home/token').read_text()}")

    expect(page.locator(".gd-name")).to_have_text([markup] * 5)
    expect(page.locator(".gd-message")).to_contain_text(markup)
    expect(page.locator(".gd-verdict")).to_contain_text(f"{markup} has failed 3 times")
    expect(page.locator("option").last).to_have_text(markup)
    wait_for_chart(page, "peaks", "true")
    expect(page.locator(".gd-legend", has_text=markup[:20])).to_be_visible()
    wait_for_chart(page, "timeline", "true")
    page.locator('[data-chart="timeline"] .point').first.hover(force=True)
    expect(page.locator(".hovertext")).to_contain_text(markup)
    assert page.locator(".gpu-dash img, .gpu-dash a").count() == 0 and not page.evaluate("window.hit")
    tokyo = datetime.fromtimestamp(manager.recent_calls()[0].started_at, timezone(timedelta(hours=9)))
    expect(page.locator(".gd-call time").first).to_contain_text(f"{tokyo:%H:%M:}")
    wait_for_chart(page, "timeline", f"traces.at(-1).x.at(-1).startsWith('{tokyo:%Y-%m-%dT%H}')")


def test_zoom_hover_and_a_half_typed_token_outlast_a_refresh(page, launch, manager):
    now = time.time()
    traffic.fill(manager._engine.history.store(), 600, now - 900, now)
    page.goto(launch(app(public=True)))
    open_tab(page)
    page.get_by_label("Stats token").fill("ses")
    page.locator(".gd-failure summary").first.click()
    wait_for_chart(page, "calls", "true")
    area = page.locator('[data-chart="calls"] .nsewdrag').bounding_box()
    x, y = area["x"] + area["width"] / 2, area["y"] + area["height"] / 2
    page.mouse.move(x - 200, y)
    page.mouse.down()
    page.mouse.move(x + 200, y, steps=5)
    page.mouse.up()
    expect(page.get_by_role("button", name="Reset zoom")).to_be_visible()
    zoom = "(chart) => document.querySelector(`[data-chart=${chart}]`).layout.xaxis.range"
    zoomed, hover = page.evaluate(zoom, "calls"), page.locator('[data-chart="calls"] .hoverlayer')
    page.mouse.move(x - 1, y)
    page.wait_for_timeout(500)  # Plotly throttles hovering.
    page.mouse.move(x, y)
    page.wait_for_timeout(500)
    expect(hover).to_contain_text("ok: ")
    hovered = hover.text_content()

    with suppress(TimeLimitExceeded):
        zerogpu_decorator(spin, time_limit=0.01)()
    drawn = "document.querySelector('[data-chart=calls]').data"
    page.wait_for_function(f"{drawn}.find((t) => t.name === 'time limit').y.slice(-2).some(Boolean)")
    page.wait_for_timeout(300)

    expect(hover).to_have_text(hovered)
    assert page.evaluate(zoom, "calls") == zoomed == page.evaluate(zoom, "percentiles")
    assert page.locator(".gd-failure[open]").count() == 1
    expect(page.get_by_label("Stats token")).to_have_value("ses")
    page.get_by_role("button", name="Reset zoom").click()
    page.wait_for_function(f"({zoom})('calls')[0] !== {zoomed[0]!r}")


def test_a_maintainer_filters_exports_and_cancels_on_a_phone(page, launch, manager, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "PAGE", 20)
    now, store = time.time(), manager._engine.history.store()
    traffic.fill(store, 300, now - 3 * 86_400, now)
    ((chats,),) = store.query("SELECT count(*) FROM calls WHERE function = 'chat'")
    page.set_viewport_size({"width": 390, "height": 800})
    url = launch(app())
    page.goto(f"{url}#gpu-dash-token={(tmp_path / 'home/token').read_text()}")

    page.get_by_role("button", name="7 days").click()
    page.get_by_label("Function", exact=True).select_option("chat")
    expect(page.locator(".gd-tile b").first).to_have_text(str(chats))
    with page.expect_download() as download:
        page.get_by_role("button", name="Export CSV").click()
    rows = list(csv.DictReader(download.value.path().read_text().splitlines(keepends=True)))
    assert len({row["id"] for row in rows}) == len(rows) == chats
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    with ThreadPoolExecutor(1) as caller:
        result = caller.submit(zerogpu_decorator(lambda: eventually(bool, 50)))
        page.get_by_role("button", name="Cancel", exact=True).click()
    assert isinstance(result.exception(), CallCancelled)


def test_advice_opens_and_predictions_keep_their_own_axis_through_a_zoom(page, launch, manager):
    work = zerogpu_decorator(lambda n: time.sleep(n / 1000), name="work", duration="auto", memory_mb=4096)
    for number in range(30):
        work(1 + number % 3)
    eventually(lambda: manager._engine.learners()["work"].model)
    work(2)
    url = launch(app())
    page.goto(f"{url}#gpu-dash-token={(manager.settings.home / 'token').read_text().strip()}")

    page.get_by_text("Its memory cap is far above its peak").click()
    expect(page.locator(".gd-advice pre")).to_contain_text("memory_mb=")
    expect(page.locator(".gd-learned")).to_contain_text("the bound is")
    wait_for_chart(page, "calls", "true")
    page.evaluate(
        """() => {
            const chart = document.querySelector('[data-chart="calls"]');
            return Plotly.relayout(chart, {"xaxis.range": [...chart.layout.xaxis.range]});
        }"""
    )
    expect(page.get_by_role("button", name="Reset zoom")).to_be_visible()
    wait_for_chart(page, "predicted", "element.look.includes('-') && traces[0].y[0] >= 0.002")
    assert page.evaluate("document.querySelector('[data-chart=predicted]')._fullLayout.xaxis.range[1]") < 1


def test_a_maintainer_changes_settings_all_at_once_or_not_at_all(page, launch, manager):
    work = zerogpu_decorator(lambda gpu_context: gpu_context.remaining_time, name='<b>"work"</b>')
    page.goto(f"{launch(app())}#gpu-dash-token={(manager.settings.home / 'token').read_text().strip()}")
    page.get_by_role("heading", name="Settings").click()
    page.get_by_label("max_wait_s").fill("2m")
    page.get_by_label("time_limit of").fill("7")
    page.get_by_label("device_id").fill("1")
    page.wait_for_timeout(1200)  # What is typed outlasts a refresh.
    page.get_by_role("button", name="Apply").click()
    expect(page.get_by_text("Nothing was changed. device_id does nothing here")).to_be_visible()
    assert manager.settings.max_wait_s == 60

    page.get_by_label("device_id").fill("")
    page.get_by_role("button", name="Apply").click()
    expect(page.locator('[data-key="max_wait_s"]')).to_contain_text("changed while running")
    expect(page.get_by_label("max_wait_s")).to_have_value("120")
    expect(page.locator(".gd-settings pre").last).to_contain_text("GPU_DASH_MAX_WAIT_S=120")
    assert 6 < work() <= 7
