"""Chains and Stop are driven by the page, so they are tried in one."""

import time
from pathlib import Path

import gradio as gr
import pytest
from playwright.sync_api import expect
from support.waiting import eventually, everything_comes_back, outcomes

pytestmark = [pytest.mark.browser, pytest.mark.everywhere]


def check(text):
    if text == "bad":
        raise gr.Error("Not that.")
    return text


def test_then_always_follows_and_success_only_after_a_success_as_under_spaces(page, launch, decorate):
    import spaces

    with gr.Blocks() as demo:
        text = gr.Textbox(label="Text")
        for name, gpu in (("theirs", spaces.GPU), ("ours", decorate)):
            first = gr.Button(name).click(gpu(check), text, gr.Textbox())
            for link in ("then", "success"):
                getattr(first, link)(lambda text: text, text, gr.Textbox(label=f"{name} {link}"))
    page.goto(launch(demo))

    for typed, after_success in (("good", "good"), ("bad", "good")):
        page.get_by_label("Text", exact=True).fill(typed)
        for name in ("theirs", "ours"):
            page.get_by_role("button", name=name).click()
            expect(page.get_by_label(f"{name} then")).to_have_value(typed)
            page.wait_for_timeout(300)
            expect(page.get_by_label(f"{name} success")).to_have_value(after_success)
    expect(page.get_by_text("Not that.").first).to_be_visible()


def test_the_stop_button_ends_a_plain_function_with_no_error_shown(page, launch, manager, decorate):
    def forever():
        Path("running").touch()
        while True:
            time.sleep(0.01)

    with gr.Blocks() as demo:
        running = gr.Button("Run").click(decorate(forever), None, gr.Textbox())
        gr.Button("Stop").click(None, cancels=running)
    page.goto(launch(demo))
    page.get_by_role("button", name="Run").first.click()
    eventually(Path("running").exists)
    page.wait_for_timeout(300)

    page.get_by_role("button", name="Stop").click()

    everything_comes_back(manager)
    assert outcomes(manager) == ["cancelled"]
    expect(page.get_by_text("was cancelled")).to_have_count(0)
