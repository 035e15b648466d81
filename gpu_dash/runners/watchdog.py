"""The one thread that checks every running call. It sleeps while there are none."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable

TICK_S = 0.01
DOZE_S = 0.05
"""The tick while no check is in a hurry. Each one takes the GIL, and perhaps a core, from a model."""
_LINGER_TICKS = 100
"""Waking it costs as much as a short call, so it stays up between calls that come close together."""

log = logging.getLogger("gpu_dash")

Check = Callable[[float], float | None]
"""Is given the time, and may return how many seconds it can go unchecked."""


class _Watchdog:
    def __init__(self) -> None:
        self.checks: set[Check] = set()
        self.awake = threading.Event()
        self.unstarted = threading.Lock()

    def run(self) -> None:
        while True:
            idle_ticks = 0
            time.sleep(TICK_S)
            while idle_ticks < _LINGER_TICKS:
                checks = self.checks.copy()
                idle_ticks = 0 if checks else idle_ticks + 1
                rest_s = min(DOZE_S, min(map(_run, checks), default=0))
                if rest_s <= TICK_S or self._rest(checks, rest_s):
                    time.sleep(TICK_S)
            self._rest(set(), None)

    def _rest(self, known: set[Check], seconds: float | None) -> bool:
        """True if a new check has cut the rest short."""
        self.awake.clear()
        roused = not self.checks.copy() <= known or self.awake.wait(seconds)
        self.awake.set()
        return roused


def _run(check: Check) -> float:
    try:
        return check(time.monotonic()) or 0
    except Exception:
        log.exception("A check of a running call failed.")
        return 0


_watchdog = _Watchdog()


def watch(check: Check) -> None:
    """Call `check` with the time at every tick, until `unwatch`. It may run once more after that."""
    _watchdog.checks.add(check)
    if not _watchdog.awake.is_set():
        _watchdog.awake.set()
        if _watchdog.unstarted.acquire(blocking=False):
            threading.Thread(target=_watchdog.run, name="gpu-dash-watchdog", daemon=True).start()


def unwatch(check: Check) -> None:
    _watchdog.checks.discard(check)


def _forget_parent() -> None:
    global _watchdog
    _watchdog = _Watchdog()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
