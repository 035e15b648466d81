"""The self-test passes on an app that works, names what does not, and changes no figure."""

import re
import threading
import time

import gradio as gr
import httpx
import pytest
from support.servers import loopback
from support.stats import OWN_PAGE, TOKEN, act, dashboard_for, draw, post, words
from support.waiting import eventually

from gpu_dash import GPUResourceManager, Settings, routes, stats_tab, zerogpu_decorator
from gpu_dash.compat import private_names
from gpu_dash.core import environment
from gpu_dash.history.archive import files
from gpu_dash.runtime.self_test import calls, probes, run


def start_manager(**settings):
    manager = GPUResourceManager(environment.is_emulated(), settings=Settings(token=TOKEN, **settings))
    manager._engine.start()
    return manager


def finished(manager):
    """Wait for the report, and return each check's status and detail as one text."""
    test = manager._engine.self_test
    eventually(lambda: test.report, timeout=120)
    return {name: f"{result.status}: {result.detail}" for name, result in test.results}


def self_test(manager):
    assert act(dashboard_for(manager), "self_test")["status"] == 200
    return finished(manager)


def self_test_beside_a_visitor(manager):
    done = threading.Event()
    visitor = threading.Thread(target=zerogpu_decorator(lambda: done.wait(120), manager=manager))
    visitor.start()
    eventually(lambda: [call.status.started_at for call in manager._engine.calls()] not in ([], [None]))
    results = self_test(manager)
    done.set()
    visitor.join()
    return results


@pytest.fixture
def serve(launch):
    def serve(manager):
        with gr.Blocks() as demo:
            stats_tab(manager=manager)
        return launch(demo, app_kwargs={"routes": routes(manager=manager)})

    return serve


@pytest.mark.everywhere
@pytest.mark.fake_gpu
def test_all_five_checks_pass_and_leave_no_trace(serve, runner, tmp_path):
    with loopback() as receiver:
        hook = f"{receiver.url}/secret-path"
        manager = start_manager(archive_dir=tmp_path / "bucket", webhook_url=hook, alerts="all")
        function = zerogpu_decorator(len, manager=manager, isolate=runner == "process")
        url = serve(manager)
        before = manager._engine.verdict()

        assert post(url, "self_test", {"token": TOKEN})["status"] == 200
        results = finished(manager)

    assert [result[:6] for result in results.values()] == ["passed"] * 5, results
    assert ("thread was interrupted" if runner == "thread" else "worker was killed") in results["Time limit"]
    assert [request.json["event"] for request in receiver.requests] == ["test"]
    assert manager._engine.verdict() == before
    assert not manager.recent_calls() and not manager._engine.calls()
    metrics = httpx.get(f"{url}{OWN_PAGE}metrics", headers={"Authorization": f"Bearer {TOKEN}"})
    assert "gpu_dash_health" in metrics.text and calls.NAME not in metrics.text
    assert list(manager._engine.registry.specs) == ["len"] and function("ab") == 2
    assert not list((tmp_path / "bucket").rglob("self-test*"))
    page = words(draw(manager, "page=settings")["page"])
    assert re.search(r"self-test, 20\d\d.* 5 passed Versions: gpu-dash \d.*gradio \d", page)
    assert not re.search(f"{TOKEN}|secret-path", manager._engine.self_test.report)


@pytest.mark.zerogpu
@pytest.mark.fake_gpu
def test_it_takes_one_cold_start_from_the_quota_of_whoever_pressed_the_button(serve, monkeypatch):
    from spaces.zero import api, wrappers

    tokens, workers = [], []
    schedule, start_worker = api.APIClient.schedule, wrappers.Process
    monkeypatch.setattr(
        api.APIClient,
        "schedule",
        lambda *args, **given: tokens.append(given["token"]) or schedule(*args, **given),
    )
    monkeypatch.setattr(wrappers, "Process", lambda **given: workers.append(1) or start_worker(**given))
    # Without a GPU, the limit is on RAM, and going over it ends the worker.
    monkeypatch.setattr(probes, "exceed_ram", probes.multiply)
    manager, mine = start_manager(), "maintainer.e30.unsigned"

    post(serve(manager), "self_test", {"token": TOKEN, "has_hub_token": True}, headers={"X-IP-Token": mine})
    finished(manager)

    report = manager._engine.self_test.report
    assert tokens == [mine] * 3 and len(workers) == 1
    assert re.search(r"Quota: about [\d.]+ s, under the token from the Hub's page", report)
    assert mine not in report


@pytest.mark.zerogpu
@pytest.mark.fake_gpu
def test_the_quota_that_it_reports_covers_the_time_around_the_function(monkeypatch):
    from spaces.zero import api

    release = api.APIClient.release
    monkeypatch.setattr(
        api.APIClient, "release", lambda *args, **given: time.sleep(2) or release(*args, **given)
    )
    checks = calls.CallChecks(start_manager()._engine)

    assert checks.gpu_call().status == "passed"
    assert checks.held_s >= 2


@pytest.mark.zerogpu
def test_a_refused_call_is_named_and_no_other_is_made(serve, monkeypatch):
    monkeypatch.setattr(calls, "DURATION_S", 6000)
    manager = start_manager()

    post(serve(manager), "self_test", {"token": TOKEN})
    results = finished(manager)

    assert results["GPU call"].startswith("failed: The call ended as quota_exceeded.")
    assert results["Memory cap"] == results["Time limit"] == "skipped: It needs a call that can begin."


def test_limits_that_do_not_hold_are_reported(monkeypatch):
    make_call = calls._UnlistedFunction.call_unrecorded
    monkeypatch.setattr(
        calls._UnlistedFunction, "call_unrecorded", lambda self, probe, *_: make_call(self, probe, 60, None)
    )
    monkeypatch.setattr(probes, "GIVE_UP_S", 0.05)

    results = self_test(manager := start_manager())

    assert (
        results["Memory cap"]
        == "failed: A call kept 512 MB of RAM under a 128 MB limit, and was not stopped."
    )
    assert results["Time limit"].startswith("failed: A call with a 0.5 s limit ran to its end")
    assert "2 failed, 1 passed, 2 skipped" in manager._engine.self_test.report.splitlines()[0]


def test_ram_is_not_judged_beside_a_visitors_call_which_is_left_alone(monkeypatch):
    monkeypatch.setattr(probes, "OVER_LIMIT_MB", 256)
    manager = start_manager()

    results = self_test_beside_a_visitor(manager)

    assert results["Memory cap"].startswith("skipped: Another call overlapped")
    assert [record.outcome for record in manager.recent_calls()] == ["ok"]


def test_a_broken_archive_and_webhook_give_their_reasons(tmp_path):
    (tmp_path / "file").touch()
    with loopback(lambda request: (404, f"<b>no</b> {request.path} hf_{'a' * 34}")) as receiver:
        manager = start_manager(
            archive_dir=tmp_path / "file" / "in", webhook_url=f"{receiver.url}/secret-path"
        )
        results = self_test(manager)

    assert re.match("failed: The archive in .* cannot be used: Not a directory", results["Archive"])
    assert results["Webhook"].startswith("failed: The webhook answered 404: <b>no</b>")
    page = draw(manager, "page=settings")["page"]
    assert not re.search("<b>no|secret-path|hf_a", page)


def test_an_archive_on_a_spaces_own_disk_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("gpu_dash.history.paths.outlasts_restarts", lambda folder: False)

    assert (
        "failed: The folder works, but" in self_test(start_manager(archive_dir=tmp_path / "data"))["Archive"]
    )


def test_a_bucket_that_hangs_fails_its_check_and_only_one_test_runs_at_a_time(tmp_path, monkeypatch):
    manager, released, write = (
        start_manager(archive_dir=tmp_path / "bucket"),
        threading.Event(),
        files.write_new,
    )
    monkeypatch.setattr(files, "write_new", lambda *args: released.wait(120) and write(*args))
    monkeypatch.setattr(run, "SERVICE_WAIT_S", 2)
    dashboard = dashboard_for(manager)
    try:
        first, second = act(dashboard, "self_test"), act(dashboard, "self_test")
        results = finished(manager)
    finally:
        released.set()

    assert (first["status"], second["error"]) == (200, "A self-test is already running.")
    assert results["Archive"] == "failed: It had not ended after 2 s."
    assert results["Webhook"] == "skipped: GPU_DASH_WEBHOOK_URL is not set."
    assert act(dashboard, "self_test")["status"] == 200 and finished(manager)


def test_a_full_queue_is_reported_and_the_apps_call_goes_on():
    manager = start_manager(max_concurrent=1, max_wait_s=0.05)

    results = self_test_beside_a_visitor(manager)

    assert results["GPU call"].startswith("failed: The call ended as busy.")
    assert [record.outcome for record in manager.recent_calls()] == ["ok"]


def test_with_disable_it_checks_nothing_and_the_report_names_lost_features(monkeypatch):
    monkeypatch.setattr(private_names, "_lost_features", set())
    private_names.private_name("json", "no_such_name", "a feature of this test")
    manager = GPUResourceManager(False, settings=Settings(disable=True))

    assert {result[:7] for result in self_test(manager).values()} == {"skipped"}
    assert "Turned off, as a library has changed: a feature of this test" in manager._engine.self_test.report


def test_only_a_maintainer_may_start_it(manager):
    assert act(dashboard_for(manager), "self_test", token="")["status"] == 403
    assert manager._engine.self_test is None
