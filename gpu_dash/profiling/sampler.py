"""The thread that samples every running call. It sleeps while there are none."""

from __future__ import annotations

import math
import random
import threading
import time
from typing import NamedTuple, Protocol

from . import switch_interval

THREAD_NAME = "gpu-dash-sampler"

SHORTEST_PAUSE_S = 0.01
LONGEST_PAUSE_S = 0.065
"""A change of line is timed to within half a pause. So a line's share of a 2 s call is off by under 4 %."""
LATE_S = 0.001
"""A sample that is this late has probably waited for the GIL."""
_STALLED_S = 0.008
"""A sample that is this late has waited longer than a switch interval, so C code must be keeping the GIL."""
_IDLE_TICKS = 50
"""How many ticks with no call pass before the thread sleeps. Waking it takes as long as a short call."""


class Sampled(NamedTuple):
    pause_s: float
    """How long the call's next sample can wait."""
    working_threads: int
    has_computed: bool
    """Whether the call's own thread has used the CPU since the last sample, and so may have had the GIL."""


class RunningCall(Protocol):
    """What the sampler needs of a call. Neither method raises."""

    def sample(self, pause_s: float) -> Sampled | None:
        """Take a sample. `pause_s` is the pause that has just ended."""

    def note_stacks(self) -> None:
        """Read the call's stacks now, for the next sample to use."""


class _Sampler:
    def __init__(self) -> None:
        self.calls: set[RunningCall] = set()
        self.stalled_at = math.inf
        """From this time on, the next sample is so late that some thread must be keeping the GIL."""
        self.awake = threading.Event()
        self.unstarted = threading.Lock()

    def run(self) -> None:
        # A varying pause cannot keep in step with a loop of the app's, which would hide some of its lines.
        vary = random.Random().uniform
        wanted_s, idle_ticks = SHORTEST_PAUSE_S, 0
        while True:
            catch_up()  # The call may have kept the GIL ever since it woke this thread.
            pause_s = wanted_s + vary(-0.5, 0.5) * SHORTEST_PAUSE_S
            due_at = time.monotonic() + pause_s
            self.stalled_at = due_at + _STALLED_S
            time.sleep(pause_s)
            self.stalled_at = math.inf
            is_late = time.monotonic() > due_at + LATE_S
            calls = [sampled for call in self.calls.copy() if (sampled := call.sample(pause_s))]
            wanted_s = min((call.pause_s for call in calls), default=SHORTEST_PAUSE_S)
            if sum(call.working_threads for call in calls) != 1:
                switch_interval.restore()
            elif is_late and any(call.has_computed for call in calls):
                switch_interval.shorten()
            idle_ticks = 0 if self.calls else idle_ticks + 1
            if idle_ticks >= _IDLE_TICKS:
                self.awake.clear()
                if not self.calls:
                    self.awake.wait()
                self.awake.set()
                idle_ticks = 0


_sampler = _Sampler()


def add(call: RunningCall) -> None:
    """Sample a call at every tick, until `remove`. It may be sampled once more after that."""
    sampler = _sampler
    sampler.calls.add(call)
    if not sampler.awake.is_set():
        sampler.stalled_at = time.monotonic() + _STALLED_S
        sampler.awake.set()
        if sampler.unstarted.acquire(blocking=False):
            try:
                threading.Thread(target=sampler.run, name=THREAD_NAME, daemon=True).start()
            except RuntimeError:  # No thread can be started. The next call tries again.
                sampler.awake.clear()
                sampler.unstarted.release()


def remove(call: RunningCall) -> None:
    _sampler.calls.discard(call)
    switch_interval.restore()


def catch_up() -> None:
    """Read the stacks in the sampler's place, if it is stalled. Each of our threads calls this as it wakes.

    After a long step of C code, the GIL goes to just one of the threads that wait for it. By the sampler's
    turn, the call may be on its next line, which would get all the time of that step.
    """
    sampler = _sampler
    if time.monotonic() > sampler.stalled_at:
        sampler.stalled_at = math.inf
        for call in sampler.calls.copy():
            call.note_stacks()


def reset_after_fork() -> None:
    global _sampler
    _sampler = _Sampler()
    switch_interval.restore()
