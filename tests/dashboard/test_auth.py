"""An app that believes it is a Space, with Gradio's real sign-in and session. Only the Hub is absent."""

import base64
import hashlib
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import gradio as gr
import httpx
import itsdangerous
import pytest
from support.processes import free_port
from support.stats import OWN_PAGE, parts_of, post
from support.waiting import eventually, states

from gpu_dash import GPUResourceManager, routes, stats_tab, zerogpu_decorator
from gpu_dash.dashboard.api import ACTIONS
from gpu_dash.dashboard.pages import PAGES

FIGURES, ERRORS = "secret_function", r"secret words|ValueError|test_auth\.py"
OWNER = {"preferred_username": "Acme"}


@pytest.fixture
def space(monkeypatch, launch):
    """Gives the app, its URL and the id of a running call."""
    oauth = {"OAUTH_CLIENT_ID": "id", "OAUTH_CLIENT_SECRET": "key", "OAUTH_SCOPES": "openid"}
    for name, value in (oauth | {"OPENID_PROVIDER_URL": f"http://127.0.0.1:{free_port()}"}).items():
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(gr.oauth, name, value)
    variables = {
        "SPACE_ID": "acme/app",
        "SPACE_AUTHOR_NAME": "acme",
        "SYSTEM": "spaces",
        "GPU_DASH_TOKEN": "sesame",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    # On a Space, Gradio 6 opens a port on which the Hub can reload the app's code.
    monkeypatch.setattr("gradio.http_server.watchfn_spaces", lambda reloader: None, raising=False)
    manager, done = GPUResourceManager(False), threading.Event()
    with suppress(ValueError):
        zerogpu_decorator(lambda: int("secret words"), name=FIGURES, manager=manager)()

    def serve(public=False, **options):
        with gr.Blocks() as demo:
            stats_tab(public=public, manager=manager)
        url = launch(demo, app_kwargs={"routes": routes(manager=manager)}, ssr_mode=False, **options)
        return demo, url, manager.get_statistics()["calls"][0]["id"]

    with ThreadPoolExecutor(1) as caller:
        caller.submit(zerogpu_decorator(lambda: eventually(done.is_set, 170), name=FIGURES, manager=manager))
        eventually(lambda: states(manager) == ["running"])
        serve.is_running = lambda: states(manager) == ["running"]
        yield serve
        done.set()


def signed_in(user, key="key", expires_in_s=60, **headers):
    session = {"oauth_info": {"userinfo": user, "expires_at": time.time() + expires_in_s}}
    signer = itsdangerous.TimestampSigner(hashlib.sha256(f"{key}-v4".encode()).hexdigest())
    cookie = signer.sign(base64.b64encode(json.dumps(session).encode())).decode()
    return {"headers": {"Cookie": f"session={cookie}"} | {k.replace("_", "-"): v for k, v in headers.items()}}


@pytest.mark.parametrize("public", [False, True])
def test_a_stranger_who_calls_every_handler_and_route_learns_only_what_is_meant(space, public):
    demo, url, running = space(public, mcp_server=True)
    queries = [f"page={name}" for name in PAGES] + [f"call={running}", "page=calls&search=secret"]
    bodies = [{"query": query, "format": "csv", "id": running, "edits": {}} for query in queries]
    bodies += [{"token": "x"}, {"role": "maintainer", "have": [], "query": {}, "format": {}}, "sesame", None]
    heard = []
    with httpx.Client(base_url=url, timeout=20) as client:
        for action in ACTIONS:
            heard += [client.post(f"{OWN_PAGE}actions/{action}", json=body).text for body in bodies]
        pages = [route.path for route in demo.app.routes if "GET" in (getattr(route, "methods", None) or ())]
        pages = {
            page for page in pages if not re.search("{|login|logout|stream|dev/reload|queue/data|vibe", page)
        }
        for page in pages | {"/config", "/gradio_api/info", "/gradio_api/mcp/schema"}:
            heard.append(client.get(page).text)
        listed = [client.get(f"gradio_api/{page}").text for page in ("info", "mcp/schema", "openapi.json")]
        health = client.get("gradio_api/gpu-dash/health").text
    everything = "\n".join(heard)

    assert "/gradio_api/gpu-dash/metrics" in pages and health == "degraded"
    assert (FIGURES in everything) == public and not re.search(
        f"{ERRORS}|sesame|started_at|gpu_dash_calls|{running}", everything
    )
    assert space.is_running() and not re.search("gpu.dash|check_login_status", "".join(listed))


def test_the_owner_and_an_organisations_writers_get_in_and_nobody_else(space):
    _, url, _ = space()

    def member(role, organisation="acme"):
        return {
            "preferred_username": "kim",
            "orgs": [{"preferred_username": organisation, "roleInOrg": role}],
        }

    let_in = [signed_in(OWNER), signed_in(member("write")), signed_in(member("admin"))]
    let_in += [signed_in(OWNER, sec_fetch_site="same-origin"), signed_in(OWNER, origin=url.rstrip("/"))]
    kept_out = [signed_in(member(role)) for role in ("read", "contributor", None)]
    kept_out += [
        signed_in(member("admin", "other")),
        signed_in({"name": "acme", "preferred_username": "kim"}),
    ]
    kept_out += [signed_in(OWNER, key="guess"), signed_in(OWNER, expires_in_s=-1), signed_in(None), {}]
    kept_out += [
        signed_in(OWNER, sec_fetch_site="same-site"),
        signed_in(OWNER, origin="https://other.invalid"),
    ]

    assert [post(url, **options)["role"] for options in let_in] == ["maintainer"] * len(let_in)
    assert [post(url, **options)["role"] for options in kept_out] == ["stranger"] * len(kept_out)
    assert httpx.get(f"{url}gradio_api/gpu-dash/metrics", **signed_in(OWNER)).status_code == 200


def test_a_maintainer_can_export_and_cancel(space):
    _, url, running = space()

    exported = post(url, "export", {"format": "jsonl"}, **signed_in(OWNER))["text"]

    assert "secret words" in json.loads(exported)["error"]
    assert post(url, "cancel", {"id": running, "token": "sesame"})["cancelled"] and not space.is_running()


def test_sign_in_is_offered_and_takes_no_place_in_the_queue(space):
    demo, url, _ = space()

    assert "Sign in with Hugging Face" in parts_of(post(url))["access"]
    assert "Sign out" in parts_of(post(url, **signed_in(OWNER)))["access"]
    assert {"/login/huggingface", "/logout"} <= {getattr(route, "path", "") for route in demo.app.routes}
    assert not any(event["queue"] for event in demo.config["dependencies"])


def test_off_a_space_where_gradios_sign_in_is_a_mock_it_opens_nothing(space, monkeypatch):
    _, url, _ = space()
    monkeypatch.delenv("SYSTEM")

    answer = post(url, **signed_in(OWNER))

    assert answer["role"] == "stranger" and "Sign in" not in parts_of(answer)["access"]
