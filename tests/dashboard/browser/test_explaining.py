"""From a function's chart to a call, and to the line that explains it."""

import json
import time

import pytest
from playwright.sync_api import expect
from support.stats import chart_data, drawn_chart

from benchmarks import traffic

pytestmark = pytest.mark.browser

MARKUP = '<a href="http://127.0.0.1">steps</a>'


def test_a_point_of_a_functions_chart_opens_a_call_with_its_lines_and_its_memory(page, visit, manager):
    store, now = manager._engine.history.store(), time.time()
    traffic.fill(store, 100, now - 3000, now)
    with store.transaction() as connection:
        connection.execute(
            "UPDATE calls SET figures = replace(figures, ?, ?)", ('"steps"', json.dumps(MARKUP))
        )
    visit("page=functions&function=generate&outcome=ok")

    by_input = drawn_chart(page, "Run time by input")
    expect(by_input.locator(".xtitle")).to_have_text(MARKUP)
    by_input.locator(".area").focus()
    page.keyboard.press("End")
    page.keyboard.press("Enter")

    expect(page.locator(".call-title")).to_contain_text("generate")
    expect(page.locator(".lines tbody tr").first).to_contain_text("result = model(**inputs)")
    model, saving = (box.bounding_box()["width"] for box in page.locator(".flames .own").all())
    assert model / saving == pytest.approx(4, rel=0.02)
    names = [series["name"] for series in chart_data(page, "Memory over the run")["series"]]
    assert names == ["memory", "limit", "denoising", "writing images"]
