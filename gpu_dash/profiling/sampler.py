"""The thread that samples every running call. It sleeps while there are none."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable

THREAD_NAME = "gpu-dash-sampler"

_CPU_SHARE = 0.007
"""The pause between samples is chosen so that the thread uses this share of a core, waking up included."""
_PAUSE_S = 0.005, 0.02
"""The bounds of that pause. The longer one still gives a 2 s call a hundred samples."""
_ENOUGH_SAMPLES = 200
_LONG_CALL_PAUSE_S = 0.05
"""A call that has had `_ENOUGH_SAMPLES` is sampled less and less often, down to this pause."""
_IDLE_TICKS = 50
"""How many ticks with no call pass before the thread sleeps. Waking it takes as long as a short call."""

Sample = Callable[[], float]
"""A function that samples one call, and returns how long the call has run. It never raises."""


class _Sampler:
    def __init__(self) -> None:
        self.calls: set[Sample] = set()
        self.awake = threading.Event()
        self.unstarted = threading.Lock()

    def run(self) -> None:
        # A varying pause cannot keep in step with a loop of the app's, which would hide some of its lines.
        vary = random.Random().uniform
        (shortest_s, longest_s), idle_ticks = _PAUSE_S, 0
        pause_s, tick_cpu_s, cpu_s = shortest_s, 0.0, time.thread_time()
        while True:
            time.sleep(pause_s * vary(0.75, 1.25))
            ages_s = [sample() for sample in self.calls.copy()]
            earlier_cpu_s, cpu_s = cpu_s, time.thread_time()
            tick_cpu_s += (cpu_s - earlier_cpu_s - tick_cpu_s) / 4
            pause_s = max(
                min(longest_s, max(shortest_s, tick_cpu_s / _CPU_SHARE)),
                min(_LONG_CALL_PAUSE_S, min(ages_s, default=0) / _ENOUGH_SAMPLES),
            )
            idle_ticks = 0 if ages_s else idle_ticks + 1
            if idle_ticks >= _IDLE_TICKS:
                self.awake.clear()
                if not self.calls:
                    self.awake.wait()
                self.awake.set()
                pause_s, idle_ticks = shortest_s, 0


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


def reset_after_fork() -> None:
    global _sampler
    _sampler = _Sampler()
