"""What an alert says, in which form each service gets it, and what happens when a webhook refuses it."""

import re
from urllib.parse import urlsplit

import gradio as gr
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from support.stats import TOKEN, act, dashboard_for, draw, post, words

from gpu_dash import Settings, SettingsError, stats_tab
from gpu_dash.core import environment
from gpu_dash.insights.alerts import messages
from gpu_dash.insights.alerts.messages import Alert

ALERT = Alert(
    "failing",
    "failing",
    "The last 5 calls of make_image failed (time limit).",
    "me/demo",
    "https://a.b/?call=1",
)
MARKUP = [
    *"*_~`|<>@#&[]()\\:!- \n\u202ea1.",
    "@everyone",
    "<!channel>",
    "https://example.invalid",
    "&lt;",
    ":smile:",
]


@pytest.mark.parametrize("host", [None, "me-demo.hf.space,demo.example.invalid"])
def test_the_text_has_the_reason_and_a_link_that_opens_the_call(start, receiver, launch, monkeypatch, host):
    for name, value in ({"SPACE_ID": "me/demo", "SPACE_HOST": host} if host else {}).items():
        monkeypatch.setenv(name, value)
    app = start(token=TOKEN)
    with gr.Blocks() as demo:
        stats_tab(manager=app.manager)
    url = launch(demo)

    assert app.calls("§§§§§").sent() == ["failing"]

    (message,), call_id = receiver.last, app.manager.recent_calls()[0].id
    link = f"{'https://me-demo.hf.space/' if host else url}gradio_api/gpu-dash/?call={call_id}"
    sentences = (
        f"{'me/demo' if host else 'The app'} is failing. The last 5 calls failed, all in parse (error)."
    )
    assert message["text"] == message["content"] == f"{sentences}\n{link}"
    assert message.keys() >= {"event", "verdict", "reason", "space", "at"} and "§" not in str(message)
    assert (
        "ValueError"
        in post(url, body={"query": urlsplit(link).query, "token": TOKEN})["parts"]["page"]["html"]
    )


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from(MARKUP), max_size=12).map("".join))
@example("__init__")
@example("x " * 3000)
def test_no_name_can_format_link_or_ping(name):
    text = messages.chat_text(Alert("failing", "failing", f"The last 5 calls of {name} failed (error)."))

    (inline,) = MarkdownIt().enable("strikethrough").parseInline(text)
    assert {token.type for token in inline.children} <= {"text", "code_inline"}
    assert not re.search(r"[<>@&\n\u202e]|://", text) and len(text) < 1300
    assert not re.search(r"[*~|#\[\\]|(?<![^\W_])_|_(?![^\W_])|:\w", re.sub("`[^`]*`", "", text))


def test_ordinary_names_and_figures_are_left_as_they_are():
    reason = "make_image is slower: 1.25 s, up from 1,000 MB (50 %); Gradio's queue."

    assert messages.chat_text(ALERT._replace(reason=reason, link=None)) == f"me/demo is failing. {reason}"
    assert "`Model.generate`," in messages.chat_text(ALERT._replace(reason="In Model.generate, it fails."))


def test_each_service_gets_the_form_that_it_reads():
    text = "me/demo is failing. The last 5 calls of make_image failed (time limit).\nhttps://a.b/?call=1"
    usual = messages.payload(ALERT, "https://discord.com/api/webhooks/1/x")
    teams = messages.payload(ALERT, "https://x.environment.api.powerplatform.com:443/workflows/1")

    assert (usual["text"], usual["content"], usual["allowed_mentions"]) == (text, text, {"parse": []})
    assert messages.payload(ALERT, "https://chat.googleapis.com/v1/spaces/A/messages?key=x") == {"text": text}
    assert teams.keys() == usual.keys() | {"type", "attachments"}
    card = teams["attachments"][0]["content"]
    assert (card["body"][0]["inlines"][0]["text"], card["actions"][0]["url"]) == tuple(text.split("\n"))


@pytest.mark.parametrize(
    ("statuses", "tries", "warns"), [([503], 2, False), ([500] * 3, 3, True), ([302], 1, True)]
)
def test_a_webhook_that_fails_is_tried_again_and_its_url_is_never_shown(
    start, receiver, caplog, statuses, tries, warns
):
    to_give = iter(statuses)
    receiver.answer = lambda request: (next(to_give, 200), f"No route {request.path}", {"Location": "/other"})
    app = start()

    assert app.calls("xxxxx").sent() == ["failing"] * tries

    parts = draw(app.manager, "page=settings")
    assert ("could not be sent" in caplog.text, "was not delivered" in parts["warnings"]) == (warns, warns)
    assert "was not delivered" not in draw(app.manager, token="")["warnings"]
    assert "secret-path" not in caplog.text + repr(app.manager.settings) + str(parts)


def test_a_maintainer_can_send_a_test_and_the_last_delivery_outlasts_a_restart(start, receiver):
    app, receiver.answer = start(), lambda request: (400, "<b>invalid_payload</b>\n")
    assert app.sent() == [] and "Last delivery None yet" in words(draw(app.manager, "page=settings")["page"])

    assert act(dashboard_for(app.manager), "test_alert", token="")["status"] == 403
    answer = act(dashboard_for(app.manager), "test_alert")

    assert app.sent() == ["test"] and not answer["has_arrived"]
    assert answer["answer"] == "The webhook answered 400: <b>invalid_payload</b>"
    app.stop()
    restarted = start()
    assert restarted.sent() == []
    assert "answered 400: &lt;b&gt;invalid_payload" in draw(restarted.manager, "page=settings")["page"]


def test_with_no_webhook_the_page_and_the_test_say_what_to_set(manager):
    assert "GPU_DASH_WEBHOOK_URL" in act(dashboard_for(manager), "test_alert")["error"]
    assert "No alerts are sent" in draw(manager, "page=settings")["page"]


@pytest.mark.parametrize("url", ["example.invalid/hook", "file:///hook", "http://", "http://host:port", 5])
def test_a_webhook_that_is_no_web_address_is_refused(url):
    with pytest.raises(SettingsError, match=r"^webhook_url must be"):
        Settings(webhook_url=url)


def test_an_alert_from_the_emulator_says_so(monkeypatch):
    monkeypatch.setenv("SPACES_ZERO_GPU", "true")
    monkeypatch.setenv(environment.EMULATOR_VARIABLE, "1")

    assert messages.chat_text(ALERT._replace(space=None)).startswith("The app (emulated) is failing.")
