"""A call's RAM, from samples of the whole process.

Pages cannot be traced to a thread. So growth is charged only to a call that runs alone, while memory
that is freed is credited to all: the figure errs low, and no call is stopped on a guess.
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
"""About as fast as a process can touch new pages."""
_TRIM_ABOVE_MB = 8
_TRIM_SHARE = 0.02
"""The share of the time that may go on trimming when there is no sign of freed pages."""
_UNTOUCHED_MB = 256 + 48 * (os.cpu_count() or 1)
"""The kernel counts address space, which thread stacks and BLAS buffers take and barely touch."""


class _Ledger:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.meters: list[RamMeter] = []
        self.last_mb = 0.0
        self.trim_at = 0.0
        """When the next trim before a call is due, on the monotonic clock."""
        self._trimmed_mb = 0.0
        self._last_trim_s = 0.0

    def trim_if_due(self) -> None:
        """Give back the pages that were freed between calls, which the next call would reuse unseen."""
        if self.meters:
            return
        if time.monotonic() >= self.trim_at or host.process_mb() > self._trimmed_mb + _TRIM_ABOVE_MB:
            began = time.thread_time()
            host.trim()
            took_s = time.thread_time() - began
            # A trim that frees much is slow only once, so the quicker of the last two sets the pace.
            self.trim_at = time.monotonic() + min(took_s, self._last_trim_s) / _TRIM_SHARE
            self._trimmed_mb, self._last_trim_s = host.process_mb(), took_s

    def update(self) -> None:
        now_mb = host.process_mb()
        change, self.last_mb = now_mb - self.last_mb, now_mb
        alone = len(self.meters) == 1
        for meter in self.meters:
            if alone or (change < 0 and meter.used_mb is not None):
                meter.used_mb = max(0.0, (meter.used_mb or 0.0) + change)
                meter.peak_mb = max(meter.peak_mb or 0.0, meter.used_mb)


_ledger = _Ledger()


def reset_after_fork() -> None:
    global _ledger
    _ledger = _Ledger()


class RamMeter:
    loaded_mb: float | None = None
    total_mb: float | None = None

    def __init__(self, hard_limit_mb: float | None = None) -> None:
        _ledger.trim_if_due()
        self._outer_bound = None if hard_limit_mb is None else _bound_data(hard_limit_mb)
        self.used_mb: float | None = None
        self.peak_mb: float | None = None
        self.shared = False
        self._ledger = _ledger
        with self._ledger.lock:
            self._ledger.update()
            self.before_mb = self._ledger.last_mb
            self._ledger.meters.append(self)
            if len(self._ledger.meters) > 1:
                for meter in self._ledger.meters:
                    meter.shared = True

    def sample(self) -> None:
        with self._ledger.lock:
            self._ledger.update()

    def refused(self, error: BaseException) -> bool:
        return self._outer_bound is not None

    def close(self) -> None:
        if self._outer_bound is not None:
            resource.setrlimit(resource.RLIMIT_DATA, self._outer_bound)
        if (self.used_mb or 0) > _TRIM_ABOVE_MB:
            host.trim()
            self._ledger.trim_at = 0  # Its result may be freed before the next call.
        with self._ledger.lock:
            self._ledger.meters.remove(self)


def _bound_data(limit_mb: float) -> tuple[int, int] | None:
    """Have allocations far over the limit fail. Returns the bound to restore, if one was set."""
    if (data_mb := host.data_mb()) is None:
        return None
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    bound = int((data_mb + 2 * limit_mb + _UNTOUCHED_MB) * MB)
    if soft != resource.RLIM_INFINITY and soft <= bound:
        return None
    resource.setrlimit(resource.RLIMIT_DATA, (bound, hard))
    return soft, hard
