"""Following a failure to its deploy, and sending a test alert, in a browser."""

import time

import gradio as gr
import pytest
from playwright.sync_api import expect
from support.deploys import FACTS, UPGRADED, add_deploy, error_at, made_call
from support.servers import loopback
from support.stats import OWN_PAGE, TOKEN, drawn_chart, go_to

from gpu_dash import GPUResourceManager, Settings, stats_tab

pytestmark = pytest.mark.browser


def test_a_chart_marks_the_deploy_and_a_failure_leads_to_it(page, visit, manager):
    store, now = manager._engine.history.store(), time.time()
    (first, *_) = add_deploy(store, FACTS, now - 7000, [made_call()] * 30)
    (broken, *_) = add_deploy(store, UPGRADED, now - 3000, [error_at(5)] * 9)
    visit()
    chart = drawn_chart(page, "Calls by outcome")
    expect(chart.locator(".shapelayer path")).to_have_count(3)
    expect(chart.get_by_text("deploy", exact=True)).to_be_visible()

    go_to(page, "Failures")
    page.get_by_role("link", name=broken.deploy).click()

    expect(page.locator(".to-paste")).to_have_text("transformers==5.26")
    page.locator("tr.opens", has_text=first.deploy).click()
    expect(page.get_by_role("heading", name=f"Deploy {first.deploy}")).to_be_visible()


def test_the_button_sends_a_test_and_shows_the_answer_as_text(page, launch):
    with loopback(lambda request: (404, "<img src=x> no_service")) as receiver:
        manager = GPUResourceManager(False, settings=Settings(token=TOKEN, webhook_url=receiver.url))
        with gr.Blocks() as demo:
            stats_tab(manager=manager)
        page.goto(f"{launch(demo)}{OWN_PAGE}?page=settings#gpu-dash-token={TOKEN}")

        page.get_by_role("button", name="Send a test alert").click()

        answer = "The webhook answered 404: <img src=x> no_service"
        expect(page.locator(".test-alert [role=status]")).to_have_text(answer)
        expect(page.locator('[data-key="Alerts"] dd').last).to_contain_text(answer)
    assert [request.json["event"] for request in receiver.requests] == ["test"]
