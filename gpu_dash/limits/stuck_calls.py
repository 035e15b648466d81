"""Decides when to give up on a call that was stopped, and whose threads have still not ended."""

from __future__ import annotations

from collections.abc import Iterable

from .interrupt import Interrupter

_WAITING_S = 3.0
"""A stopped call that uses no CPU for this many seconds is stuck, and its slot can go to another call."""
COMPUTING_S = 120.0
"""A stopped call that still uses the CPU keeps its slot for this many seconds. GPU waits use the CPU."""
_WAITING_SHARE = 0.05
"""A stopped call counts as using no CPU while it uses less than this fraction of one CPU core."""


class StuckTimer:
    def __init__(self, stopped_at: float) -> None:
        self._stopped_at = self._quiet_since = stopped_at
        self._cpu_s: float | None = None

    def is_stuck(self, threads: Iterable[Interrupter], now: float) -> bool:
        """Return whether the stopped call, which runs on these threads, now counts as stuck."""
        times = [thread.cpu_s() for thread in threads]
        cpu_s = None if None in times else sum(filter(None, times))
        if cpu_s is None or self._cpu_s is None or abs(cpu_s - self._cpu_s) > _WAITING_SHARE * _WAITING_S:
            self._cpu_s, self._quiet_since = cpu_s, now
        return now >= min(self._quiet_since + _WAITING_S, self._stopped_at + COMPUTING_S)
