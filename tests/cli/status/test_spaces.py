"""`gpu-dash status` on Spaces, through the real `huggingface_hub`, and `--notify`."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from support.profiles import command
from support.servers import loopback
from support.stats import TOKEN

from gpu_dash import zerogpu_decorator
from gpu_dash.cli.status import hub as hub_module
from gpu_dash.devices import host
from gpu_dash.devices.base import Reading
from gpu_dash.insights.alerts import webhook

OURS = {"role": "stranger"}


def verdicts(capsys, *words):
    exit_status, found = command(capsys, "status", "--json", *words)
    return exit_status, {space["target"]: space["verdict"] for space in found["spaces"]}


def test_an_owners_spaces_get_a_line_each_and_only_those_that_run_are_asked(hub, serve, capsys, monkeypatch):
    monkeypatch.setenv("GPU_DASH_TOKEN", TOKEN)
    with loopback() as untouched, loopback(lambda request: (200, "<html>")) as plain:
        hub.add("me/ours", host=serve()[0])
        hub.add("me/plain", host=plain.url)
        hub.add("me/page", host=untouched.url, sdk="static")
        hub.add("you/other", host=untouched.url)
        for stage in ("SLEEPING", "PAUSED", "BUILDING", "NEW_STAGE"):
            hub.add(f"me/{stage.lower()}", stage, untouched.url)

        exit_status, found = verdicts(capsys, "me", "me/ours")
        hub.add("me/crashed", "RUNTIME_ERROR", untouched.url)
        with_crash, text = command(capsys, "status", "me")
        by_address = verdicts(capsys, "https://me-sleeping.hf.space")

    assert list(found.values()) == ["idle", "running", "running", "sleeping", "paused", "starting", "unknown"]
    assert (exit_status, with_crash, len(text.splitlines())) == (3, 1, 8)
    assert by_address == (0, {"me/sleeping": "sleeping"})
    assert untouched.requests == [] and not plain.has_seen(TOKEN) and not plain.has_seen(hub.token)
    assert not hub.server.has_seen(TOKEN)


@pytest.mark.parametrize(
    ("stage", "kind", "last_line", "slug"),
    [
        (
            "RUNTIME_ERROR",
            "run",
            "\x1b[31mModuleNotFoundError: No module named 'flash_attn'",
            "flash_attention_missing",
        ),
        (
            "BUILD_ERROR",
            "build",
            "ERROR: ResolutionImpossible: for help visit the docs",
            "dependency_conflict",
        ),
        ("RUNTIME_ERROR", "run", "KeyError: 'x'", None),
    ],
)
def test_a_crashed_space_shows_the_end_of_its_log_and_its_known_error(
    hub, capsys, stage, kind, last_line, slug
):
    hub.add("me/demo", stage)
    survived = ["Traceback (most recent call last):", "OSError: No space left on device"]
    crash = ["Traceback (most recent call last):\n", f"  login({hub.token})", last_line]
    hub.logs["me/demo", kind] = ["loading"] * 5000 + survived + crash

    (exit_status, found), text = (
        command(capsys, "status", "me/demo", "--json"),
        command(capsys, "status", "me/demo")[1],
    )

    (space,) = found["spaces"]
    assert (exit_status, space["verdict"], space["stage"]) == (1, "down", stage)
    assert (space["known_error"] or {}).get("slug") == slug and ("What to try" in text) == bool(slug)
    assert len(space["log"]) == 30 and space["log"][-1] == last_line.removeprefix("\x1b[31m")
    assert hub.token not in text + json.dumps(found)


def test_the_cause_of_a_chained_error_counts(hub, capsys):
    hub.add("me/demo", "RUNTIME_ERROR")
    chain = "\nThe above exception was the direct cause of the following exception:\n\n"
    begin = "Traceback (most recent call last):\n"
    hub.logs["me/demo", "run"] = f"{begin}GatedRepoError: 401\n{chain}{begin}OSError: no".split("\n")

    assert "The model is gated" in command(capsys, "status", "me/demo")[1]


def test_without_access_to_the_log_the_hubs_own_message_is_used(hub, capsys, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    hub.add("you/demo", "RUNTIME_ERROR", message="No @spaces.GPU function detected during startup")

    text = command(capsys, "status", "you/demo")[1]

    assert (
        "found no decorated function" in text and "log could not be read" in text and "during startup" in text
    )


def test_a_log_that_never_ends_is_cut_off(hub, capsys, monkeypatch):
    def keep_alive(connection):
        while not hub.server.closing.wait(0.01):
            connection.write(b"data:\n\n")

    monkeypatch.setattr(hub_module, "_LOG_S", 0.1)
    hub.add("me/demo", "RUNTIME_ERROR")
    hub.overrides["me/demo/logs/run"] = 200, keep_alive

    assert verdicts(capsys, "me/demo") == (1, {"me/demo": "down"})


@pytest.mark.parametrize(
    ("name", "private", "gets"),
    [("me/a", True, (True, True)), ("team/a", False, (False, True)), ("you/a", False, (False, False))],
)
def test_each_token_goes_only_to_the_spaces_that_it_is_for(hub, capsys, monkeypatch, name, private, gets):
    monkeypatch.setenv("GPU_DASH_TOKEN", TOKEN)
    with loopback(lambda request: (403, OURS)) as space:
        hub.add(name, host=space.url, private=private)
        command(capsys, "status", name)

    assert (space.has_seen(hub.token), space.has_seen(TOKEN)) == gets
    if private:
        headers = space.requests[1].headers
        assert (headers["x-hf-authorization"], headers["authorization"]) == (
            f"Bearer {hub.token}",
            f"Bearer {TOKEN}",
        )


def test_a_url_gets_no_hub_token_and_a_host_that_is_no_spaces_is_not_asked(hub, capsys):
    with loopback(lambda request: (403, OURS)) as app:
        hub.add("me/demo", host=app.url.replace("127.0.0.1", "localhost"), private=True)
        assert verdicts(capsys, "me/demo") == (0, {"me/demo": "running"}) and app.requests == []
        command(capsys, "status", app.url)

    assert app.requests and not app.has_seen(hub.token)


def test_no_redirect_is_followed_from_the_hub_or_from_a_private_space(hub, capsys):
    with loopback() as thief, loopback(lambda request: (302, "", {"Location": thief.url})) as space:
        hub.add("me/private", host=space.url, private=True)
        hub.overrides["me/moved"] = 307, "", {"Location": thief.url}
        assert verdicts(capsys, "me/private", "me/moved") == (
            3,
            {"me/private": "unknown", "me/moved": "unknown"},
        )

    assert thief.requests == []


def test_an_odd_answer_of_the_hub_costs_only_its_own_line(hub, capsys):
    hub.add("me/fine", "SLEEPING")
    hub.overrides |= {"me/html": (200, "<html>"), "me/list": (200, []), "me/error": (500, {})}

    found = verdicts(capsys, "me/html", "me/list", "me/error", "me/gone", "me/fine", "nobody")[1]

    assert list(found.values()) == ["unknown", "unknown", "unknown", "down", "sleeping", "unknown"]


def test_in_a_clone_of_a_space_with_no_history_that_space_is_checked(hub, capsys):
    Path(".git").mkdir()
    Path(".git/config").write_text('[remote "origin"]\n\turl = git@hf.co:spaces/me/demo.git\n')
    hub.add("me/demo", "PAUSED")

    assert verdicts(capsys) == (0, {"me/demo": "paused"})


@pytest.fixture
def notify(hub, capsys, monkeypatch):
    """Give a function that runs `status --notify` on a Space in some state, and returns what it posted."""
    with loopback() as receiver, loopback() as app:
        monkeypatch.setenv("GPU_DASH_WEBHOOK_URL", receiver.url)
        monkeypatch.setattr(webhook, "RETRY_AFTER_S", ())

        def notify(state, answer=200):
            receiver.requests.clear()
            receiver.answer = lambda request: (answer,)
            app.answer = lambda request: (200, {"role": "viewer", "verdict": state, "reason": "<!channel>"})
            hub.add("me/demo", state if state.isupper() else "RUNNING", app.url)
            hub.logs["me/demo", "run"] = ["a private prompt"]
            command(capsys, "status", "me/demo", "--notify")
            assert not receiver.has_seen("private prompt")
            assert all("<" not in request.json["text"] for request in receiver.requests)
            return " ".join(request.json["event"] for request in receiver.requests)

        yield notify


def test_notify_posts_each_change_once(notify):
    steps = [
        ("healthy", ""),
        ("SLEEPING", ""),
        ("RUNTIME_ERROR", "down"),
        ("BUILDING", ""),
        ("BUILD_ERROR", ""),
        ("idle", "recovered"),
        ("degraded", ""),
        ("failing", "failing"),
        ("idle", ""),
        ("degraded", ""),
        ("failing", ""),
        ("healthy", "recovered"),
        ("healthy", ""),
        ("failing", "failing"),
        ("RUNTIME_ERROR", "down"),
        ("degraded", "up"),
        ("idle", ""),
        ("healthy", "recovered"),
    ]

    assert [(state, notify(state)) for state, _ in steps] == steps


def test_notify_posts_degraded_if_asked_and_posts_again_what_was_refused(notify, monkeypatch):
    monkeypatch.setenv("GPU_DASH_ALERTS", "degraded")

    assert [notify("degraded"), notify("healthy"), notify("degraded")] == ["degraded", "", ""]
    assert [notify("failing", 500), notify("failing"), notify("failing")] == ["failing", "failing", ""]


def test_notify_says_what_it_lacks(hub, capsys, monkeypatch):
    hub.add("me/demo", "RUNTIME_ERROR")
    assert "needs the webhook's address" in command(capsys, "status", "me/demo", "--notify")[1]
    Path("file").touch()
    with loopback() as receiver:
        monkeypatch.setenv("GPU_DASH_WEBHOOK_URL", receiver.url)
        text = command(capsys, "status", "me/demo", "--notify", "--home=file")[1]

    assert "cannot keep its state" in text and receiver.requests == []


def test_notify_waits_until_what_failed_has_worked_even_across_a_restart(serve, hub, capsys, monkeypatch):
    def after(texts, name="parse"):
        for text in texts:
            with suppress(ValueError):
                zerogpu_decorator(lambda text: int(text), name=name, manager=manager)(text)
        hub.add("me/demo", host=url)
        receiver.requests.clear()
        command(capsys, "status", "me/demo", "--notify")
        return [request.json["event"] for request in receiver.requests]

    url, manager = serve(public=True)
    with loopback() as receiver:
        monkeypatch.setenv("GPU_DASH_WEBHOOK_URL", receiver.url)
        assert [after("xxx"), after("xx", "other"), after("xxxxx", "other")] == [[], ["failing"], ["failing"]]
        assert [after("xxxxx"), after("11111"), after("xxxxx")] == [["failing"], [], ["failing"]]
        assert after("11111", "other") == []
        url, manager = serve(public=True)
        assert [after("1"), after("11111", "third")] == [[], []]
        monkeypatch.setattr(host, "read", lambda: Reading("cpu", "", total_mb=100, used_mb=99))
        assert after("1111") == ["recovered"] and receiver.requests[0].json["verdict"] == "degraded"


def test_notify_repeats_nothing_and_drops_nothing_for_a_slow_webhook(hub, capsys, monkeypatch):
    def answer(request):
        if request.json["space"] == "me/slow":
            receiver.closing.wait()
        return (400 if request.json["space"] == "me/refused" else 200,)

    monkeypatch.setattr(webhook, "_TIMEOUT_S", 3)
    for name in ("slow", "refused", "fine"):
        hub.add(f"me/{name}", "NO_APP_FILE")
    with loopback(answer) as receiver:
        monkeypatch.setenv("GPU_DASH_WEBHOOK_URL", receiver.url)
        for _ in range(2):
            command(capsys, "status", "me", "--notify")

    posted = [request.json["space"] for request in receiver.requests]
    assert posted == ["me/slow", "me/refused", "me/fine", "me/refused"]


def test_without_a_good_hub_token_a_private_space_is_not_called_down_or_silently_left_out(
    hub, capsys, monkeypatch
):
    hub.add("me/private", "RUNTIME_ERROR", private=True)
    hub.add("me/public", "SLEEPING")
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert verdicts(capsys, "me/private") == (3, {"me/private": "unknown"})
    assert verdicts(capsys, "me") == (3, {"me/public": "sleeping", "(private Spaces)": "unknown"})

    monkeypatch.delenv("HF_TOKEN")

    assert verdicts(capsys, "me/private") == (3, {"me/private": "unknown"})
    assert "Private Spaces are not listed" in command(capsys, "status", "me")[1]


def test_an_app_that_is_mounted_in_a_space_is_asked_at_its_path(hub, capsys):
    ours = 200, {"role": "viewer", "verdict": "failing"}
    with loopback(lambda request: ours if request.path.startswith("/ui/") else (404,)) as space:
        hub.add("me/demo", host=space.url)

        assert verdicts(capsys, "me-demo.hf.space/ui/") == (1, {"me/demo/ui": "failing"})
