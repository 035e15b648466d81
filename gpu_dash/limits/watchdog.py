"""The two threads that check every running call. They sleep while there are no calls.

One thread enforces deadlines and stops calls. The other thread measures memory use, which can be slow and
must not delay a deadline.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from ..core import clock
from ..profiling import sampler

TICK_S = 0.01
SLOW_TICK_S = 0.05
"""The longer interval between ticks, used while no check is urgent.

Each tick takes the GIL, and perhaps a CPU core, from the model, so fewer ticks slow the model less.
"""
_IDLE_TICKS = 100
"""How many ticks with no checks pass before the thread sleeps.

Waking the thread takes as long as a short call, so it does not sleep at once.
"""

log = logging.getLogger("gpu_dash")

Check = Callable[[float], float | None]
"""A function that takes the current time, and may return the seconds until it needs to run again."""


class _Watchdog:
    """One thread that runs a set of checks at every tick. It starts with the first `watch`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.reset()

    def reset(self) -> None:
        self.checks: set[Check] = set()
        self.awake = threading.Event()
        self.unstarted = threading.Lock()

    def watch(self, check: Check) -> None:
        """Call `check` with the time at every tick, until `unwatch`. It may run once more after that."""
        self.checks.add(check)
        if not self.awake.is_set():
            self.awake.set()
            if self.unstarted.acquire(blocking=False):
                threading.Thread(target=self.run, name=self._name, daemon=True).start()

    def unwatch(self, check: Check) -> None:
        self.checks.discard(check)

    def run(self) -> None:
        while True:
            idle_ticks = 0
            time.sleep(TICK_S)
            while idle_ticks < _IDLE_TICKS:
                sampler.catch_up()
                checks = self.checks.copy()
                idle_ticks = 0 if checks else idle_ticks + 1
                sleep_s = min(SLOW_TICK_S, min(map(_run, checks), default=0))
                if sleep_s <= TICK_S or self._sleep(checks, sleep_s):
                    time.sleep(TICK_S)
            self._sleep(set(), None)

    def _sleep(self, known: set[Check], seconds: float | None) -> bool:
        """Sleep for `seconds`, or until a check that is not in `known` is added.

        Return whether such a check was added.
        """
        self.awake.clear()
        was_woken = not self.checks.copy() <= known or clock.wait(self.awake, seconds)
        sampler.catch_up()
        self.awake.set()
        return was_woken


def _run(check: Check) -> float:
    try:
        return check(clock.now()) or 0
    except Exception:
        log.exception("A check of a running call failed.")
        return 0


_deadlines, meters = _Watchdog("gpu-dash-watchdog"), _Watchdog("gpu-dash-meters")
watch, unwatch = _deadlines.watch, _deadlines.unwatch


def reset_after_fork() -> None:
    _deadlines.reset()
    meters.reset()
