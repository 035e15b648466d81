"""Chains and Stop are driven by the page, so they are tried in one."""

import time
from pathlib import Path

import gradio as gr
import pytest
from playwright.sync_api import expect
from support.waiting import eventually, everything_comes_back, outcomes

pytestmark = [pytest.mark.browser, pytest.mark.everywhere]


LINKS = ("then", "success", "failure")


def check(text):
    if text == "bad":
        raise gr.Error("Not that.")
    return text


def test_chains_follow_as_they_do_under_spaces(page, launch, decorate):
    import spaces

    with gr.Blocks() as demo:
        text = gr.Textbox(label="Text")
        for name, gpu in (("theirs", spaces.GPU), ("ours", decorate)):
            for link in LINKS:
                result = gr.Textbox(elem_id=f"{name}-{link}")
                first = gr.Button(f"{name} {link}").click(gpu(check), text, result)
                getattr(first, link)(lambda text: text, text, gr.Textbox(label=f"after {name} {link}"))
    # On ZeroGPU the default queue holds one event, and a click can arrive while a chain's second event waits.
    page.goto(launch(demo.queue(max_size=32)))

    def click_and_wait(name, link, typed):
        """One call at a time: the emulator has two GPUs, and refuses a call that waits 2 s for one."""
        page.get_by_role("button", name=f"{name} {link}").dispatch_event("click")
        result = page.locator(f"#{name}-{link}")
        if typed == "good":
            expect(result.get_by_role("textbox")).to_have_value(typed)
        else:
            expect(result.get_by_text("Error", exact=True)).to_be_visible()

    def after(name):
        return {link: page.get_by_label(f"after {name} {link}").input_value() for link in LINKS}

    for typed, fires in (("good", "success"), ("bad", "failure")):
        page.get_by_label("Text", exact=True).fill(typed)
        for name in ("theirs", "ours"):
            for link in LINKS:
                click_and_wait(name, link, typed)
            expect(page.get_by_label(f"after {name} {fires}")).to_have_value(typed)
        eventually(lambda: after("ours") == after("theirs") and after("ours")["then"])
        assert after("ours")["success"] == "good"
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
    with page.expect_request("**/queue/data?*"):  # By then the page has the event's id, which Stop sends.
        page.get_by_role("button", name="Run").first.click()
    eventually(Path("running").exists)

    page.get_by_role("button", name="Stop").click()

    everything_comes_back(manager)
    assert outcomes(manager) == ["cancelled"]
    expect(page.get_by_text("was cancelled")).to_have_count(0)
