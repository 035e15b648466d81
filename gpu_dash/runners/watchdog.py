"""The one thread that checks every running call. It sleeps while there are none."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable

TICK_S = 0.01
_LINGER_TICKS = 100
"""Waking it costs as much as a short call, so it stays up between calls that come close together."""

log = logging.getLogger("gpu_dash")

Check = Callable[[float], None]


class _Watchdog:
    def __init__(self) -> None:
        self.checks: set[Check] = set()
        self.awake = threading.Event()
        self.unstarted = threading.Lock()

    def run(self) -> None:
        while True:
            idle_ticks = 0
            while idle_ticks < _LINGER_TICKS:
                time.sleep(TICK_S)
                idle_ticks = 0 if self._tick() else idle_ticks + 1
            self.awake.clear()
            if self.checks:
                self.awake.set()
            self.awake.wait()

    def _tick(self) -> bool:
        checks = self.checks.copy()
        for check in checks:
            try:
                check(time.monotonic())
            except Exception:
                log.exception("A check of a running call failed.")
        return bool(checks)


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
