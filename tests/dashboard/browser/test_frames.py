"""Opening, locking and refreshing the dashboard, in the tab and as a page of its own."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import datetime, timedelta, timezone

import pytest
from gradio_client import Client
from playwright.sync_api import expect
from support.processes import app_url, script, serving
from support.stats import OWN_PAGE, TOKEN, chart_data, drawn_chart, go_to, open_tab, row, tile, totals
from support.waiting import eventually, states

from gpu_dash import CallCancelled, zerogpu_decorator

pytestmark = pytest.mark.browser


def test_it_loads_and_polls_only_while_it_is_open_and_nothing_comes_from_elsewhere(page, serve, manager):
    zerogpu_decorator(len)("")
    url, requests = serve(public=True), []
    page.on("request", lambda request: requests.append(request.url))

    def ours_during(milliseconds):
        requests.clear()
        page.wait_for_timeout(milliseconds)
        return [request for request in requests if "gpu-dash" in request]

    page.goto(url)
    assert not ours_during(2500)
    requests.clear()
    open_tab(page)
    drawn_chart(page, "Calls by outcome")
    assert all(request.startswith(url) for request in requests if "font" not in request)
    assert ours_during(2500) and not [request for request in requests if "queue" in request]
    open_tab(page, "Demo")
    page.wait_for_timeout(500)
    assert not ours_during(2500)


@pytest.mark.parametrize("typed", [TOKEN, f" http://127.0.0.1/{OWN_PAGE}#gpu-dash-token={TOKEN} "])
def test_the_token_or_its_link_unlocks_it_and_lock_removes_what_was_shown(page, serve, typed):
    zerogpu_decorator(len, name="count")("")
    page.goto(serve())
    open_tab(page)

    expect(page.get_by_text("These stats are private.")).to_be_visible()
    for token, shown in (("wrong", page.get_by_text("That is not the token.")), (typed, tile(page, "Calls"))):
        page.get_by_label("Stats token").fill(token)
        page.get_by_role("button", name="Unlock").click()
        expect(shown).to_be_visible()
    page.get_by_role("button", name="Lock", exact=True).click()

    expect(page.get_by_text("These stats are private.")).to_be_visible()
    assert "count" not in page.locator(".dashboard").inner_html()
    assert TOKEN not in page.evaluate("JSON.stringify(sessionStorage)")


def test_a_public_viewer_has_the_token_field_at_the_top_and_typing_outlasts_a_refresh(page, serve, manager):
    page.goto(serve(public=True))
    open_tab(page)
    field = page.get_by_label("Stats token")
    field.fill(TOKEN[:3])

    zerogpu_decorator(len)("")

    expect(tile(page, "Calls")).to_have_text("1")
    assert field.bounding_box()["y"] < page.locator(".verdict:visible").bounding_box()["y"]
    page.keyboard.type(f"{TOKEN[3:]}\n")
    expect(page.get_by_role("link", name="Settings", exact=True)).to_be_visible()


def test_a_link_with_the_token_opens_the_tab_and_a_new_page_stays_unlocked(page, serve):
    page.goto(f"{serve()}#gpu-dash-token={TOKEN}")

    expect(page.get_by_role("button", name="Lock", exact=True)).to_be_visible()
    assert "token" not in page.url
    with page.context.expect_page() as opening:
        page.get_by_role("link", name="Open as a page").click()
    with closing(opening.value) as own_page:
        expect(own_page.get_by_role("button", name="Lock", exact=True)).to_be_visible()
        assert "token" not in own_page.url


def test_the_printed_link_opens_it_history_outlasts_a_restart_and_a_dead_app_is_not_healthy(page):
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
            Client(app_url(link), verbose=False).predict(api_name="/work")
            page.goto(link)

            expect(tile(page, "Calls")).to_have_text(str(calls))
            expect(page.locator(".verdict:visible")).to_contain_text("Healthy")
            assert totals(chart_data(page, "Calls by outcome")) == {"ok": calls} and "token" not in page.url
    expect(page.locator(".verdict:visible")).to_contain_text("Not answering")


def test_an_app_that_hangs_is_not_healthy_either(page, visit):
    zerogpu_decorator(len)("")
    visit()
    expect(page.locator(".verdict:visible")).to_contain_text("Healthy")
    held = []

    page.route("**/actions/view", held.append)

    expect(page.locator(".verdict:visible")).to_contain_text("Waiting for the app to answer")
    page.unroute_all(behavior="ignoreErrors")
    expect(page.locator(".verdict:visible")).to_contain_text("Healthy")


def test_names_and_errors_stay_text_and_times_are_the_viewers(page, visit, manager):
    markup = """<a href="/x">b</a><img src=x onerror="window.hit=1">' **b** %{y} ${1}{{1}}"""
    for _ in range(3):
        with suppress(ValueError):
            zerogpu_decorator(lambda: float(markup), name=markup)()
    visit()

    def stays_text(title):
        go_to(page, title)
        expect(page.get_by_role("link", name=title, exact=True)).to_have_attribute("aria-current", "page")
        expect(page.locator('[data-part="page"]').get_by_text(markup[:18]).first).to_be_attached()
        assert page.locator('img, a[href="/x"], .picture a').count() == 0 and not page.evaluate("window.hit")

    expect(page.locator(".verdict:visible")).to_contain_text(markup)
    page.get_by_label("Function", exact=True).select_option(markup)
    for title in ("Overview", "Failures", "Functions", "Settings"):
        stays_text(title)
    go_to(page, "Resources")
    chart = drawn_chart(page, "Time line of the latest calls")
    expect(chart.locator(".ytick")).to_have_text(markup[:13] + "…")
    chart.locator(".area").press("End")
    expect(chart.locator(".tooltip")).to_contain_text(markup)
    page.keyboard.press("Enter")
    expect(page.locator(".message")).to_contain_text(markup[:51])
    stays_text("Calls")
    tokyo = datetime.fromtimestamp(manager.recent_calls()[0].started_at, timezone(timedelta(hours=9)))
    expect(row(page, markup).first).to_contain_text(f"{tokyo:%H:%M:}")


def test_a_double_click_on_cancel_cancels_one_call(page, visit, manager):
    wait = zerogpu_decorator(lambda: eventually(bool, 170))
    with ThreadPoolExecutor(2) as callers:
        try:
            results = [callers.submit(wait) for _ in range(2)]
            visit()
            buttons = page.get_by_role("button", name="Cancel", exact=True)
            expect(buttons).to_have_count(2)
            buttons.first.hover()
            box = buttons.first.bounding_box()

            page.mouse.down()
            page.mouse.up()
            expect(buttons).to_have_count(1)
            eventually(lambda: states(manager) == ["running"])
            page.wait_for_function(
                "() => !document.querySelector('#dashboard').shadowRoot.querySelector('.overdue')"
            )
            assert buttons.bounding_box() == box  # The other call's button is now under the pointer.
            page.mouse.down(click_count=2)
            page.mouse.up(click_count=2)
            go_to(page, "Calls")

            expect(page.locator("tr.call")).to_have_count(1)
            assert states(manager) == ["running"]
        finally:
            manager.cleanup_all()
    assert all(isinstance(result.exception(), CallCancelled) for result in results)


def test_settings_send_only_what_was_edited_and_change_all_at_once_or_not_at_all(page, visit, manager):
    work = zerogpu_decorator(lambda gpu_context: gpu_context.remaining_time, name="__proto__")
    visit("page=settings")
    page.get_by_label("max_waiting").fill("5")
    page.get_by_label("max_waiting").fill("24")  # It is as it was, so it must not undo the change below.
    page.get_by_label("max_wait_s").fill("2m")
    page.get_by_label("time_limit of").fill("7")
    page.get_by_label("device_id").fill("1")
    manager.update_settings(max_waiting=9)
    expect(page.get_by_label("max_waiting")).to_have_value("9")
    page.keyboard.press("Enter")  # What was typed, and the focus, have outlasted a refresh.
    expect(page.get_by_text("Nothing was changed. device_id does nothing here")).to_be_visible()
    assert manager.settings.max_wait_s == 60

    page.get_by_label("device_id").fill("")
    with page.expect_request("**/change_settings") as request:
        page.get_by_role("button", name="Apply").click()

    assert request.value.post_data_json["edits"] == {
        "max_wait_s": "2m",
        "functions": {"__proto__": {"time_limit": "7"}},
    }
    expect(page.locator('[data-key="max_wait_s"]')).to_contain_text("changed while running")
    expect(page.get_by_label("max_wait_s")).to_have_value("120")
    expect(page.locator('[data-key="shell"]')).to_contain_text("GPU_DASH_MAX_WAIT_S=120")
    expect(page.locator(".apply")).to_contain_text("Applied.")
    assert 6 < work() <= 7 and manager.settings.max_waiting == 9
