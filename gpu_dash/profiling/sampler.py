"""The thread that samples every running call. It sleeps while there are none."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from . import switch_interval

THREAD_NAME = "gpu-dash-sampler"

SHORTEST_PAUSE_S = 0.01
LONGEST_PAUSE_S = 0.065
"""A change of line is placed within half a pause. So a line's two ends cost a 2 s call under 4 points."""
_LATE_S = 0.001
"""A sample that is this late has probably waited for the GIL."""
_IDLE_TICKS = 50
"""How many ticks with no call pass before the thread sleeps. Waking it takes as long as a short call."""


class Sampled(NamedTuple):
    pause_s: float
    """How long the call's next sample can wait."""
    working_threads: int


Sample = Callable[[float], Sampled | None]
"""A function that samples one call. It is given the pause that has just ended, and never raises."""


class _Sampler:
    def __init__(self) -> None:
        self.calls: set[Sample] = set()
        self.awake = threading.Event()
        self.unstarted = threading.Lock()

    def run(self) -> None:
        # A varying pause cannot keep in step with a loop of the app's, which would hide some of its lines.
        vary = random.Random().uniform
        wanted_s, idle_ticks = SHORTEST_PAUSE_S, 0
        while True:
            pause_s = wanted_s + vary(-0.5, 0.5) * SHORTEST_PAUSE_S
            due_at = time.monotonic() + pause_s
            time.sleep(pause_s)
            is_late = time.monotonic() > due_at + _LATE_S
            calls = [sampled for sample in self.calls.copy() if (sampled := sample(pause_s))]
            wanted_s = min((call.pause_s for call in calls), default=SHORTEST_PAUSE_S)
            if sum(call.working_threads for call in calls) != 1:
                switch_interval.restore()
            elif is_late:
                switch_interval.shorten()
            idle_ticks = 0 if self.calls else idle_ticks + 1
            if idle_ticks >= _IDLE_TICKS:
                self.awake.clear()
                if not self.calls:
                    self.awake.wait()
                self.awake.set()
                idle_ticks = 0


_sampler = _Sampler()


def add(sample: Sample) -> None:
    """Call `sample` at every tick, until `remove`. It may run once more after that."""
    sampler = _sampler
    sampler.calls.add(sample)
    if not sampler.awake.is_set():
        sampler.awake.set()
        if sampler.unstarted.acquire(blocking=False):
            try:
                threading.Thread(target=sampler.run, name=THREAD_NAME, daemon=True).start()
            except RuntimeError:  # No thread can be started. The next call tries again.
                sampler.awake.clear()
                sampler.unstarted.release()


def remove(sample: Sample) -> None:
    _sampler.calls.discard(sample)
    switch_interval.restore()


def reset_after_fork() -> None:
    global _sampler
    _sampler = _Sampler()
    switch_interval.restore()
