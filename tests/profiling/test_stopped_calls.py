"""What the profile keeps of a call that fails, is stopped or loses its worker."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.clock import CLOCK
from support.profiles import explained, rounded_phases, seconds_by_source, spend
from support.stats import draw, words
from support.waiting import eventually
from support.work import block_in_c

from gpu_dash import TimeLimitExceeded, zerogpu_decorator
from gpu_dash.core import failures
from gpu_dash.core.profile import Profile

everywhere = pytest.mark.everywhere


@everywhere
@pytest.mark.parametrize(
    ("end", "cause"),
    [(signal.SIGKILL, "killed"), (signal.SIGSEGV, "segfault"), (signal.SIGABRT, "aborted"), (0, "exited")],
)
def test_a_worker_that_dies_leaves_its_samples_its_output_and_how_it_died(manager, end, cause):
    @zerogpu_decorator(isolate=True)
    def work(gpu_context):
        import faulthandler

        faulthandler.disable()
        with gpu_context.phase("doomed"):
            spend(2)
            print("last words")
            signal.raise_signal(end) if end else os._exit(3)

    with pytest.raises(Exception, match=r"aborted|worker"):
        work()
    found = explained(manager)

    assert (found.call.outcome, found.call.cause) == ("worker_died", cause)
    assert (seconds_by_source(found), rounded_phases(found)) == ({"spend(2)": 2}, {"doomed": 2})
    assert found.output == "last words\n"


@everywhere
def test_a_call_that_is_stopped_keeps_its_samples_up_to_the_limit(decorate, manager):
    @decorate(time_limit=5)
    def work():
        spend(4)
        CLOCK.jump(1.5)
        while True:
            pass

    with pytest.raises(TimeLimitExceeded):
        work()
    eventually(lambda: not manager._engine.calls())
    found = explained(manager)
    assert seconds_by_source(found)["spend(4)"] >= 4
    assert sum(line.seconds for line in found.lines) <= found.call.run_s + 0.001


def test_the_time_that_a_worker_takes_to_be_killed_is_not_in_the_shares(manager):
    @zerogpu_decorator(isolate=True, time_limit=5)
    def work():
        spend(4.9)
        block_in_c()

    def stopped_s():
        return Profile.from_json(manager._engine.calls()[0].status.profile()).stopped_s

    with ThreadPoolExecutor(1) as caller:
        running = caller.submit(work)
        try:
            eventually(lambda: os.path.exists("ready"))
            CLOCK.jump(0.15)
            eventually(stopped_s)
        finally:
            CLOCK.jump(5)
            CLOCK.resume()
        assert isinstance(running.exception(), TimeLimitExceeded)
    found = explained(manager)

    assert found.call.run_s > 10 and found.profiled_s == pytest.approx(5.05)
    assert re.search(r"spend\(4.9\).*? 9\d %", words(draw(manager, f"call={found.call.id}")["page"]))
    assert "s to stop" in found.notes[1] and "have none" not in " ".join(found.notes)


def test_a_helpers_error_that_is_recorded_after_the_run_adds_no_time(manager, monkeypatch):
    class Streamer:
        put = end = lambda *_: None

    def slowly(*args, describe=failures.from_exception):
        CLOCK.jump(0.1)
        return describe(*args)

    @zerogpu_decorator
    def work():
        (thread := threading.Thread(target=lambda streamer: 1 / 0, args=(Streamer(),))).start()
        thread.join()
        spend(1)

    monkeypatch.setattr(failures, "from_exception", slowly)
    with pytest.raises(ZeroDivisionError):
        work()
    found = explained(manager)
    assert sum(line.seconds for line in found.lines) == pytest.approx(found.call.run_s, abs=0.001)
