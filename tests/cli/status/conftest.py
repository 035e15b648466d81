import json
import re
from urllib.parse import parse_qs, urlsplit

import gradio as gr
import huggingface_hub
import pytest
from support.servers import loopback
from support.stats import TOKEN

from gpu_dash import GPUResourceManager, Settings, stats_tab


class Hub:
    """Answers the routes of the Hub that `huggingface_hub` asks about Spaces. The user is "me", of "team"."""

    token = "hf_" + "h" * 30

    def __init__(self):
        self.spaces, self.logs, self.overrides = {}, {}, {}

    def add(self, name, stage="RUNNING", host=None, message=None, **fields):
        runtime = {"stage": stage, "hardware": {"current": "zero-a10g"}, "errorMessage": message}
        self.spaces[name] = {"id": name, "sdk": "gradio", "host": host, "runtime": runtime} | fields

    def answer(self, request):
        url = urlsplit(request.path)
        is_me = request.headers.get("authorization") == f"Bearer {self.token}"
        visible = {name: space for name, space in self.spaces.items() if is_me or not space.get("private")}
        name = url.path.removeprefix("/api/spaces/")
        if name in self.overrides:
            return self.overrides[name]
        if url.path == "/api/whoami-v2":
            return (200, {"name": "Me", "orgs": [{"name": "team"}]}) if is_me else (401, {})
        if url.path == "/api/spaces":
            return 200, [
                {"id": each} for each in visible if each.startswith(f"{parse_qs(url.query)['author'][0]}/")
            ]
        if log := re.fullmatch(r"(.*)/logs/(run|build)", name):
            events = "".join(
                f"data: {json.dumps({'data': line})}\n\n" for line in self.logs.get(log.groups(), ())
            )
            return (200, events) if is_me else (401, {})
        by_host = {f"by-subdomain/{each.replace('/', '-')}": space for each, space in visible.items()}
        space = (visible | by_host).get(name)
        return (200, space) if space else (404, {}, {"X-Error-Code": "RepoNotFound"})


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The real `huggingface_hub`, logged in to a stand-in for the Hub."""
    stand_in = Hub()
    with loopback(stand_in.answer) as stand_in.server:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", stand_in.server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setenv("HF_TOKEN", stand_in.token)
        yield stand_in
    huggingface_hub.close_session()


@pytest.fixture
def serve(launch, tmp_path):
    """Give a function that serves an app whose token is TOKEN, and returns its URL and its manager."""

    def serve(public=False, **options):
        manager = GPUResourceManager(False, settings=Settings(token=TOKEN, home=tmp_path / "app"))
        with gr.Blocks() as demo:
            stats_tab(public=public, manager=manager)
        return launch(demo, **options).rstrip("/"), manager

    return serve
