"""What a visitor of the demo or the chat example sees when calls fail. The Hub's model is stood in for."""

import itertools
import json
import re
import runpy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import gradio as gr
import pytest
from playwright.sync_api import expect
from support.processes import ROOT
from support.waiting import eventually

from gpu_dash import GPUDashError
from gpu_dash.core import environment

pytestmark = [pytest.mark.torch, pytest.mark.everywhere, pytest.mark.fake_gpu, pytest.mark.timeout(300)]

PROMPT = Path("prompt.json")


class Model:
    """Is both the tokenizer and the model. It answers "story" with a few words, and then never finishes."""

    device = "cpu"

    def to(self, device):
        return self

    def apply_chat_template(self, messages, **options):
        PROMPT.write_text(json.dumps(messages))  # This may run in a worker.
        return SimpleNamespace(to=lambda device: {"question": messages[-1]["content"]})

    def generate(self, question, streamer, max_new_tokens):
        streamer.on_finalized_text("Once upon" if question == "story" else f"You said {question}.")
        while question == "story":
            time.sleep(0.05)
            streamer.on_finalized_text("")  # A ChatInterface acts on Stop only at the stream's next item.
        streamer.on_finalized_text("", stream_end=True)


@pytest.fixture
def load(manager, monkeypatch):
    """Run an app's file, and return its names."""
    transformers = pytest.importorskip("transformers")
    for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM):
        monkeypatch.setattr(kind, "from_pretrained", lambda *_, **__: Model())
    return lambda path="app.py": SimpleNamespace(**runpy.run_path(str(ROOT / path)))


@pytest.mark.browser
@pytest.mark.parametrize(("path", "name"), [("app.py", "reply"), ("examples/chat/app.py", "chat")])
def test_the_chat_keeps_a_partial_reply_says_why_it_ended_and_goes_on(
    load, manager, launch, page, clock, path, name
):
    page.goto(launch(load(path).demo))
    box, answers = page.get_by_role("textbox").first, page.get_by_test_id("bot")

    def ask(text, answer):
        count = answers.count()
        box.fill(text)  # This waits for the box to be enabled.
        box.press("Enter")
        expect(answers.nth(count)).to_contain_text(answer)

    def ends(outcome, said):
        eventually(lambda: [record.outcome for record in manager.recent_calls(1)] == [outcome])
        expect(answers.last).to_contain_text(re.compile(said.format(manager.recent_calls()[0].id[:8])))
        expect(box).to_be_enabled()

    ask("story", "Once upon")
    clock.advance(46)
    ends("time_limit", r"Once upon\s+⚠ No complete answer. This request ran past .* \(call {}\)")

    ask("story", "Once upon")
    manager.cancel(manager.get_statistics()["calls"][-1]["id"])
    ends("cancelled", r"Once upon\s+⚠ No complete answer. This request was cancelled. \(call {}\)")

    if environment.is_emulated():
        manager.update_settings(functions={name: {"duration": 4000}})
        ask("refused", "No complete answer.")
        ends("quota_exceeded", "You have exceeded your .*quota")
        manager.update_settings(functions=None)

    ask("hello", "You said hello.")
    ends("ok", r"^\s*You said hello.\s*$")
    prompt = [turn["content"] for turn in json.loads(PROMPT.read_text())]
    assert prompt == ["story", "Once upon", "story", "Once upon", "hello"]

    ask("story", "Once upon")
    page.locator("button.stop-button").click()
    ends("cancelled", "Once upon")


def test_the_burst_lets_higher_priorities_go_first(load, manager, clock):
    app = load()
    manager.update_settings(max_concurrent=1)

    def states():
        return [call["state"] for call in manager.get_statistics()["calls"]]

    sent, all_arrived = itertools.count(1), threading.Event()

    def wait_for_arrival(seconds):
        """On a busy machine, the demo's short pause would not keep its calls in order."""
        count = next(sent)
        eventually(lambda: sorted(states()) == ["running", *["waiting"] * (count - 1)])
        if count == 9:
            all_arrived.set()

    app.burst.__globals__["time"] = SimpleNamespace(time=time.time, sleep=wait_for_arrival)
    clock.stop()
    with ThreadPoolExecutor(1) as visitor:
        report = visitor.submit(app.burst)
        assert all_arrived.wait(60)
        for waiting in reversed(range(9)):
            eventually(lambda count=waiting: sorted(states()) == ["running", *["waiting"] * count])
            clock.advance(1.1)

    priorities = re.findall(r"^#\d, (\w+) priority: waited", report.result(), re.MULTILINE)
    assert priorities == ["low", *["high"] * 3, *["normal"] * 3, "low", "low"]


def test_no_button_and_no_input_makes_the_demo_unhealthy_and_the_burst_says_why_calls_failed(load, manager):
    app = load()
    app.draw(64, 10)
    limits = {"time_limit": 0.05, "duration": 30}
    quick = ["too_slow", "render_large", *(f"thumbnail_{priority}" for priority in app.THUMBNAILS)]
    manager.update_settings(max_concurrent=1, functions=dict.fromkeys(quick, limits))

    assert app.burst().count("failed. This request ran past its 0.05 s time limit") == 9
    for _ in range(5):
        for press in (app.too_slow, lambda: app.draw(1088, 2000)):
            with suppress(GPUDashError, gr.Error):
                press()
        assert "too long for this demo" in list(app.chat("word " * 10_000, []))[-1]

    assert sum(record.outcome == "time_limit" for record in manager.recent_calls()) == 19
    reason = "The last call succeeded, not counting the functions that are left out of the verdict."
    assert manager._engine.verdict()[:2] == ("healthy", reason)
    counted = {name for name, spec in manager._engine.registry.specs.items() if spec.in_verdict}
    assert counted == {"reply", "render"}
