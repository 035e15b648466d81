"""The tutorial's journey with the text-to-image example, on the emulator and a tiny pipeline."""

import contextlib
import json
import re
import shutil
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError
from PIL import Image
from support.processes import EMULATE, ROOT, app_url, run, serving
from support.servers import loopback
from support.stats import link, parts_of, post, words
from support.waiting import eventually

from gpu_dash.insights.alerts.messages import Alert
from gpu_dash.insights.alerts.webhook import post as post_alert

EXAMPLE = ROOT / "examples/text_to_image"
TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
SOUND, BROKEN = "height=size,", "height=size * 2 // 3,"


@contextlib.contextmanager
def deployed(webhook):
    """Run the app in this folder. Give a client of it, and the token in the link that it prints."""
    variables = {"MODEL": "tiny", "GPU_DASH_WEBHOOK_URL": webhook.url}
    with (
        serving([*EMULATE, "--cold-start=0", "app.py"], **variables) as address,
        contextlib.closing(Client(app_url(address), verbose=False)) as client,
    ):
        yield client, address.partition("token=")[2]


def generate(client, prompt="A red fox"):
    return client.predict(prompt, seed=7, steps=4, size=256, api_name="/generate")


def report(*arguments):
    """Return what a command says about the emulator's history."""
    status, output = run([sys.executable, "-m", "gpu_dash", *arguments, "--emulated"])
    assert status == 0, output
    return output


def page(client, token, address):
    """Return the HTML that a maintainer gets at a link to the dashboard."""
    answer = post(client.src, body={"query": urlsplit(address).query, "token": token})
    return "".join(parts_of(answer).values())


@pytest.mark.torch
@pytest.mark.timeout(600)
def test_an_alert_leads_to_the_line_and_the_deploy_that_broke_the_app(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("app.py", "tiny_pipeline.py"):
        shutil.copy(EXAMPLE / name, name)
    status, output = run([sys.executable, "tiny_pipeline.py", "tiny"])
    assert status == 0, output

    with loopback() as webhook:
        with deployed(webhook) as (client, _):
            for _ in range(3):
                with Image.open(generate(client)) as image:
                    assert image.size == (256, 256)
            with pytest.raises(AppError, match="Write a prompt first"):
                generate(client, " ")

        assert "* Emulator:" not in Path("app.log").read_text()
        calls = [json.loads(line) for line in report("export", "--format=jsonl").splitlines()]
        assert [call["outcome"] for call in calls] == ["ok", "ok", "ok", "rejected"]
        assert calls[0]["device"] == "cuda:0"
        # Phases are sampled, so one call may miss a short one.
        shown = [json.loads(report("show", call["id"], "--json")) for call in calls[:3]]
        phases = {phase["name"] for call in shown for phase in call["phases"]}
        assert phases >= {"text encoder", "denoising", "VAE"}
        assert not webhook.requests

        app = Path("app.py")
        app.write_text(app.read_text().replace(SOUND, BROKEN))
        (edited,) = (number for number, line in enumerate(app.read_text().splitlines(), 1) if BROKEN in line)

        with deployed(webhook) as (client, token):
            assert run([sys.executable, str(EXAMPLE / "visit.py"), client.src])[1].count("ValueError") == 15
            alert = eventually(lambda: webhook.requests, timeout=60)[0].json
            assert alert["event"] == "failing"
            # More calls may have failed by the time that the alert is sent.
            assert re.sub(r"last \d+", "last 5", alert["text"].splitlines()[0]) in TUTORIAL
            assert f"`{SOUND}` to `{BROKEN}`" in TUTORIAL
            assert alert["link"].startswith(client.src)

            eventually(lambda: "Began in deploy" in words(page(client, token, alert["link"])), timeout=60)
            call_page = page(client, token, alert["link"])
            new, old = json.loads(report("deploys", "--json"))["deploys"]
            deploy_page = page(client, token, link(call_page, new["id"]))

    assert old["id"] == calls[0]["deploy"] != new["id"]
    assert re.search("have to be divisible by 8 but are (170 and 256|341 and 512)", words(call_page))
    assert f"line {edited}, in generate" in words(call_page)
    assert BROKEN in words(call_page)
    assert f"Began in deploy {new['id']}" in words(call_page)
    assert "code changed in app.py" in words(deploy_page)
    assert "First seen in this deploy: ValueError" in words(deploy_page)


def test_the_tutorials_webhook_prints_an_alert():
    with serving([sys.executable, str(EXAMPLE / "print_alerts.py")], ready="GPU_DASH_WEBHOOK_URL=") as url:
        assert post_alert(url, Alert("failing", "failing", "It broke.")).has_arrived

    assert "The app is failing. It broke." in Path("app.log").read_text()
