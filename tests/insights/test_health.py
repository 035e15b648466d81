import math
import threading
import time

import pytest
from support.history import record
from support.waiting import eventually

from gpu_dash import GPUResourceManager, TimeLimitExceeded, zerogpu_decorator
from gpu_dash.core.records import CallDetails
from gpu_dash.devices.base import Reading
from gpu_dash.insights import health

_OUTCOMES = {
    ".": "ok",
    "e": "error",
    "t": "time_limit",
    "q": "quota_exceeded",
    "c": "cancelled",
    "r": "rejected",
}


def verdict(calls, age_s=0, ram_mb=10):
    """One letter for each call, oldest first. A capital is a call of another function."""
    history = GPUResourceManager(False)._engine.history
    for number, letter in enumerate(calls):
        function = "g" if letter.isupper() else "f"
        made = record(number, _OUTCOMES[letter.lower()], time.time() - age_s, function)
        history.add(made, CallDetails())
    ram = Reading("cpu", "RAM", 100, ram_mb)
    return health.verdict_for(history.recent_for_health(), history.recent(1), [], math.inf, ram, time.time())


@pytest.mark.parametrize(
    ("calls", "word", "reason"),
    [
        ("", "idle", "No calls since the app started."),
        ("...e", "healthy", "3 of the last 4 calls succeeded."),
        ("qqqqqqcr", "healthy", "Calls are coming in, and none has failed."),
        ("e.t.e" + "." * 30, "healthy", "32 of the last 35 calls succeeded."),
        ("e.t.e.", "degraded", "3 of the last 6 calls failed, 2 of them in f (error)."),
        ("." * 50 + "E.E.E.", "degraded", "g has failed 3 times in a row."),
        (".ttqttct", "failing", "The last 5 calls failed, all in f (time limit)."),
        ("eeeee" + "q" * 2000, "failing", "The last 5 calls failed, all in f (error)."),
        ("eeeee.", "degraded", "5 of the last 6 calls failed, all in f (error)."),
    ],
    ids=lambda value: value[:12],
)
def test_the_verdict_and_its_reason(calls, word, reason):
    assert verdict(calls)[:2] == (word, reason)


def test_silence_makes_a_healthy_app_idle_but_does_not_cure_a_failing_one():
    quiet = verdict("ee.", age_s=1000)

    assert quiet[:2] == ("idle", "No calls in the last 15 minutes.")
    assert quiet.last_success_at == pytest.approx(time.time() - 1000, abs=60)
    assert verdict("eeeee", age_s=1000).word == "failing"


def test_ram_near_its_limit_is_a_worry():
    assert verdict(".", ram_mb=93)[:2] == ("degraded", "RAM is 93 % full.")


@pytest.mark.parametrize(("slots", "word"), [(2, "degraded"), (1, "failing")])
def test_a_call_that_will_not_end_is_named(monkeypatch, slots, word):
    monkeypatch.setattr(health, "_OVERDUE_S", 0.05)
    manager, stuck = GPUResourceManager(False, max_concurrent=slots), threading.Lock()
    with stuck:
        with pytest.raises(TimeLimitExceeded):
            zerogpu_decorator(stuck.acquire, name="stuck", time_limit=0.05, manager=manager)()

        eventually(lambda: manager._engine.verdict().word == word)
        assert "stuck was stopped" in manager._engine.verdict().reason
    eventually(lambda: manager._engine.verdict().word == "healthy")
