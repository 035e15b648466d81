"""Every page under axe-core, on a desktop in the light theme and on a phone in the dark one."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from playwright.sync_api import expect
from support.processes import ROOT
from support.stats import drawn_chart, go_to
from support.waiting import eventually

from benchmarks import traffic
from gpu_dash import zerogpu_decorator
from gpu_dash.dashboard.pages import PAGES

pytestmark = pytest.mark.browser

AXE = ROOT / "node_modules/axe-core/axe.min.js"
SERIOUS_FAULTS = """async () => (await axe.run({resultTypes: ["violations"]})).violations
    .filter(({impact}) => impact === "serious" || impact === "critical")
    .map(({id, nodes}) => `${id}: ${nodes[0].html} ${nodes[0].failureSummary}`)"""
ALL_ON_SCREEN = """(elements) => elements.every((element) => {
    const {left, right, width} = element.getBoundingClientRect();
    return width > 0 && left >= 0 && right <= innerWidth;
})"""


@pytest.mark.parametrize(("width", "theme"), [(1440, "light"), (390, "dark")])
def test_no_page_has_a_serious_fault_or_hides_an_outcome_or_a_state(page, visit, manager, width, theme):
    if not AXE.exists():
        pytest.skip("axe-core is not installed: run `npm ci`")
    now, long_name = time.time(), "a_function_with_a_very_long_name_" * 3
    traffic.fill(manager._engine.history.store(), 200, now - 86_400, now)
    for text in ["1"] * 30 + ["a long message " * 30]:
        with suppress(ValueError):
            zerogpu_decorator(int, name=long_name, memory_mb=4096)(text)
    manager.update_settings(max_waiting=9)
    page.set_viewport_size({"width": width, "height": 900})

    def check():
        for summary in page.locator('[data-part="page"] summary').all()[:2]:
            summary.click()
        page.evaluate(AXE.read_text(encoding="utf-8"))
        assert page.evaluate(SERIOUS_FAULTS) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator(".outcome, .state").evaluate_all(ALL_ON_SCREEN)

    with ThreadPoolExecutor(1) as caller:
        caller.submit(zerogpu_decorator(lambda: eventually(bool, 170), name=long_name))
        try:
            visit(f"__theme={theme}")
            expect(page.locator(".state")).to_have_text("running")
            drawn_chart(page, "Calls by outcome")
            assert page.evaluate("document.documentElement.scrollHeight") <= 2 * 900 or width < 640
            for title in (each.title for each in PAGES.values()):
                go_to(page, title)
                expect(page.locator(".dashboard")).to_have_attribute("data-place", f"{title.lower()} ")
                check()
            go_to(page, "Calls")
            page.locator("tr.call").first.click()
            expect(page.locator(".traceback")).to_be_visible()
            check()
        finally:
            manager.cleanup_all()
    page.get_by_role("button", name="Lock", exact=True).click()
    expect(page.get_by_text("These stats are private.")).to_be_visible()
    check()
