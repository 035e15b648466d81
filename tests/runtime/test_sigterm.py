"""What SIGTERM saves when there is no archive, and what becomes of the app's own handler."""

import signal
import sys
from contextlib import closing

import pytest
from support.processes import run, script

from gpu_dash.history import Store

RUN_AND_SIGNAL = """
from gpu_dash.history import recorder
recorder.WRITE_EVERY_S = 1000  # So that only a flush stores the calls.
running = threading.Event()
def slow():
    running.set()
    time.sleep(30)
time.sleep(0.3)
quick("")
threading.Thread(target=zerogpu_decorator(slow), daemon=True).start()
running.wait()
"""


def terminated(tmp_path, before="", after="", then=""):
    """Give the exit status and the stored outcomes of an app that gets SIGTERM in its second call."""
    lines = [
        "import os, signal, sys, threading, time",
        before,
        "from gpu_dash import zerogpu_decorator",
        "quick = zerogpu_decorator(len)",
        after,
        RUN_AND_SIGNAL,
        then,
        "signal.raise_signal(signal.SIGTERM)",
    ]
    status, _ = run([sys.executable, script("\n".join(lines))])
    with closing(Store(tmp_path / "home/history.sqlite3")) as store:
        return status, sorted(call.outcome for call in store.latest_calls(10))


def test_the_last_call_and_the_one_in_flight_are_stored_and_the_signal_still_ends_the_app(tmp_path):
    assert terminated(tmp_path) == (-signal.SIGTERM, ["cancelled", "ok"])


@pytest.mark.parametrize(("leave", "outcomes"), [("sys.exit", ["cancelled", "ok"]), ("os._exit", ["ok"])])
def test_a_handler_that_was_set_earlier_chooses_the_exit_status(tmp_path, leave, outcomes):
    before = f"signal.signal(signal.SIGTERM, lambda *_: {leave}(7))"
    assert terminated(tmp_path, before=before) == (7, outcomes)


def test_a_later_handler_that_calls_ours_still_chooses_the_exit_status(tmp_path):
    after = "ours = signal.signal(signal.SIGTERM, lambda *given: (ours(*given), sys.exit(7)))"
    assert terminated(tmp_path, after=after) == (7, ["cancelled", "ok"])


def test_a_call_that_begins_while_others_are_being_stopped_is_stored_too(tmp_path):
    then = """
from gpu_dash import get_gpu_manager
def late():
    while len(get_gpu_manager().recent_calls()) < 2:
        time.sleep(0.01)
    zerogpu_decorator(time.sleep)(30)
threading.Thread(target=late, daemon=True).start()
"""
    assert terminated(tmp_path, then=then) == (-signal.SIGTERM, ["cancelled", "cancelled", "ok"])


def test_a_signal_that_comes_while_history_closes_waits_for_the_last_write(tmp_path):
    then = """
from gpu_dash import get_gpu_manager
from gpu_dash.history import Store
manager, add = get_gpu_manager(), Store.add
manager.cleanup_all()
Store.add = lambda *given: (time.sleep(2), add(*given))
manager._engine.history.close(wait_s=0)
"""
    assert terminated(tmp_path, then=then) == (-signal.SIGTERM, ["cancelled", "ok"])


def test_a_disabled_manager_sets_no_handler():
    source = """
        import signal
        from gpu_dash import zerogpu_decorator
        zerogpu_decorator(len)("")
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    """
    assert run([sys.executable, script(source)], GPU_DASH_DISABLE="1") == (0, "")
