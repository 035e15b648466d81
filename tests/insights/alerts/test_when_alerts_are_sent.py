"""Each alert is sent when it is true, and only once."""

import time

import fastapi
import gradio as gr
import pytest
from fastapi.testclient import TestClient
from support.deploys import FACTS, add_deploy, made_call
from support.history import record
from support.stats import draw, words

from gpu_dash import Settings, SettingsError, stats_tab
from gpu_dash.core.records import CallDetails
from gpu_dash.insights.alerts import health_alerts, history_alerts, outbox


def add(app, outcome, count, **fields):
    """Record calls that would be hard to cause, or slow."""
    app.engine.start()
    for _ in range(count):
        made = record(time.time_ns(), outcome, time.time(), "parse", **fields)
        app.engine.history.events.stamp(made)
        app.engine.history.add(made, CallDetails())
        if outcome != "queue_full":
            app.engine.ended_calls.add(made, CallDetails())
    return app


@pytest.fixture
def pass_time(monkeypatch):
    def pass_time(seconds):
        monkeypatch.setattr(time, "time", lambda earlier=time.time: earlier() + seconds)

    return pass_time


def test_by_default_only_failing_and_a_true_recovery_are_sent(start, receiver):
    app = start()

    assert app.calls("xxxx").sent() == []
    assert app.calls("x").sent() == ["failing"]
    assert receiver.last[0]["reason"] == "The last 5 calls failed, all in parse (error)."
    assert receiver.last[0]["call"] == app.manager.recent_calls()[0].id
    for texts in ("1", "xxxx", "1", "xxxxxx", "1111"):
        assert app.calls(texts).sent() == []
    assert app.calls("1").sent() == ["recovered"] and receiver.last[0]["verdict"] == "healthy"
    assert app.calls("xxxxx").sent() == ["failing"]


def test_a_quiet_while_and_then_one_success_is_no_recovery(start, pass_time):
    app = start()
    assert app.calls("xxxxx").sent() == ["failing"]
    app.calls("1")

    pass_time(1000)

    assert app.calls("1").sent() == [] and app.engine.verdict().word == "healthy"
    assert app.calls("111").sent() == ["recovered"]


def test_a_restart_repeats_nothing_and_only_the_broken_function_can_show_a_recovery(start):
    first = start()
    assert first.calls("xxxxx").sent() == ["failing"]
    first.stop()
    second = start()
    assert second.calls("xxxxx").sent() == []
    second.stop()

    third = start().calls("1").calls("111111", name="other")

    assert third.sent() == [] and third.engine.verdict().word == "healthy"
    assert third.calls("1111").sent() == ["recovered"]
    third.stop()
    assert start().calls("111111").sent() == []


def test_failing_is_sent_again_for_another_function_or_a_day_later(start, pass_time):
    app = start()
    assert app.calls("xxxxx").sent() == ["failing"]
    assert app.calls("1").sent() == []
    assert app.calls("xxxxx", name="other").sent() == ["failing"]
    pass_time(90_000)
    assert app.sent() == [] and app.calls("1", name="other").sent() == []

    assert app.calls("xxxxx", name="other").sent() == ["failing"]


def test_a_healthy_replica_does_not_report_the_recovery_of_a_failing_one(start):
    healthy, failing = start(alerts="new_failure"), start()
    assert healthy.calls("1").sent() == []
    assert failing.calls("xxxxx").sent() == ["failing"]
    failing.engine.history.save()
    healthy.engine.history.archiver.sync()

    assert "recovered" not in healthy.calls("111111").sent()


def test_degraded_is_sent_once_however_it_flaps_and_again_after_a_quiet_hour(start, pass_time):
    app = start(alerts="degraded")
    assert app.calls("1xxx").sent() == ["degraded"]
    assert app.calls("11111").sent() == [] and app.calls("xxx").sent() == []
    app.stop()
    app = start(alerts="degraded")
    assert app.calls("1xxx").sent() == []

    pass_time(health_alerts.QUIET_S + 1000)

    assert app.calls("1xxx").sent() == ["degraded"]


def test_visitors_who_are_turned_away_are_reported_once(start, receiver):
    app = start(alerts="turned_away").calls("1111")

    assert add(app, "quota_exceeded", 2).sent() == []
    assert add(app, "queue_full", 1, repeats=6).sent() == ["turned_away"]
    assert (
        receiver.last[0]["reason"]
        == "9 of the last 13 requests were turned away: 7 queue full, 2 quota exceeded."
    )
    assert add(app, "queue_full", 5).sent() == []


def test_a_new_failure_is_sent_once_without_its_text_and_not_for_a_function_that_is_left_out(start, receiver):
    app = start(alerts="new_failure")

    assert app.calls("1§1").sent() == ["new_failure"]
    assert receiver.last[0]["call"] == app.manager.recent_calls()[1].id and "§" not in str(receiver.last)
    assert app.calls("y1").calls("x", name="demo", in_verdict=False).sent() == []
    app.stop()
    app = start(alerts="new_failure")
    assert app.calls("z1").sent() == [] and add(app, "time_limit", 1).sent() == ["new_failure"]


def test_a_flood_of_new_failures_sends_only_a_few(start):
    app = start(alerts="new_failure")
    for number in range(9):
        app.calls("x1", name=f"f{number}")

    assert app.sent() == ["new_failure"] * history_alerts.NEW_FAILURES_PER_HOUR


def test_a_regression_is_sent_once_with_what_changed(start, receiver):
    app = start(alerts="regression")
    add_deploy(app.engine.history.store(), FACTS, time.time() - 900, [made_call(function="parse")] * 30)

    assert add(app, "ok", 5, run_s=2).sent() == []
    app.engine.outbox.page_url = "https://example.invalid/"
    assert add(app, "ok", 15, run_s=2).sent() == ["regression"]
    deploy = app.engine.history.events.deploy
    assert receiver.last[0]["reason"].startswith(
        f"parse is slower at equal inputs: 2 s, up from 1 s. It began with deploy {deploy}: code changed in"
    )
    page = draw(app.manager, receiver.last[0]["text"].rpartition("?")[2])["page"]
    assert f"Deploy {deploy}" in words(page) and "parse is slower" in page
    app.stop()
    assert add(start(alerts="regression"), "ok", 5, run_s=2).sent() == []


def test_alerts_can_be_chosen_while_the_app_runs(start):
    app = start()
    assert app.calls("1xxx").sent() == []

    app.manager.update_settings(alerts="all")

    assert sorted(app.sent()) == ["degraded", "new_failure"]


def test_an_alert_that_was_refused_is_sent_later_if_it_is_still_true(start, receiver, clock):
    app, receiver.answer = start(), lambda request: (404,)
    assert app.calls("xxxxx").sent() == ["failing"] and app.sent() == []
    receiver.answer = lambda request: (200,)

    clock.jump(outbox.RETRY_FAILED_S)

    assert app.sent() == ["failing"] and app.sent() == []


@pytest.mark.parametrize(
    ("given", "chosen"),
    [
        (["regression", "Degraded"], ("degraded", "regression")),
        ("new failure, turned-away", ("new_failure", "turned_away")),
        ('["degraded", "failing"]', ("degraded",)),
        ("all", ("degraded", "new_failure", "regression", "turned_away")),
        ("none", ()),
        (False, ()),
        ([], ()),
    ],
)
def test_the_setting_is_read_as_people_write_it(given, chosen):
    assert Settings(alerts=given).alerts == chosen


def test_an_unknown_alert_is_refused_with_the_choices():
    with pytest.raises(SettingsError, match="alerts must be all, none, or some of degraded, new_failure"):
        Settings(alerts="regresion")


def test_a_stray_failure_of_a_rare_function_holds_back_neither_the_recovery_nor_the_next_alert(start):
    app = start().calls("xx").calls("x", name="rare").calls("xx")
    assert app.sent() == ["failing"] and app.calls("xxx").sent() == []

    assert app.calls("11111").sent() == ["recovered"]
    assert app.calls("xxxxx").sent() == ["failing"]


def test_each_function_that_breaks_is_reported_and_must_work_again(start, receiver):
    app = start()
    assert app.calls("xxxxx").sent() == ["failing"]
    assert app.calls("xxxxx", name="other").sent() == ["failing"]
    assert receiver.last[0]["reason"].startswith("Now failing: other. ")
    assert app.calls("11111").sent() == [] and app.calls("xxxxx").sent() == ["failing"]
    app.stop()

    app = start().calls("1", name="other").calls("11111")

    assert app.sent() == [] and app.calls("1111", name="other").sent() == ["recovered"]


def test_an_outage_of_two_functions_is_one_alert(start, receiver):
    app = start().calls("xxx").calls("xx", name="other")
    assert app.sent() == ["failing"] and receiver.last[0]["call"] == app.manager.recent_calls()[0].id

    assert app.calls("xxxxx").calls("xxxxx", name="other").sent() == []


@pytest.mark.parametrize(
    ("variables", "options", "url"),
    [
        ({"SPACE_ID": "me/demo", "SPACE_HOST": "me-demo.hf.space"}, {}, "https://me-demo.hf.space/ui"),
        ({}, {"root_path": "https://example.invalid/a/ui/"}, "https://example.invalid/a/ui"),
    ],
)
def test_the_link_of_a_mounted_app_has_its_path(start, receiver, monkeypatch, variables, options, url):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    app = start()
    with gr.Blocks() as demo:
        stats_tab(manager=app.manager)

    with TestClient(gr.mount_gradio_app(fastapi.FastAPI(), demo, "/ui", **options)):
        assert app.calls("xxxxx").sent() == ["failing"]

    assert receiver.last[0]["link"].startswith(f"{url}/gradio_api/gpu-dash/?call=")


@pytest.mark.parametrize("restarts", [False, True])
def test_a_function_that_failed_twice_during_an_alert_is_reported_when_it_breaks_later(start, restarts):
    app = start().calls("xx", name="other").calls("xxxxx")
    assert app.sent() == ["failing"]
    if restarts:
        app.stop()
        app = start()
    else:
        assert app.calls("1", name="other").sent() == []

    assert app.calls("xxxxx", name="other").sent() == ["failing"]
