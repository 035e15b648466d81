"""Measures a call's RAM by sampling the whole process.

The system cannot tell which thread allocated a page. So growth is charged only to a call that runs alone,
while freed memory is subtracted from every running call. The result is too low rather than too high, so no
call is stopped on a guess.
"""

from __future__ import annotations

import os
import sys
import threading
import time

from . import host
from .base import MB

if sys.platform != "win32":
    import resource

FASTEST_MB_PER_S = 4000
"""About the highest rate at which a process can touch new pages."""
_TRIM_ABOVE_MB = 8
_TRIM_TIME_FRACTION = 0.02
"""The fraction of the time that `host.trim` may take when there is no sign of freed pages."""
_ADDRESS_SPACE_MARGIN_MB = 256 + 48 * (os.cpu_count() or 1)
"""Extra room in RLIMIT_DATA. It counts address space that thread stacks and BLAS buffers barely use."""


class _CallTracker:
    """Tracks the calls that are running on the CPU in this process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.meters: list[RamMeter] = []
        self.last_mb = 0.0
        self.trim_at = 0.0
        """When the next trim before a call is due, on the monotonic clock."""
        self._trimmed_mb = 0.0
        self._last_trim_s = 0.0

    def trim_if_due(self) -> None:
        """Release the pages that were freed between calls.

        The next call could reuse them without being measured.
        """
        if self.meters:
            return
        if time.monotonic() >= self.trim_at or host.process_mb() > self._trimmed_mb + _TRIM_ABOVE_MB:
            began = time.thread_time()
            host.trim()
            took_s = time.thread_time() - began
            # A trim that frees a lot is slow only once, so the interval follows the faster of the last two.
            self.trim_at = time.monotonic() + min(took_s, self._last_trim_s) / _TRIM_TIME_FRACTION
            self._trimmed_mb, self._last_trim_s = host.process_mb(), took_s

    def update(self) -> None:
        """Read the process's RAM, and apply the change since the last reading to the running calls."""
        now_mb = host.process_mb()
        change, self.last_mb = now_mb - self.last_mb, now_mb
        alone = len(self.meters) == 1
        for meter in self.meters:
            if alone or (change < 0 and meter.used_mb is not None):
                meter.used_mb = max(0.0, (meter.used_mb or 0.0) + change)
                meter.peak_mb = max(meter.peak_mb or 0.0, meter.used_mb)


_tracker = _CallTracker()


def reset_after_fork() -> None:
    global _tracker
    _tracker = _CallTracker()


class RamMeter:
    """Measures one call's RAM. With `hard_limit_mb`, allocations far over that limit also fail."""

    loaded_mb: float | None = None
    total_mb: float | None = None

    def __init__(self, hard_limit_mb: float | None = None) -> None:
        _tracker.trim_if_due()
        self._previous_rlimit = None if hard_limit_mb is None else _set_data_rlimit(hard_limit_mb)
        self.used_mb: float | None = None
        self.peak_mb: float | None = None
        self.shared = False
        self._tracker = _tracker
        with self._tracker.lock:
            self._tracker.update()
            self.before_mb = self._tracker.last_mb
            self._tracker.meters.append(self)
            if len(self._tracker.meters) > 1:
                for meter in self._tracker.meters:
                    meter.shared = True

    def sample(self) -> None:
        with self._tracker.lock:
            self._tracker.update()

    def refused(self, error: BaseException) -> bool:
        """Return whether an out-of-memory error is blamed on the hard limit.

        It is whenever that limit was set.
        """
        return self._previous_rlimit is not None

    def close(self) -> None:
        if self._previous_rlimit is not None:
            resource.setrlimit(resource.RLIMIT_DATA, self._previous_rlimit)
        if (self.used_mb or 0) > _TRIM_ABOVE_MB:
            host.trim()
            self._tracker.trim_at = 0  # The call's result may be freed before the next call.
        with self._tracker.lock:
            self._tracker.meters.remove(self)


def _set_data_rlimit(limit_mb: float) -> tuple[int, int] | None:
    """Set RLIMIT_DATA so that allocations far over the limit fail.

    Return the previous limits, to restore later, or `None` if nothing was changed.
    """
    if (data_mb := host.data_mb()) is None:
        return None
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    bound = int((data_mb + 2 * limit_mb + _ADDRESS_SPACE_MARGIN_MB) * MB)
    if soft != resource.RLIM_INFINITY and soft <= bound:
        return None
    resource.setrlimit(resource.RLIMIT_DATA, (bound, hard))
    return soft, hard
