"""app.py as a newcomer meets it."""

import re
import sys

import pytest
from gradio_client import Client
from PIL import Image
from playwright.sync_api import expect
from support.processes import EMULATE, ROOT, app_url, serving
from support.stats import chart_data, drawn_chart, go_to, open_tab, row, totals

pytestmark = [pytest.mark.torch, pytest.mark.timeout(600)]

APP = str(ROOT / "app.py")


@pytest.fixture(autouse=True)
def one_torch_thread(monkeypatch):
    """On cores that other tests share, torch's threads wait for each other at every step of a render."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.online
@pytest.mark.browser
@pytest.mark.parametrize(
    ("runner", "title"),
    [([sys.executable], "Local · CPU"), ([*EMULATE, "--cold-start=0.3"], "ZeroGPU (emulated)")],
    ids=["cpu", "emulated"],
)
def test_calls_made_in_the_demo_are_found_in_the_table_and_the_charts(page, runner, title):
    with serving([*runner, APP], CUDA_VISIBLE_DEVICES="") as link:
        page.goto(app_url(link))
        page.get_by_role("textbox").first.fill("What is the capital of France? Answer in one word.")
        page.keyboard.press("Enter")
        expect(page.get_by_test_id("bot")).to_contain_text("Paris")
        open_tab(page)
        go_to(page, "Calls")
        expect(row(page, "reply")).to_contain_text("ok")

        open_tab(page, "Render")
        page.get_by_role("button", name="Draw").click()
        expect(page.locator("img[src*='file=']")).to_be_visible()
        open_tab(page, "Try the limits")
        page.get_by_role("button", name="Go over time").click()
        expect(page.get_by_text("ran past its 2 s time limit")).to_be_visible()
        page.get_by_role("button", name="Go over memory").click()
        expect(page.get_by_text("went over its 256 MB memory limit")).to_be_visible()
        page.get_by_role("button", name="Send a burst").click()
        expect(page.get_by_label("Result")).to_have_value(
            re.compile(r"Up to 2 .* order:(\n#\d, \w+ priority: waited .*){9}$")
        )

        open_tab(page)
        expect(page.locator("tr.call")).to_have_count(13)
        expect(row(page, "render")).to_contain_text(re.compile(r"ok.*[1-9]\d MB", re.DOTALL))
        expect(row(page, "too_slow")).to_contain_text("time limit")
        expect(row(page, "too_large")).to_contain_text("memory limit")
        go_to(page, "Overview")
        expect(page.locator(".environment")).to_contain_text(title)
        expect(page.locator(".verdict:visible")).to_contain_text("Healthy")
        assert totals(chart_data(page, "Calls by outcome")) == {"ok": 11, "time limit": 1, "memory limit": 1}
        go_to(page, "Functions")
        assert highest(page, "Run time", "p99") > 1.9 and highest(page, "Peak memory", "too_large") > 256
        go_to(page, "Resources")
        assert highest(page, "RAM", "used") > 100
        expect(drawn_chart(page, "Time line of the latest calls")).to_contain_text("time limit")


def highest(page, chart, name):
    (values,) = (series["values"] for series in chart_data(page, chart)["series"] if series["name"] == name)
    return max(filter(None, values))


def test_without_its_model_the_demo_starts_says_why_and_still_renders():
    with serving([sys.executable, APP], DEMO_MODEL="no/such-model", HF_HUB_OFFLINE="1") as link:
        client = Client(app_url(link), verbose=False)

        assert "`no/such-model` could not be downloaded" in client.predict("Hello", api_name="/chat")
        with Image.open(client.predict(api_name="/render")) as image:
            assert image.size == (768, 768) and len(image.getcolors(768**2)) > 100
