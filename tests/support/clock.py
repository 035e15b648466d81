"""A clock that a test can move forward, in its own process and in the workers that it forks."""

import mmap
import threading
import time

from gpu_dash.limits import watchdog

_POLL_S = 0.005
_START_AHEAD_S = 1_000_000
"""Code that mixes this clock with `time.monotonic` must fail in any order of tests, not only after a jump."""


class FastClock:
    """It runs at normal speed, and `advance` makes it jump."""

    def __init__(self):
        self._offset = memoryview(mmap.mmap(-1, 8)).cast("d")
        self._offset[0] = _START_AHEAD_S

    def now(self):
        return time.monotonic() + self._offset[0]

    def wait(self, event, seconds):
        if seconds is None:
            return event.wait()
        until = self.now() + seconds
        while not event.wait(min(_POLL_S, max(0, until - self.now()))):
            if self.now() >= until:
                return False
        return True

    def advance(self, seconds):
        """Jump ahead, and return once both watchdogs of this process have run every check at the new time."""
        self._offset[0] += seconds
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


FAST_CLOCK = FastClock()
"""Every test runs on this one clock, since time must not go back for the threads that outlive a test."""
