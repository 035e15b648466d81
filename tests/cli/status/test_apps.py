"""`gpu-dash status` on apps of ours: by URL, and in the app's own folder."""

import json
import sys
import threading
import time
from contextlib import suppress

import httpx
import pytest
from support.deploys import FACTS, add_deploy
from support.processes import python, script, serving
from support.profiles import command
from support.servers import loopback
from support.stats import TOKEN
from support.waiting import eventually

from gpu_dash import routes, zerogpu_decorator
from gpu_dash.cli.status import targets
from gpu_dash.dashboard import status

FAILS = """
from contextlib import suppress
from gpu_dash import zerogpu_decorator
for _ in range(5):
    with suppress(ValueError):
        zerogpu_decorator(lambda: int("x"), name="parse", in_verdict={})()
"""


def fail(manager):
    def load(prompt):
        raise OSError(f"No space left on device: {prompt}")

    for _ in range(5):
        with suppress(OSError):
            zerogpu_decorator(load, name="load", manager=manager)("a private prompt")


def one(capsys, *words):
    exit_status, found = command(capsys, "status", "--json", *words)
    (space,) = found["spaces"]
    return exit_status, space


def test_one_app_gets_its_verdict_failures_with_cures_and_last_deploy(serve, capsys, monkeypatch):
    url, manager = serve()
    add_deploy(manager._engine.history.store(), FACTS, time.time() - 900)
    monkeypatch.setenv("GPU_DASH_TOKEN", TOKEN)
    assert one(capsys, url)[0] == 0
    fail(manager)

    exit_status, space = one(capsys, url)

    (failure,), last = space["failures"], manager.recent_calls()[0]
    assert (exit_status, space["target"], space["verdict"]) == (1, url, "failing")
    assert space["reason"] == "The last 5 calls failed, all in load (error)."
    assert [failure[key] for key in ("cause", "calls", "last_call")] == ["disk_full", 5, last.id]
    assert (
        space["deploy"]["id"] == failure["began_in"] == last.deploy and len(space["deploy"]["changes"]) == 20
    )
    text = command(capsys, "status", url)[1]
    assert (
        "5 x load: error, OSError, disk_full, at " in text
        and "delete_cache" in text
        and "Last deploy" in text
    )
    assert "private prompt" not in text + json.dumps(space)


def test_the_advice_is_shown(serve, capsys, monkeypatch):
    monkeypatch.setenv("SPACE_ID", "me/demo")
    url, _ = serve()

    text = command(capsys, "status", f"{url}/gradio_api/gpu-dash/#gpu-dash-token={TOKEN}")[1]

    assert "Advice\n  History is not durable\n" in text and TOKEN not in text


def test_without_the_token_it_shows_only_what_the_app_shows_anyone(serve, capsys, monkeypatch):
    (private, manager), (public, other) = serve(), serve(public=True)
    with_routes, _ = serve(app_kwargs={"routes": routes(manager=manager)})
    fail(manager), fail(other)

    assert [one(capsys, url)[1]["verdict"] for url in (private, public, with_routes)] == [
        "unknown",
        "failing",
        "failing",
    ]
    assert one(capsys, private)[0] == 3 and "Set GPU_DASH_TOKEN" in one(capsys, private)[1]["reason"]
    assert httpx.get(f"{private}/gradio_api/gpu-dash/status?details=1").json() == {"role": "stranger"}
    assert httpx.get(f"{public}/gradio_api/gpu-dash/status?details=1").json().keys() == {
        "role",
        "verdict",
        "reason",
        "evidence",
    }
    monkeypatch.setenv("GPU_DASH_TOKEN", "wrong")
    assert "refused the token" in one(capsys, public)[1]["note"]


def test_the_apps_own_log_in_keeps_out_all_but_the_token(serve, capsys, monkeypatch):
    url, _ = serve(public=True, auth=("me", "password"))
    assert one(capsys, url)[1]["verdict"] == "unknown"
    monkeypatch.setenv("GPU_DASH_TOKEN", TOKEN)
    assert one(capsys, url)[1]["verdict"] == "idle"


def test_the_verdict_comes_even_if_the_history_hangs(serve, capsys, monkeypatch):
    (url, _), may_go_on = serve(), threading.Event()
    monkeypatch.setenv("GPU_DASH_TOKEN", TOKEN)
    monkeypatch.setattr(status, "DETAILS_WAIT_S", 0.01)
    monkeypatch.setattr(status, "details", lambda source: may_go_on.wait(60))

    space = one(capsys, url)[1]

    may_go_on.set()
    assert (space["verdict"], space["note"]) == ("idle", "Its history did not answer.")


def test_an_app_of_the_first_release_gives_its_word_and_gets_no_token(capsys, monkeypatch):
    monkeypatch.setenv("GPU_DASH_TOKEN", TOKEN)
    with loopback(lambda request: (503, "failing") if request.path.endswith("/health") else (404,)) as old:
        exit_status, space = one(capsys, old.url)

    assert (exit_status, space["verdict"]) == (1, "failing") and not old.has_seen(TOKEN)


def test_a_token_follows_no_redirect(capsys, monkeypatch):
    def answer(request):
        has_token = "authorization" in request.headers
        return (307, "", {"Location": thief.url}) if has_token else (403, {"role": "stranger"})

    monkeypatch.setenv("GPU_DASH_TOKEN", TOKEN)
    with loopback() as thief, loopback(answer) as app:
        assert one(capsys, app.url)[1]["verdict"] == "unknown"

    assert app.has_seen(TOKEN) and thief.requests == []


def test_a_slow_or_odd_reply_costs_only_its_own_line(serve, capsys, monkeypatch):
    def drip(connection):
        while not odd.closing.wait(0.05):
            connection.write(b" ")

    def flood(connection):
        while True:
            connection.write(b"[" * 65_536)

    replies = {
        "drip": (200, drip),
        "flood": (200, flood),
        "crash": (502, "Bad gateway"),
        "moved": (302, "", {"Location": "/elsewhere"}),
        "wrong": (200, {"role": "viewer", "verdict": ["healthy"]}),
        "long": (200, {"role": "viewer", "verdict": "healthy", "reason": "\x1b[2J\n" * 9999}),
    }
    url, _ = serve(public=True)
    monkeypatch.setattr(targets, "DEADLINE_S", 12)
    with loopback(lambda request: replies[request.path.split("/")[1]]) as odd:
        exit_status, text = command(capsys, "status", *(f"{odd.url}/{name}" for name in replies), url)

    verdicts = [line.split()[1] for line in text.splitlines()]
    assert verdicts == ["unknown", "running", "down", "unknown", "unknown", "healthy", "idle"]
    assert exit_status == 1 and "\x1b" not in text and len(text) < 3000


@pytest.mark.parametrize(
    "filler", ["x" * 900, 7, None, [], {"a": 1}, 10**400, float("nan")], ids=lambda each: str(each)[:9]
)
def test_the_json_is_bounded_whatever_an_app_sends(capsys, filler):
    failure = dict.fromkeys(["function", "outcome", "calls", "place", "cure", "last_call"], filler)
    deploy = {"id": filler, "started_at": filler, "changes": [{"pin": filler}] * 25, "regressions": filler}
    details = {
        "failures": [failure, filler] * 9,
        "deploy": deploy,
        "advice": filler,
        "target": "forged",
        "x": filler,
    }
    answer = {
        "role": "maintainer",
        "verdict": "healthy",
        "reason": filler,
        "details": details | {"verdict": "x"},
        "evidence": [filler] * 3,
    }

    with loopback(lambda request: (200, answer)) as app:
        (exit_status, space), text = one(capsys, app.url), command(capsys, "status", app.url)[1]

    assert (exit_status, space["target"], space["verdict"]) == (
        0,
        app.url,
        "healthy",
    ) and "Last deploy" in text
    assert len(json.dumps(space, allow_nan=False)) < 40_000 and "x" not in space


def test_with_no_target_it_finds_the_app_in_this_folder_and_says_when_it_has_died(capsys, tmp_path):
    app = (
        FAILS.format(True)
        + "import gradio as gr, gpu_dash\nwith gr.Blocks() as demo: gpu_dash.stats_tab()\ndemo.launch()"
    )
    with serving([sys.executable, script(app)]):
        eventually(lambda: (path := tmp_path / "home/address.json").exists() and path.read_text())
        running = one(capsys)[1]

    exit_status, dead = one(capsys)

    assert (running["verdict"], running["failures"][0]["calls"]) == ("failing", 5)
    assert (exit_status, dead["verdict"], dead["failures"][0]["calls"]) == (1, "down", 5)
    python(FAILS.format(False))
    assert one(capsys)[1]["verdict"] == "idle"


def test_a_program_that_serves_nothing_is_judged_by_its_last_run(capsys):
    assert "There is no history" in command(capsys, "status")[1]
    python(FAILS.format(True))
    exit_status, space = one(capsys)
    assert (exit_status, space["verdict"]) == (1, "failing") and space["reason"].startswith(
        "By its stored history"
    )

    python(FAILS.format(False))

    assert one(capsys)[1]["verdict"] == "idle"


@pytest.mark.parametrize(
    ("typed", "kind", "name"),
    [
        (" me ", "owner", "me"),
        ("me/demo/", "space", "me/demo"),
        ("spaces/me/demo", "space", "me/demo"),
        ("huggingface.co/me", "owner", "me"),
        ("https://huggingface.co/me/spaces", "owner", "me"),
        ("https://huggingface.co/spaces/me/my.demo/tree/main?x=1", "space", "me/my.demo"),
        ("Me-Demo.hf.space/gradio_api/gpu-dash/", "space_host", "me-demo.hf.space"),
        ("localhost:7860", "url", "http://localhost:7860"),
        ("https://example.invalid/app/?__theme=dark", "url", "https://example.invalid/app"),
    ],
)
def test_a_target_is_read_as_people_type_it(typed, kind, name):
    assert targets.parse(typed)[:2] == (kind, name)


@pytest.mark.parametrize(
    "typed", ["", "a/b/c", "../x", "me demo", "ftp://x", "http://", "http://x:port", "http://me:pw@x"]
)
def test_anything_else_is_refused_before_any_request(typed, capsys):
    exit_status, text = command(capsys, "status", typed)

    assert exit_status == 1 and "is not an owner, a Space" in text and "pw@" not in text


def test_by_stored_history_a_restart_and_another_functions_success_are_no_recovery(capsys, monkeypatch):
    works = "from gpu_dash import zerogpu_decorator\nfor _ in range(5): zerogpu_decorator(int, name='{}')()"
    posted = []
    with loopback() as receiver:
        for program in (FAILS.format(True), works.format("other"), works.format("parse")):
            python(program)
            with monkeypatch.context() as patch:
                patch.setenv("GPU_DASH_WEBHOOK_URL", receiver.url)
                command(capsys, "status", "--notify")
            posted.append([request.json["event"] for request in receiver.requests])

    assert posted == [["failing"], ["failing"], ["failing", "recovered"]]
