"""A call's VRAM, from torch's caching allocator, and the cap that makes it refuse to go over.

The allocator's cap and peak counter belong to the whole process. A call that runs alone gets an exact
peak and a cap of its own. Calls that overlap share one cap, the sum of theirs.

The cap counts all that the allocator has reserved, and it cannot always hand its cache back: not a segment
that is partly used, nor a CUDA graph's. So the cap stands on top of the cache, where it refuses no call that
keeps to its limit. A call that goes over by way of cached blocks is caught by its peak.
"""

from __future__ import annotations

import os
import sys
import threading
from typing import Any, NamedTuple

from .base import MB

_SEGMENT_SLACK = 32 * MB
"""The cap counts whole segments, of up to 20 MB for a small tensor. The exact peak holds the true limit."""


def initialised_torch() -> Any:
    """torch, if CUDA is already running in this process. Asking does not start it."""
    cuda = _cuda()
    return sys.modules["torch"] if cuda is not None and cuda.is_initialized() else None


def _cuda() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if hasattr(cuda, "is_initialized") else None  # Another thread may be importing torch.


def free_cache() -> None:
    if (torch := initialised_torch()) is not None:
        torch.cuda.empty_cache()


def index_of(device: str) -> int:
    return int(device.partition(":")[2])


def first_allocation(device: str) -> str | None:
    """Why torch cannot allocate there, if it cannot. Without torch there is nothing to try."""
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "empty") and _cuda() is not None:
        try:
            torch.empty(1, device=device)
        except Exception as error:  # No room for a context, a card in exclusive mode, or one that has failed.
            return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return None


def allocated_mb(index: int) -> float:
    return _usage(index).allocated / MB


def in_calls_mb(index: int) -> float:
    """What the calls that run in this process hold between them."""
    meters = _ledgers[index].meters.copy() if index in _ledgers else []
    return max(0, allocated_mb(index) - meters[0].before_mb) if meters else 0


def calls_on(device: str) -> int:
    return sum(len(ledger.meters) for index, ledger in _ledgers.copy().items() if device == f"cuda:{index}")


def set_budget(budget_mb: float | None) -> None:
    """On the devices that have had a call. Another gets it with its first."""
    for ledger in _ledgers.copy().values():
        with ledger.lock:
            ledger.budget = None if budget_mb is None else int(budget_mb * MB)
            if initialised_torch():
                ledger.apply_cap()


def cached_mb(index: int) -> float:
    """VRAM that this process holds but could use again."""
    usage = _usage(index)
    return (usage.reserved - usage.allocated) / MB


def held_mb(index: int) -> float:
    """VRAM that torch holds in this process, in use or cached."""
    return _usage(index).reserved / MB


class _Usage(NamedTuple):
    allocated: int = 0
    peak: int = 0
    reserved: int = 0


def _usage(index: int) -> _Usage:
    torch = initialised_torch()
    stats = torch and torch.cuda.memory_stats_as_nested_dict(index)
    if not stats:
        return _Usage()
    allocated = stats["allocated_bytes"]["all"]
    return _Usage(allocated["current"], allocated["peak"], stats["reserved_bytes"]["all"]["current"])


class _Ledger:
    """The calls on one device, and the cap that they have set."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.lock = threading.Lock()
        self.meters: list[CudaMeter] = []
        self.base = 0
        self.allowed: int | None = None
        """The sum of the calls' caps, on top of `base`."""
        self.budget: int | None = None
        """The process's, which stays in force between calls."""
        self._own_fraction = 1.0
        self._is_capped = False

    def apply_cap(self) -> None:
        cuda = _cuda()
        caps = [meter.cap for meter in self.meters if meter.cap is not None]
        self.allowed = (
            self.base + sum(caps) + _SEGMENT_SLACK if caps and len(caps) == len(self.meters) else None
        )
        bounds = [bound for bound in (self.allowed, self.budget) if bound is not None]
        if not bounds:
            if self._is_capped:
                self._set_fraction(self._own_fraction)
                self._is_capped = False
            return
        if not self._is_capped and hasattr(cuda, "get_per_process_memory_fraction"):
            # With no cap, the cudaMallocAsync backend gives far more than 1.
            self._own_fraction = min(1.0, float(cuda.get_per_process_memory_fraction(self.index)))
        total = cuda.get_device_properties(self.index).total_memory
        self._is_capped = True
        self._set_fraction(min(self._own_fraction, min(bounds) / total))

    def _set_fraction(self, fraction: float) -> None:
        with _cuda().device(self.index):  # Or torch leaves this thread on that device.
            _cuda().set_per_process_memory_fraction(fraction, self.index)

    def is_nearest_bound(self, bound: int | None) -> bool:
        if bound is None:
            return False
        free, total = _cuda().mem_get_info(self.index)
        others = free + _usage(self.index).reserved, self._own_fraction * total, self.budget or bound
        return bool(bound <= min(others))


_ledgers: dict[int, _Ledger] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ledgers.clear)


class CudaMeter:
    def __init__(
        self, index: int, limit_mb: float | None, budget_mb: float | None = None, isolated: bool = False
    ) -> None:
        """Setting a cap starts CUDA. Unless this is an `isolated` worker, that is left to the app."""
        self.cap = None if limit_mb is None else int(limit_mb * MB)
        self.used_mb: float | None = None
        self.peak_mb: float | None = None
        self.total_mb: float | None = None
        self._ledger = ledger = _ledgers.setdefault(index, _Ledger(index))
        with ledger.lock:
            usage = _usage(index)
            self._before = usage.allocated
            self.before_mb = usage.allocated / MB
            self.loaded_mb: float | None = self.before_mb
            self.shared = bool(ledger.meters)
            for other in ledger.meters:
                other._read(usage)
                other.shared, other.used_mb = True, None
            ledger.base = min(ledger.base, usage.reserved) if self.shared else usage.reserved
            if not self.shared and initialised_torch():
                _cuda().reset_peak_memory_stats(index)
            ledger.budget = None if budget_mb is None else int(budget_mb * MB)
            ledger.meters.append(self)
            try:
                if initialised_torch() or (isolated and _cuda() is not None):
                    ledger.apply_cap()
            except BaseException:
                ledger.meters.remove(self)
                raise

    def sample(self) -> None:
        ledger = self._ledger
        if not initialised_torch():
            return
        with ledger.lock:
            if self.total_mb is None:  # Only now, if the function started CUDA itself.
                self.total_mb = _cuda().get_device_properties(ledger.index).total_memory / MB
                ledger.apply_cap()
            self._read(_usage(ledger.index))

    def _read(self, usage: _Usage) -> None:
        if not self.shared and initialised_torch():
            self.used_mb = max(0, usage.allocated - self._before) / MB
            self.peak_mb = max(self.peak_mb or 0, (usage.peak - self._before) / MB)

    def refused(self, error: BaseException) -> bool:
        with self._ledger.lock:
            return self._ledger.is_nearest_bound(self._ledger.allowed)

    def met_budget(self) -> bool:
        """Whether an out-of-memory error that is not from the call's cap is from the process's."""
        with self._ledger.lock:
            return self._ledger.is_nearest_bound(self._ledger.budget)

    def close(self) -> None:
        ledger = self._ledger
        with ledger.lock:
            ledger.meters.remove(self)
            if not initialised_torch():
                return
            if ledger.meters:
                # The call may have left up to its cap behind, which must not count against the others.
                held = _usage(ledger.index).reserved
                ledger.base = held if self.cap is None else min(held, ledger.base + self.cap)
            ledger.apply_cap()
