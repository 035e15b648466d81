"""The verdict, on made-up calls and then on real ones."""

import math
import random
import threading
import time
from contextlib import suppress
from pathlib import Path

import gradio as gr
import httpx
import pytest
from support.history import record
from support.visitor import Visit
from support.waiting import eventually
from support.work import block_in_c, unblock

from gpu_dash import GPUResourceManager, Settings, SettingsError, TimeLimitExceeded, zerogpu_decorator
from gpu_dash.core.records import CallDetails
from gpu_dash.devices.base import Reading
from gpu_dash.insights import health
from gpu_dash.insights.ended_calls import EndedCalls

_CALLS = {
    ".": {"outcome": "ok"},
    "o": {"outcome": "ok"},
    "e": {"outcome": "error"},
    "t": {"outcome": "time_limit"},
    "b": {"outcome": "busy"},
    "q": {"outcome": "quota_exceeded", "requested_s": 120},
    "c": {"outcome": "cancelled"},
    "r": {"outcome": "rejected"},
    "f": {"outcome": "queue_full"},
    "l": {"outcome": "quota_exceeded", "requested_s": 180},
    "x": {"outcome": "quota_exceeded", "requested_s": 90, "size": "xlarge"},
    "p": {"outcome": "ok", "requested_s": 180},
    "k": {"outcome": "ok", "fallback_reason": "no_gpu"},
    "j": {"outcome": "ok", "fallback_reason": "quota_exceeded", "requested_s": 30},
}
LOCKED = "its reservation, 180 s of quota, is more than an anonymous visitor has in a day (120 s)."
JOIN = {"data": [], "fn_index": 0, "session_hash": "late"}
NO_SUCCESS = "No call has succeeded in the last 15 minutes:"


def verdict(calls, age_s=0, ram_mb=10, earlier="", visitors=1, repeats=None, **details):
    """One letter for each call, oldest first. A capital is a call of another function."""
    ended, made_details = EndedCalls(), CallDetails()
    vars(made_details).update(details)
    for number, letter in enumerate(earlier + calls):
        at = time.time() - (1000 if number < len(earlier) else age_s)
        who = {"function": "g" if letter.isupper() else "f", "visitor": str(number % visitors)}
        who["repeats"] = repeats if letter == "f" else None
        ended.add(record(number, at=at, **who, **_CALLS[letter.lower()]), made_details)
    ram = Reading("cpu", "RAM", 100, ram_mb)
    return health.verdict_for(ended.snapshot(lambda name: False), [], math.inf, ram, time.time())


@pytest.mark.parametrize(
    ("calls", "word", "reason"),
    [
        ("", "idle", "No calls since the app started."),
        (".", "healthy", "The last call succeeded."),
        ("...e", "healthy", "3 of the last 4 calls succeeded."),
        ("e.t.e" + "." * 30, "healthy", "32 of the last 35 calls succeeded."),
        ("e", "degraded", f"{NO_SUCCESS} 1 failed, in f (error)."),
        ("ee", "degraded", "2 of the last 2 calls of f failed (error)."),
        (".ee", "degraded", "2 of the last 3 calls of f failed (error)."),
        ("e.t.e.", "degraded", "3 of the last 6 calls of f failed (most often error)."),
        ("..e..eOOEO", "degraded", "3 of the last 10 calls failed, 2 of them in f (error)."),
        ("." * 50 + "E.E.E.", "degraded", "g has failed 3 times in a row."),
        (".ttqttct", "failing", "The last 5 calls failed, all in f (time limit)."),
        ("eEeEe", "failing", "The last 5 calls failed, 3 of them in f (error)."),
        ("eeeee" + "q" * 2000, "failing", "The last 5 calls failed, all in f (error)."),
        # A function that works does not hide one that does not.
        ("E.E.E.E.E.", "failing", "The last 5 calls of g failed (error)."),
        ("EEEEE" + "." * 3000, "failing", "The last 5 calls of g failed (error)."),
        ("EOEOEO" + "." * 3000, "degraded", "3 of the last 6 calls of g failed (error)."),
        ("B.B.B.B.B.", "failing", "The last 5 calls of g failed (busy)."),
        ("OB.B.B.B.B.", "degraded", "g has failed 5 times in a row."),
        # After a repair.
        ("eeeee.", "degraded", "The failures have stopped: the last call of f succeeded."),
        ("e" * 50 + "." * 5, "healthy", "The failures have stopped: the last 5 calls of f succeeded."),
        ("eeeee" + "." * 100, "healthy", "The failures have stopped: the last 100 calls of f succeeded."),
        ("eeeee.....EEE", "degraded", "g has failed 3 times in a row."),
        ("lllll.", "healthy", "The refusals have stopped: f now reserves less, and succeeds."),
        # Refusals.
        ("lllll", "failing", f"The last 5 calls of f were refused: {LOCKED}"),
        ("..xxxxx", "failing", f"The last 5 calls of f were refused: {LOCKED}"),
        ("LLLLL" + "." * 3000, "failing", f"The last 5 calls of g were refused: {LOCKED}"),
        ("....l", "degraded", f"A call of f was refused: {LOCKED}"),
        ("l", "degraded", f"A call of f was refused: {LOCKED}"),
        ("p" + "l" * 50, "degraded", f"50 calls of f were refused: {LOCKED}"),
        ("." + "q" * 50, "healthy", "The last call succeeded."),
        ("qqqqqqc", "degraded", f"{NO_SUCCESS} 6 were refused for lack of quota; 1 was cancelled."),
        ("r", "idle", f"{NO_SUCCESS} 1 was rejected by check."),
        ("rrrrr", "degraded", f"{NO_SUCCESS} 5 were rejected by check."),
        ("f" * 50, "degraded", f"{NO_SUCCESS} 50 were turned away by Gradio's full queue."),
        ("." * 50 + "ff", "healthy", "50 of the last 50 calls succeeded."),
        ("..fff..", "degraded", "3 requests were turned away by Gradio's full queue in the last 15 minutes."),
        ("kkkkk", "degraded", "The last 5 calls of f got no GPU, and ran its CPU fallback."),
        ("jjjjj", "healthy", "5 of the last 5 calls succeeded."),
    ],
    ids=lambda value: value[:12],
)
def test_the_verdict_and_its_reason(calls, word, reason):
    assert verdict(calls)[:2] == (word, reason)


def test_a_merged_flood_counts_in_full_and_never_makes_the_app_fail():
    found = verdict("." * 50 + "ff", repeats=4999)
    assert found.word == "degraded" and found.reason.startswith("10,000 requests were turned away")


def test_a_few_refusals_among_more_calls_than_the_buffer_holds_are_few():
    assert verdict(("." * 49 + "f") * 300).word == "healthy"


def test_once_someone_has_got_in_a_lockout_takes_several_visitors_and_no_recent_success():
    assert verdict("l" * 9, earlier="p").word == "degraded"
    assert verdict("p" + "l" * 9, visitors=9).word == "degraded"
    assert verdict("l" * 9, earlier="p", visitors=9).word == "failing"


def test_one_visitor_who_asks_a_duration_callable_for_too_much_does_not_make_the_app_fail():
    assert verdict("." + "l" * 50, duration_kind="callable").word == "degraded"


def test_failures_that_go_on_are_seldom_said_to_have_stopped():
    chance = random.Random(1)
    reasons = [verdict("".join(chance.choices("e.", [3, 7], k=60))).reason for _ in range(200)]
    assert sum("stopped" in reason for reason in reasons) <= 10


def test_silence_makes_a_healthy_app_idle_but_does_not_cure_a_failing_one():
    quiet = verdict("ee.", age_s=1000)

    assert quiet[:2] == ("idle", "No calls in the last 15 minutes.")
    assert quiet.last_success_at == pytest.approx(time.time() - 1000, abs=60)
    assert verdict(".ee", age_s=1000).reason.endswith("The last 2 calls before that failed.")
    assert [verdict(calls, age_s=1000).word for calls in ("eeeee", "lllll")] == ["failing"] * 2
    assert verdict("...", earlier="EEEEE").word == "failing"
    assert verdict("...", earlier="BBBBB").word == "healthy"


LEFT_OUT = "not counting the functions that are left out of the verdict"


def fail(times, **options):
    broken = zerogpu_decorator(lambda: int("a secret"), name="broken", **options)
    for _ in range(times):
        with suppress(ValueError):
            broken()


def test_a_function_can_be_left_out_on_its_decorator(manager):
    fail(5, in_verdict=False)
    assert manager._engine.verdict() == ("idle", f"No calls since the app started, {LEFT_OUT}.", None, ())

    zerogpu_decorator(len)("")
    assert manager._engine.verdict()[:2] == ("healthy", f"The last call succeeded, {LEFT_OUT}.")
    assert len(manager.recent_calls()) == 6
    with pytest.raises(SettingsError, match="in_verdict must be True or False"):
        zerogpu_decorator(in_verdict="no")


def test_leaving_a_function_out_while_the_app_runs_covers_its_earlier_calls(manager):
    zerogpu_decorator(len)("")
    fail(5)
    assert manager._engine.verdict()[:2] == ("failing", "The last 5 calls failed, all in broken (error).")

    manager.update_settings(functions={"broken": {"in_verdict": "no"}})
    assert manager._engine.verdict()[:2] == ("healthy", f"The last call succeeded, {LEFT_OUT}.")


def test_visitors_whom_gradios_queue_turns_away_make_the_app_degraded(manager, launch):
    go = threading.Event()
    work = zerogpu_decorator(lambda: go.wait(30), name="work")
    with gr.Blocks() as demo:
        gr.Button().click(work, outputs=gr.Textbox(), api_name="work")
    url = launch(demo.queue(max_size=1))
    running = Visit(url, "work")
    eventually(lambda: manager.get_statistics()["active_contexts"])
    waiting = Visit(url, "work")
    assert manager._engine.verdict()[:2] == ("healthy", "A call is in progress.")
    for _ in range(6):
        assert httpx.post(f"{url}gradio_api/queue/join", json=JOIN).status_code == 503
    go.set()
    assert "result" in running.seen() and "result" in waiting.seen()

    reason = "6 requests were turned away by Gradio's full queue in the last 15 minutes."
    assert manager._engine.verdict()[:2] == ("degraded", reason)


def test_an_app_with_limits_off_is_not_said_to_have_no_calls():
    manager = GPUResourceManager(False, settings=Settings(disable=True))
    fail(1, manager=manager)
    assert "disable is on" in manager._engine.verdict().reason


@pytest.mark.zerogpu
def test_a_reservation_that_zerogpu_always_refuses_makes_the_app_fail_until_it_is_lowered(manager):
    work = zerogpu_decorator(lambda: 1, duration=4000, name="work")
    for _ in range(5):
        with pytest.raises(gr.Error):
            work()
    found = manager._engine.verdict()
    assert found.word == "failing" and "its reservation, 6,000 s of quota" in found.reason

    manager.update_settings(functions={"work": {"duration": 20}})
    assert manager._engine.verdict()[:2] == ("degraded", f"{NO_SUCCESS} 5 were refused for lack of quota.")
    assert work() == 1 and manager._engine.verdict().word == "healthy"


def test_ram_near_its_limit_is_a_worry():
    assert verdict(".", ram_mb=93)[:2] == ("degraded", "RAM is 93 % full.")


@pytest.mark.parametrize(("slots", "word"), [(2, "degraded"), (1, "failing")])
def test_a_call_that_will_not_end_is_named(monkeypatch, clock, slots, word):
    monkeypatch.setattr(health, "_OVERDUE_S", 0.05)
    manager = GPUResourceManager(False, max_concurrent=slots)
    zerogpu_decorator(len, manager=manager)("")
    with clock.skipping(0.05, once=Path("ready").exists), pytest.raises(TimeLimitExceeded):
        zerogpu_decorator(block_in_c, name="stuck", time_limit=0.05, manager=manager)()

    try:
        eventually(lambda: manager._engine.verdict().word == word)
        assert "stuck was stopped" in manager._engine.verdict().reason
    finally:
        unblock()
    eventually(lambda: manager._engine.verdict().word == "healthy")
