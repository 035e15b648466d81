"""The clock that decides which history has expired. It ignores a jump ahead of the system clock.

A wrong clock looks the same as a long pause of the app. After either, this clock's time is the time of the
newest stored row plus the app's uptime. At the app's next start, the system clock is trusted again if it
agrees with the rows written in this run.

This clock needs the real uptime, so it does not use `core.clock`, which tests move forward.
"""

from __future__ import annotations

import functools
import logging
import time
from pathlib import Path

from ..core.clock import DAY_S

_TRUSTED_GAP_S = 2 * DAY_S
"""The system clock is trusted while it is at most this far ahead of the newest history."""

log = logging.getLogger("gpu_dash")


class RetentionClock:
    """Follows the system clock for as long as the history and the process's uptime agree with it."""

    def __init__(self) -> None:
        self.started_at = time.time()
        self._started_monotonic = time.monotonic()
        self._newest_earlier: float | None = None
        self._doubted_since: float | None = None

    def note_earlier(self, at: float | None) -> None:
        """Note the time of a row that was written before this process started."""
        if at is not None:
            self._newest_earlier = max(at, self._newest_earlier or at)

    def now(self, retention_s: float) -> float:
        """Return the system time if it is trusted, or else the latest time that has certainly passed."""
        system, uptime_s = time.time(), time.monotonic() - self._started_monotonic
        start, earlier = self.started_at, self._newest_earlier
        if earlier is not None and start - earlier > _TRUSTED_GAP_S:
            start = earlier
        gap_s = system - (start + uptime_s)
        if gap_s <= _TRUSTED_GAP_S:
            self._doubted_since = None
            return system
        if (doubted_since := self._doubted_since) is None:
            doubted_since = self._doubted_since = uptime_s
            log.log(
                logging.WARNING if gap_s > retention_s else logging.INFO,
                "The clock is %.0f days ahead of the newest history, so it may be wrong. Those days do not "
                "count towards retention_days until the next start. If the clock is wrong, set it first.",
                gap_s / DAY_S,
            )
        if uptime_s - doubted_since > retention_s:  # All rows from before the gap have expired either way.
            self.started_at = self._newest_earlier = system - uptime_s
        return start + uptime_s


@functools.cache
def clock_for(store_path: Path) -> RetentionClock:
    """Return this process's clock for a store.

    The clock is cached, so that a second manager or a forked child does not count as a new start of the app.
    """
    return RetentionClock()
