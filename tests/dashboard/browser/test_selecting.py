"""Choosing a selection by mouse, keyboard and touch, and following it to the calls."""

import csv
import time
from datetime import datetime, timedelta, timezone
from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.sync_api import expect
from support.history import call
from support.stats import OWN_PAGE, chart_data, drawn_chart, go_to, tile
from support.waiting import eventually

from gpu_dash import zerogpu_decorator
from gpu_dash.history import History, export
from gpu_dash.history.rows import Batch

pytestmark = pytest.mark.browser

TOKYO = timezone(timedelta(hours=9))
CHART = "Calls by outcome"
STEP_S = 7200


@pytest.fixture
def bad_day(visit, manager):
    """Store a call every 20 minutes for six days, and return the start of the day on which all failed."""
    today = datetime.now(TOKYO).replace(hour=0, minute=0, second=0, microsecond=0)
    start = (today - timedelta(days=3)).timestamp()
    calls = [
        call(
            f"{n + 999:08x}",
            "error" if 0 <= n < 72 else "ok",
            start + 1200 * n + 1,
            run_s=1,
            error_type="KeyError",
        )
        for n in range(-216, 216)
    ]
    manager._engine.history.store().add(Batch(calls))
    return start


def place_of(page, at):
    """Return the place on the screen of a time in the chart."""
    (since, until), box = (
        chart_data(page, CHART)["span"],
        drawn_chart(page, CHART).locator(".area").bounding_box(),
    )
    return box["x"] + 58 + (at - since) / (until - since) * (box["width"] - 70), box["y"] + box["height"] / 2


def chosen_range(page):
    query = dict(parse_qsl(urlsplit(page.evaluate("location.href")).query))  # `page.url` can lag behind.
    return float(query["since"]), float(query["until"])


def shows_only(page, calls, since, until):
    expect(tile(page, "Calls")).to_have_text(str(calls))
    edges = chart_data(page, CHART)["edges"]
    assert chosen_range(page) == (edges[0], edges[-1]) == (since, until) and edges[1] - edges[0] < STEP_S


def test_dragging_changes_every_page_and_the_export_and_back_undoes_it(page, visit, bad_day, monkeypatch):
    monkeypatch.setattr(export, "PAGE", 20)
    visit("range=7d")
    page.mouse.move(*place_of(page, bad_day + 600))
    page.mouse.down()
    page.mouse.move(*place_of(page, bad_day + 86_400 - 600), steps=5)
    page.mouse.up()

    shows_only(page, 72, bad_day, bad_day + 86_400)
    expect(tile(page, "Success rate")).to_have_text("0 %")
    go_to(page, "Failures")
    page.get_by_role("link", name="72", exact=True).click()
    for rows in (25, 25):
        expect(page.locator("tr.call")).to_have_count(rows)
        first = page.locator("tr.call").first.get_attribute("data-key")
        page.get_by_role("link", name="Next").click()
        expect(page.locator("tr.call").first).not_to_have_attribute("data-key", first)
    expect(page.locator("tr.call")).to_have_count(22)
    page.reload()
    page.get_by_role("link", name="Previous").click()
    expect(page.locator("tr.call").first).to_have_attribute("data-key", first)
    with page.expect_download() as download:
        page.get_by_role("button", name="Export CSV").click()
    exported = list(csv.DictReader(download.value.path().read_text().splitlines(keepends=True)))
    assert len({each["id"] for each in exported}) == len(exported) == 72
    go_to(page, "Overview")
    page.get_by_role("link", name="Reset zoom").click()
    expect(tile(page, "Calls")).to_have_text("432")
    page.go_back()
    expect(tile(page, "Calls")).to_have_text("72")


def test_a_tooltip_gives_its_own_step_outlasts_a_refresh_and_a_click_zooms_in(page, visit, bad_day):
    visit("range=7d")
    tooltip, day = page.locator(".tooltip"), datetime.fromtimestamp(bad_day, TOKYO)
    page.mouse.move(*place_of(page, bad_day + 3600))
    expect(tooltip).to_contain_text("00:00 to 02:00")

    zerogpu_decorator(len)("")

    expect(tile(page, "Calls")).to_have_text("433")
    expect(tooltip).to_contain_text(f"{day:%b} {day.day}")
    expect(tooltip.locator("p")).to_have_text(["error 6"])  # The "ok" of the step before is not shown.
    page.mouse.click(*place_of(page, bad_day + 3600))
    shows_only(page, 6, bad_day, bad_day + STEP_S)


def test_right_after_a_zoom_a_second_click_does_nothing_but_a_drag_zooms_in(page, visit, bad_day):
    visit("range=7d")
    morning, night = place_of(page, bad_day + 3600), place_of(page, bad_day + 86_400 - 3600)
    held = []
    page.route("**/actions/view", lambda route: held.append(route))  # The chart stays as it is.
    page.clock.set_fixed_time(time.time())  # All that follows is as quick as a double click.

    page.mouse.click(*morning)
    page.mouse.click(*night)
    assert chosen_range(page) == (bad_day, bad_day + STEP_S)

    page.mouse.down()
    page.mouse.move(*morning, steps=5)
    page.mouse.up()
    assert chosen_range(page) == (bad_day, bad_day + 86_400)


def test_the_keyboard_reads_selects_and_types_dates(page, visit, bad_day):
    visit(f"since={bad_day}&until={bad_day + 7 * 86_400}")
    area = drawn_chart(page, CHART).locator(".area")
    area.press("Home")
    area.press("ArrowRight")
    expect(page.locator(".tooltip")).to_contain_text("02:00 to 04:00error 6")
    area.press("Shift+ArrowRight")
    area.press("Enter")
    shows_only(page, 12, bad_day + STEP_S, bad_day + 3 * STEP_S)
    expect(area).to_be_focused()

    page.locator(".dates summary").press("Enter")
    expect(page.get_by_label("From time")).to_have_value("02:00:00")
    for end in ("From", "To"):
        page.get_by_label(f"{end} date").fill(f"{datetime.fromtimestamp(bad_day, TOKYO):%Y-%m-%d}")
        page.get_by_label(f"{end} time").fill("")
    page.get_by_role("button", name="Show").press("Enter")
    shows_only(page, 72, bad_day, bad_day + 86_400)
    page.get_by_role("link", name="72 failed").press("Enter")
    page.locator("tr.call a").first.press("Enter")
    expect(page.get_by_role("heading", name="What went wrong")).to_be_visible()
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Back")).to_be_focused()


def test_a_finger_reads_a_step_and_a_second_tap_or_a_drag_zooms_in(page, visit, bad_day):
    page.set_viewport_size({"width": 390, "height": 1400})
    visit("range=7d")
    place = place_of(page, bad_day + 3600)
    page.touchscreen.tap(*place)
    expect(page.locator(".tooltip")).to_contain_text("error 6Tap again to zoom in")
    page.touchscreen.tap(*place)
    shows_only(page, 6, bad_day, bad_day + STEP_S)

    screen = page.context.new_cdp_session(page)
    places = [place_of(page, bad_day + at) for at in (650, 2000, 3000, 3550)]
    for kind, (x, y) in zip(["touchStart", *["touchMove"] * 3], places, strict=True):
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
    screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    shows_only(page, 2, bad_day + 600, bad_day + 3600)


def test_search_and_filters_find_a_call_and_its_link_opens_it(page, visit, manager, bad_day):
    with pytest.raises(ValueError, match="needle"):
        zerogpu_decorator(int, name="parse")("needle")
    visit("page=calls&range=all")

    expect(page.locator("tr.call")).to_have_count(25)
    held = []
    page.route("**/actions/view", lambda route: held.append(route))
    page.get_by_label("Outcome", exact=True).select_option("failed")
    page.get_by_label("Search by id").fill("needle")  # It is typed before the filter's answer arrives.
    page.unroute("**/actions/view")  # This lets the held requests go on.
    expect(page.locator(".dashboard.loading")).to_have_count(0)
    expect(page.get_by_label("Search by id")).to_have_value("needle")
    page.keyboard.press("Enter")
    expect(page.locator("tr.call")).to_have_count(1)
    page.locator("tr.call").get_by_text("parse").click()
    expect(page.locator(".call-title")).to_contain_text(manager.recent_calls()[0].id)
    page.reload()
    page.get_by_role("link", name="Back").click()

    expect(page.get_by_label("Search by id")).to_have_value("needle")
    expect(page.get_by_label("Outcome", exact=True)).to_have_value("failed")


def test_a_bad_link_says_why_and_a_partial_export_says_so(page, visit, monkeypatch):
    monkeypatch.setattr(History, "is_restoring", True)
    visit("range=forever")
    expect(page.get_by_text("That link could not be followed: range must be one of")).to_be_visible()
    assert page.evaluate("history.length") == 2  # Back leaves the page, and does not return to the bad link.

    with page.expect_download() as download:
        page.get_by_role("button", name="Export JSON Lines").click()

    assert download.value.suggested_filename == "gpu-dash-calls-partial.jsonl"
    expect(page.get_by_text("The export is partial")).to_be_visible()


def test_advice_opens_and_a_prediction_leads_to_its_call(page, visit, manager):
    work = zerogpu_decorator(lambda n: time.sleep(n / 1000), name="work", duration="auto", memory_mb=4096)
    for number in range(30):
        work(1 + number % 3)
    eventually(lambda: manager._engine.learners()["work"].model)
    work(2)
    visit("page=functions")

    page.get_by_text("Its memory cap is far above its peak").click()
    expect(page.locator(".advice pre")).to_contain_text("memory_mb=")
    expect(page.locator(".learned")).to_contain_text("the bound is")
    drawn_chart(page, "Predicted and actual run time").locator(".point").last.click(force=True)
    expect(page.get_by_text("Predicted time")).to_be_visible()


def test_a_double_click_zooms_once_and_the_finest_step_lists_its_calls(page, visit, bad_day):
    visit("range=7d")
    page.mouse.dblclick(*place_of(page, bad_day + 3600))
    shows_only(page, 6, bad_day, bad_day + STEP_S)

    visit(f"since={bad_day + 1}&until={bad_day + 9}")
    drawn_chart(page, CHART).locator(".area").press("Home")
    expect(page.locator(".tooltip")).to_contain_text("Press Enter to list the calls")
    page.keyboard.press("Enter")
    expect(page.locator("tr.call")).to_have_count(1)


def test_an_hour_that_comes_twice_is_named_and_survives_the_dates_form(window, serve, manager):
    second_one_am = datetime(datetime.now().year - 1, 11, 1, 6, tzinfo=timezone.utc)
    second_one_am += timedelta(days=6 - second_one_am.weekday())  # The first Sunday, in New York.
    since = second_one_am.timestamp()
    with window.browser.new_context(timezone_id="America/New_York") as new_york:
        page = new_york.new_page()
        page.goto(f"{serve(public=True)}{OWN_PAGE}?since={since}&until={since + 1800}")
        expect(page.locator(".dates summary")).to_contain_text("01:00:00 EST")

        page.locator(".dates summary").click()
        expect(page.get_by_label("From time")).to_have_value("01:00:00")
        page.get_by_role("button", name="Show").click()

        assert chosen_range(page) == (since, since + 1800)
