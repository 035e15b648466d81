"""Measures a call's RAM by sampling the whole process.

The system cannot tell which thread allocated a page. So an increase in RAM is added to a call's total only if
the call runs alone. A decrease is subtracted from every running call. The result can be too low, but that is
better than stopping a call for memory that another call allocated.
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
"""About the highest rate at which a process's RAM use can grow."""
_TRIM_ABOVE_MB = 8
_TRIM_TIME_FRACTION = 0.02
"""The largest fraction of time to spend in `host.trim`, unless the process's RAM has grown."""
_ADDRESS_SPACE_MARGIN_MB = 256 + 48 * (os.cpu_count() or 1)
"""Extra address space to allow in RLIMIT_DATA.

Thread stacks and BLAS buffers reserve much more address space than they use, and all of it counts toward that
limit.
"""


class _CallTracker:
    """Tracks the calls that are running on the CPU in this process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.meters: list[RamMeter] = []
        self.last_mb = 0.0
        self.trim_at = 0.0
        """The monotonic time after which the next call runs `host.trim` before it starts."""
        self._trimmed_mb = 0.0
        self._last_trim_s = 0.0

    def trim_if_due(self) -> None:
        """Release the pages that were freed between calls.

        If malloc kept those pages, the next call could reuse them, and they would not count as its memory.
        """
        if self.meters:
            return
        if time.monotonic() >= self.trim_at or host.process_mb() > self._trimmed_mb + _TRIM_ABOVE_MB:
            began = time.thread_time()
            host.trim()
            took_s = time.thread_time() - began
            # A trim that frees a lot is slow, but the next trim is fast again. So compute the interval from
            # the faster of the last two trims.
            self.trim_at = time.monotonic() + min(took_s, self._last_trim_s) / _TRIM_TIME_FRACTION
            self._trimmed_mb, self._last_trim_s = host.process_mb(), took_s

    def update(self) -> None:
        """Read the process's RAM, and update each running call's `used_mb` by how much it changed."""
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

    @property
    def is_capped(self) -> bool:
        """Whether this meter has set RLIMIT_DATA. Any out-of-memory error then counts as over the limit."""
        return self._previous_rlimit is not None

    def close(self) -> None:
        if self._previous_rlimit is not None:
            resource.setrlimit(resource.RLIMIT_DATA, self._previous_rlimit)
        if (self.used_mb or 0) > _TRIM_ABOVE_MB:
            host.trim()
            # Trim again before the next call, because this call's result may be freed by then.
            self._tracker.trim_at = 0
        with self._tracker.lock:
            self._tracker.meters.remove(self)


def _set_data_rlimit(limit_mb: float) -> tuple[int, int] | None:
    """Set RLIMIT_DATA so that allocations far over `limit_mb` fail.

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
