"""Decides when to look at who holds a call's VRAM, and says why a call ran out of it.

torch records the stack of each allocation while a call runs. Reading those stacks takes milliseconds, so it
is done only at a failure, as the call's memory rises, and after a call that seems to leak.
"""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

from ..compat import torch_internals
from ..core.failures import Failure
from ..core.profile import Frame, Vram
from ..devices import allocator, block_owners, cuda
from ..devices.base import MB
from ..devices.block_owners import Tag
from . import holders

LEAK_CALLS = 3
"""Memory counts as leaked if this many ended calls left it at one line. One call may have filled a cache."""
_LEAK_MB = 0.5
_RISE_FACTOR = 1.1
_TIME_SHARE = 0.01
_SPARE_S = 0.01
"""Beyond this many seconds, snapshots take at most `_TIME_SHARE` of the time, except at a failure."""
_SMALL_SHARE = 0.1
"""A leak, the gaps or a call's own memory is too small to blame if it is under this share of the whole."""


class Watched(NamedTuple):
    """What identifies a call's memory on a GPU, and its limit."""

    gpu: int
    tags: tuple[Tag, ...]
    limit_mb: float | None


class _Shortage(NamedTuple):
    """The state of the GPU when an allocation failed, or when the call was found over its limit."""

    vram: Vram
    allocated_mb: float
    capacity_mb: float = 0
    """The GPU's size, or the allocator's cap if it has one."""
    room_mb: float | None = None
    """The memory that the allocator could still have had from the GPU, under any cap."""


current: ContextVar[VramProfiler | None] = ContextVar("gpu_dash_vram_profiler", default=None)
"""The profiler that hears of an allocation that fails in this `contextvars` context."""

_running: dict[str, VramProfiler] = {}
"""The profilers of this process's calls, by the name of each call's `Tag`."""
_paid_until = -math.inf
"""The monotonic time at which the snapshots so far are within `_TIME_SHARE`."""


class VramProfiler:
    def __init__(
        self, call: Watched, age_s: Callable[[], float], default_line: Callable[[], Frame | None]
    ) -> None:
        self._call, self._age_s, self._default_line = call, age_s, default_line
        self._is_recording = False
        self._seen_mb = 0.0
        self._shortage: _Shortage | None = None
        _running[call.tags[0].name] = self
        current.set(self)
        self._start_recording()

    def on_reading(self, used_mb: float, is_over_limit: bool) -> Vram | None:
        """Return the holders, if the call's memory has risen and there is time to look."""
        self._start_recording()
        if is_over_limit:
            if self._shortage is None or used_mb > _RISE_FACTOR * self._shortage.vram.used_mb:
                self._shortage = self._read_shortage()
            return None
        found = self._read_if_affordable() if used_mb > _RISE_FACTOR * self._seen_mb + 1 else None
        if found is None or found.used_mb <= self._seen_mb:  # It may have been freed since the reading.
            return None
        self._seen_mb = found.used_mb
        return found

    def is_to_blame(self, failure: Failure) -> bool:
        """Return whether a failure comes from a shortage of VRAM, even if the app raised another error."""
        if failure.outcome == "out_of_memory":
            return failure.error_type != "MemoryError" and "CPUAllocator" not in failure.message
        if failure.outcome == "error" and self._shortage is not None:
            return failure.error_type == "mark_failed" or "OutOfMemoryError" in (failure.chained_error or "")
        return failure.outcome == "memory_limit"

    def at_failure(self, is_own_limit: bool) -> tuple[Vram | None, str | None]:
        """Return the holders when the call ran short of memory, and the slug of the cause, if it is known."""
        if (shortage := self._shortage or self._read_shortage()) is None:
            return None, None
        return shortage.vram, _cause_of(shortage, self._call.limit_mb if is_own_limit else None)

    def end(self, kept_mb: float | None) -> Vram | None:
        """Stop recording. Return the holders, if the call seems to leak and they have not been read."""
        name = self._call.tags[0].name
        try:
            return self._read_if_affordable() if (kept_mb or 0) >= _LEAK_MB and not self._seen_mb else None
        finally:
            _running.pop(name, None)
            if current.get() is self:
                current.set(None)
            if self._is_recording:
                block_owners.recording.stop(name)

    def _start_recording(self) -> None:
        if self._is_recording or self._call.tags[0].name not in _running:
            return
        if allocator.initialised_torch():
            self._record()
        elif allocator.torch_cuda() is not None:
            _record_when_cuda_starts()

    def _record(self) -> None:
        self._is_recording = True
        with contextlib.suppress(RuntimeError):  # The cudaMallocAsync backend records no stacks.
            _observe_failed_allocations()
            block_owners.recording.start(self._call.tags[0].name)

    def _read_if_affordable(self) -> Vram | None:
        global _paid_until
        now = time.monotonic()
        # The app's own recording may have C++ stacks, which take seconds to read.
        if _paid_until - now > _SPARE_S / _TIME_SHARE or not block_owners.recording.is_ours:
            return None
        began_s = time.thread_time()
        found = self._read(is_at_failure=False)
        _paid_until = max(_paid_until, now) + (time.thread_time() - began_s) / _TIME_SHARE
        return found

    def _read(self, is_at_failure: bool) -> Vram | None:
        if not self._is_recording:
            return None
        try:
            found = holders.read_holders(self._call.gpu, self._call.tags, _running, self._default_line())
        except RuntimeError:  # The backend has no snapshots, or CUDA has failed.
            return None
        own_mb = sum(holder.mb - holder.earlier_mb for holder in found)
        return Vram(round(self._age_s(), 3), is_at_failure, round(own_mb, 2), found)

    def _read_shortage(self) -> _Shortage | None:
        found = self._read(is_at_failure=True)
        return found and _Shortage(found, cuda.allocated_mb(self._call.gpu))

    def _on_failed_allocation(self, index: int, requested: int, allowed: int, free: int) -> None:
        if index != self._call.gpu or (shortage := self._read_shortage()) is None:
            return
        usage = allocator.usage(index)
        found = shortage.vram._replace(requested_mb=requested / MB, gaps_mb=round(usage.gaps / MB, 2))
        room = max(0, min(free, allowed - usage.reserved))
        self._shortage = _Shortage(found, shortage.allocated_mb, allowed / MB, room / MB)


def _cause_of(shortage: _Shortage, limit_mb: float | None) -> str | None:
    """Return the slug of a known error. `limit_mb` is the call's own limit, if that is what it ran into."""
    found = shortage.vram
    needed_mb = found.used_mb + (found.requested_mb or 0)
    if limit_mb is not None and (found.requested_mb is None or needed_mb > limit_mb):
        return "oversized_input"  # The limit is on top of what was loaded, so no leak counts toward it.
    if found.requested_mb is None or shortage.room_mb is None:
        return None
    missing_mb = found.requested_mb - shortage.room_mb - (found.gaps_mb or 0)
    if missing_mb <= 0:
        return (
            "fragmentation" if (found.gaps_mb or 0) > _SMALL_SHARE * found.requested_mb else "oversized_input"
        )
    leaked_mb = sum(holder.earlier_mb for holder in found.holders if holder.earlier_calls >= LEAK_CALLS)
    if leaked_mb >= max(missing_mb, _SMALL_SHARE * shortage.allocated_mb):
        return "memory_leak"
    is_small = limit_mb is None and needed_mb < _SMALL_SHARE * shortage.capacity_mb
    return "gpu_full" if is_small else "oversized_input"


@functools.cache
def _record_when_cuda_starts() -> None:
    def record() -> None:
        for profiler in _running.copy().values():
            with contextlib.suppress(Exception):  # An error here would make CUDA's initialisation fail.
                profiler._record()

    torch_internals.call_when_cuda_starts(record)


@functools.cache
def _observe_failed_allocations() -> None:
    """Have torch tell us of a failed allocation, while the memory that led to it is still held."""

    def observe(index: int, requested: int, allowed: int, free: int) -> None:
        if (profiler := current.get()) is not None and profiler._call.tags[0].name in _running:
            with contextlib.suppress(Exception):
                profiler._on_failed_allocation(index, requested, allowed, free)

    torch_internals.observe_failed_allocations(observe)


def reset_after_fork() -> None:
    _running.clear()
    current.set(None)
