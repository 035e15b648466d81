"""A clock that a test can stop and move forward, in its own process and in the workers that it forks."""

import contextlib
import math
import mmap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from gpu_dash.limits import watchdog

from .waiting import eventually

_POLL_S = 0.005
_START_AHEAD_S = 1_000_000
"""Code that mixes this clock with `time.monotonic` must fail in any order of tests, not only after a jump."""
_OFFSET, _STOPPED_AT = 0, 1


class DrivenClock:
    """It runs at normal speed until it is stopped. Running or stopped, `advance` makes it jump."""

    def __init__(self):
        self._shared = memoryview(mmap.mmap(-1, 16)).cast("d")
        self._shared[_OFFSET], self._shared[_STOPPED_AT] = _START_AHEAD_S, math.inf

    def now(self):
        stopped_at = self._shared[_STOPPED_AT]
        return time.monotonic() + self._shared[_OFFSET] if stopped_at == math.inf else stopped_at

    def wait(self, event, seconds):
        """Wait until the event is set, or until the seconds have passed on this clock or in real time."""
        if seconds is None:
            return event.wait()
        until, really_until = self.now() + seconds, time.monotonic() + seconds
        while not event.wait(min(_POLL_S, seconds)):
            if self.now() >= until or time.monotonic() >= really_until:
                return False
        return True

    def stop(self):
        """From now on only `advance` moves the time, so a slow machine changes no call's timings."""
        self._shared[_STOPPED_AT] = self.now()

    def resume(self):
        if self._shared[_STOPPED_AT] != math.inf:
            self._shared[_OFFSET] = self._shared[_STOPPED_AT] - time.monotonic()
            self._shared[_STOPPED_AT] = math.inf

    def jump(self, seconds):
        self._shared[_OFFSET] += seconds
        self._shared[_STOPPED_AT] += seconds

    def advance(self, seconds):
        """Jump ahead, and return once both watchdogs of this process have run every check at the new time."""
        self.jump(seconds)
        wait_for_watchdogs()

    @contextlib.contextmanager
    def stopped(self):
        """A call in this block stays within its time limit, however slow the machine."""
        self.stop()
        try:
            yield
        finally:
            self.resume()

    @contextlib.contextmanager
    def skipping(self, seconds, once):
        """Stop until `once()` is true, then jump ahead and run on.

        A call in this block reaches its time limit at the right point of its work, however slow the machine.
        """

        def skip():
            try:
                eventually(once)
                self.jump(seconds)
            finally:
                self.resume()

        self.stop()
        with ThreadPoolExecutor(1) as helper:
            skipped = helper.submit(skip)
            yield
            skipped.result()


def wait_for_watchdogs():
    """Return once both watchdogs of this process have run every check, memory readings included."""
    for thread in (watchdog, watchdog.meters):
        _wait_for_a_whole_round(thread)


def _wait_for_a_whole_round(thread):
    ticks = threading.Semaphore(0)

    def tick(now):
        ticks.release()

    thread.watch(tick)
    try:
        # A round's checks run in any order, so the first round is known to be over only in the second.
        assert ticks.acquire(timeout=20) and ticks.acquire(timeout=20), "the watchdog did not run"
    finally:
        thread.unwatch(tick)


CLOCK = DrivenClock()
"""Every test runs on this one clock, since time must not go back for the threads that outlive a test."""
