"""The routes and the webhook."""

import json
import shutil
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import gradio as gr
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.history import record
from support.shapes import blocks
from support.stats import draw, words
from support.waiting import eventually

from gpu_dash import GPUResourceManager, Settings, SettingsError, routes, zerogpu_decorator
from gpu_dash.core.records import CallDetails
from gpu_dash.dashboard import prometheus
from gpu_dash.insights import advice, health, webhook


def call(text, times=1, **options):
    for _ in range(times):
        with suppress(ValueError, gr.Error):
            zerogpu_decorator(lambda text: int(text), **{"name": "parse"} | options)(text)


@pytest.fixture
def get(launch, manager, tmp_path):
    url = launch(blocks(str), app_kwargs={"routes": routes()})
    bearer = {"Authorization": f"Bearer {(tmp_path / 'home/token').read_text()}"}
    return lambda route, headers=bearer: httpx.get(f"{url}gradio_api/gpu-dash/{route}", headers=headers)


def samples(response):
    families = text_string_to_metric_families(response.raise_for_status().text)
    return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}


def test_health_gives_anyone_one_word_and_503_while_failing(get):
    seen = []
    for text, times in (("1", 0), ("1", 1), ("x", 3), ("x", 2)):
        call(text, times)
        seen.append(((response := get("health", {})).status_code, response.text))

    assert seen == [(200, "idle"), (200, "healthy"), (200, "degraded"), (503, "failing")]


def test_metrics_need_the_token_as_a_bearer_header(get, tmp_path):
    token = (tmp_path / "home/token").read_text()
    call("1")

    for response in (
        get("metrics", {}),
        get(f"metrics?token={token}", {}),
        get("metrics", {"Authorization": token}),
    ):
        assert response.status_code == 401 and "parse" not in response.text


@pytest.mark.everywhere
def test_metrics_count_each_call_once(get, manager):
    call("1", 2)
    get("metrics")
    call("x")

    found = samples(get("metrics"))

    assert [found["gpu_dash_calls_total", outcome, "parse"] for outcome in ("ok", "error", "busy")] == [
        2,
        1,
        0,
    ]
    assert found["gpu_dash_run_seconds_bucket", "600.0", "parse"] == 3
    assert (
        found["gpu_dash_health", "healthy"] == 1 and found["gpu_dash_device_memory_size_bytes", "cpu"] > 2**28
    )
    requested_s = sum(record.requested_s or 0 for record in manager.recent_calls())
    assert found.get(("gpu_dash_gpu_requested_seconds_total", "parse"), 0) == requested_s


def test_the_metric_the_tab_and_the_advice_agree_on_the_time_held(manager):
    engine, on_gpu = manager._engine, {"device": "cuda:0", "size": "large", "requested_s": 90}
    metrics = prometheus.metrics_for(engine)
    details = CallDetails()
    vars(details).update(overhead_s=0.5, setup="a", duration_kind="default", duration_scale=1.5)
    for number in range(40):
        engine.history.add(record(number, startup_s=1, run_s=2, cold=True, **on_gpu), details)
    store = engine.history.store()

    evidence = [item.evidence for item in advice.report(store, advice.App(Settings(), True)).advice]

    assert b'gpu_dash_gpu_held_seconds_total{function="f"} 140.0' in metrics.text()
    assert "GPU seconds held 140 " in words(draw(manager)["page"])
    assert "40 completed calls held the GPU for 3.5 s on average" in evidence[0]


def test_labels_are_bounded_and_promtool_finds_no_fault(get):
    call("1", name='a "quoted"\nname \\ {x="y"}')
    for number in range(prometheus.MAX_FUNCTIONS + 9):
        call("1", name=f"function {number}")

    response = get("metrics")

    found = samples(response)
    assert found["gpu_dash_calls_total", prometheus.OTHER, "ok"] == 10
    assert found["gpu_dash_run_seconds_count", 'a "quoted"\nname \\ {x="y"}'] == 1
    if shutil.which("promtool") is None:
        pytest.skip("no promtool on PATH: install Prometheus")
    checked = subprocess.run(["promtool", "check", "metrics"], input=response.content, capture_output=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, b"")


@pytest.fixture
def receiver(monkeypatch):
    """A manager whose webhook is a loopback server, what that has received, and the statuses to give."""
    monkeypatch.setattr(webhook, "CHECK_EVERY_S", 0.01)
    monkeypatch.setattr(webhook, "RETRY_AFTER_S", (0, 0))
    received, statuses = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(statuses.pop(0) if statuses else 204)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/secret-path"
        yield GPUResourceManager(False, settings=Settings(webhook_url=url)), received, statuses
        server.shutdown()


def test_the_webhook_fires_once_on_failing_and_once_on_recovery(receiver, monkeypatch):
    manager, received, _ = receiver
    checks, verdict_for = [], health.verdict_for
    monkeypatch.setattr(health, "verdict_for", lambda *args: checks.append(1) or verdict_for(*args))

    for text, times, count in (("x", 5, 1), ("x", 5, 1), ("1", 1, 2), ("1", 9, 2)):
        call(text, times, manager=manager, name="<!channel>")
        checks.clear()
        eventually(lambda: len(checks) >= 2)  # The second check begins after the first has sent its message.
        assert len(received) == count

    assert [(each["event"], each["text"]) for each in received] == [
        ("failing", "The app is failing."),
        ("recovered", "The app has recovered."),
    ]
    assert received[0]["reason"] == "The last 5 calls failed, all in <!channel> (error)."


@pytest.mark.parametrize(
    ("statuses", "tries", "warns"), [([503], 2, False), ([500] * 3, 3, True), ([302], 1, True)]
)
def test_a_webhook_that_fails_is_tried_again_and_its_url_is_never_logged(
    receiver, caplog, statuses, tries, warns
):
    manager, received, to_give = receiver
    to_give += statuses

    call("x", 5, manager=manager)

    eventually(lambda: len(received) == tries and ("could not be sent" in caplog.text) == warns)
    assert "secret-path" not in caplog.text + repr(manager.settings)


@pytest.mark.parametrize("url", ["example.invalid/hook", "file:///hook", "http://", "http://host:port", 5])
def test_a_webhook_that_is_no_web_address_is_refused(url):
    with pytest.raises(SettingsError, match=r"^webhook_url must be"):
        Settings(webhook_url=url)
