"""Measures and caps each call's VRAM, using torch's caching allocator.

The allocator has one cap and one peak counter per GPU for the whole process. So only a call that runs alone
gets an exact peak, and a cap above which its allocations fail. While calls overlap, that cap is removed,
because it would fail whichever call allocated last. Instead, memory snapshots show which blocks each call
owns.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Mapping

from ..compat import torch_internals
from . import allocator, block_owners
from .allocator import Usage, initialised_torch
from .allocator_cache import Cache
from .allocator_cap import Cap
from .base import MB
from .block_owners import Block, Tag

ALLOWANCE_MB = 64
"""How far a call may go over its VRAM limit.

The allocator rounds up to whole segments, and cuBLAS allocates a workspace on a thread's first call. This
overhead should not fail a call that would stay within its limit on a warm (reused) worker.
"""

_INTERVAL_FACTOR = 10
"""The pause between memory snapshots, as a multiple of the time that the last snapshot took.

A snapshot holds the GIL, so frequent snapshots would slow down every thread.
"""
_URGENT_INTERVAL_FACTOR = 1
"""Replaces `_INTERVAL_FACTOR` while a call may be over its memory limit."""

log = logging.getLogger("gpu_dash")


def allocated_by_calls_mb(index: int) -> float:
    """Return the total VRAM that this process's running calls have allocated on the GPU."""
    meters = _trackers[index].meters.copy() if index in _trackers else []
    return max(0, read_usage(index).allocated / MB - meters[0].before_mb) if meters else 0


def count_calls(device: str) -> int:
    """Return how many calls are running on the GPU in this process."""
    return sum(
        len(tracker.meters) for index, tracker in _trackers.copy().items() if device == f"cuda:{index}"
    )


def set_budget(budget_mb: float | None) -> None:
    """Apply `max_memory_gb` to each GPU that has run a call. Other GPUs get it at their first call."""
    for tracker in _trackers.copy().values():
        with tracker.lock:
            tracker.cap.budget = _to_bytes(budget_mb)
            if initialised_torch():
                tracker.cap.apply()


def _to_bytes(megabytes: float | None) -> int | None:
    return None if megabytes is None else int(megabytes * MB)


def read_usage(index: int) -> Usage:
    """Return the allocator's counters, minus the placeholder tensors that fill gaps in its cache."""
    usage = allocator.usage(index)
    if (tracker := _trackers.get(index)) is not None and (filled := tracker.cache.placeholder_bytes):
        return usage._replace(allocated=usage.allocated - filled, peak=usage.peak - filled)
    return usage


class _CallTracker:
    """Tracks the calls that are running on one GPU.

    CUDA must be initialised before its methods are called. The caller must hold `lock`, except when it calls
    `on_cuda_start`, which takes the lock itself.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self.lock = threading.Lock()
        self.meters: list[CudaMeter] = []
        self.cap = Cap(index)
        self.cache = Cache(index)
        self.is_waiting_for_cuda = False
        self._is_recording = self._has_warned = False
        self._snapshot_usage = Usage()
        self._snapshot_at = self._snapshot_s = 0.0

    def set_up_new_calls(self) -> None:
        """Cap a new call that runs alone. If calls overlap, remove the cap and start taking snapshots."""
        new = [meter for meter in self.meters if meter.total_mb is None]
        for meter in new:
            meter.total_mb = allocator.torch_cuda().get_device_properties(self.index).total_memory / MB
        if new and not new[0].shared:
            new[0]._begin_alone()
        elif new:
            self.cap.call_cap = None
            self.cache.free_placeholders()
            self.cap.apply()
            if any(meter._older_blocks is None for meter in self.meters):
                self._take_snapshot(read_usage(self.index))

    def sample_overlapping(self, at_once: bool) -> None:
        """Update the memory use of overlapping calls.

        If the last snapshot is recent, the update is skipped, unless `at_once` is true.
        """
        usage = read_usage(self.index)
        if usage.block_changes != self._snapshot_usage.block_changes:
            growth_mb = max(0, usage.allocated - self._snapshot_usage.allocated) / MB
            is_urgent = any(meter._is_over((meter.used_mb or 0) + growth_mb) for meter in self.meters)
            interval_s = self._snapshot_s * (_URGENT_INTERVAL_FACTOR if is_urgent else _INTERVAL_FACTOR)
            if at_once or time.monotonic() >= self._snapshot_at + interval_s:
                self._take_snapshot(usage)
        else:
            for meter in self.meters:
                meter._count_reading()

    def clear(self) -> None:
        """Clean up after the last call: remove its cap, free the placeholders and stop recording stacks."""
        self.cap.call_cap = None
        self.cache.free_placeholders()
        if self._is_recording:
            self._is_recording = False
            block_owners.recording.stop(self.index)
        self.cap.apply()

    def on_cuda_start(self) -> None:
        """Cap a call that initialises CUDA itself, before its first allocation.

        Errors are ignored, because an error here would make CUDA's initialisation fail.
        """
        with self.lock, contextlib.suppress(Exception):
            self.set_up_new_calls()

    def _take_snapshot(self, usage: Usage) -> None:
        began_s = time.thread_time()
        try:
            if not self._is_recording:
                block_owners.recording.start(self.index)
                self._is_recording = True
            blocks = block_owners.blocks_by_tag(
                self.index, {tag for meter in self.meters for tag in meter._tags}
            )
        except Exception as error:  # The cudaMallocAsync backend has no snapshots.
            if not self._has_warned:
                self._has_warned = True
                log.warning("Calls that overlap on cuda:%d have no memory limits: %s", self.index, error)
            blocks = None
        for meter in self.meters:
            meter._read_blocks(blocks)
        self._snapshot_usage, self._snapshot_at = usage, time.monotonic()
        self._snapshot_s = time.thread_time() - began_s


_trackers: dict[int, _CallTracker] = {}


def reset_after_fork() -> None:
    _trackers.clear()


class CudaMeter:
    """Measures one call's VRAM, and caps it while the call runs alone.

    While calls overlap, the call's allocations are recognised by their Python stacks. Each `Tag` in `tags`
    describes a stack frame to look for. The first tag matches a frame that only this call has. If the call is
    a `with` block, a second tag matches that block's source lines.
    """

    def __init__(
        self,
        index: int,
        tags: tuple[Tag, ...],
        limit_mb: float | None,
        budget_mb: float | None = None,
        isolated: bool = False,
    ) -> None:
        """Start measuring the call's VRAM, and limit it to `limit_mb`.

        Setting a limit initialises CUDA. That is fine in an `isolated` call's own worker process, so the
        limit is set now. In the app's process, it is set only after the app has initialised CUDA.
        """
        self.used_mb: float | None = None
        self.peak_mb: float | None = None
        self.total_mb: float | None = None
        self.readings_over = 0
        """How many readings in a row were over the call's memory limit."""
        self._tags = tags
        self._workspace_mb = 0.0
        self._limit_mb = limit_mb
        self._start_usage = Usage()
        self._has_hit_cap = self._shares_its_tag = False
        if isolated and (limit_mb or budget_mb) and (cuda := allocator.torch_cuda()) is not None:
            cuda.init()
        self._tracker = tracker = _trackers.get(index) or _trackers.setdefault(index, _CallTracker(index))
        with tracker.lock:
            usage = read_usage(index)
            self._before_bytes = usage.allocated
            self.before_mb = usage.allocated / MB
            self.loaded_mb: float | None = self.before_mb
            self.shared = bool(tracker.meters)
            self._began_alone = not self.shared
            self._older_blocks: set[Block] | None = set() if self.shared and len(tags) == 1 else None
            """The memory blocks allocated before the call's first snapshot.

            They may belong to other code, and could be mistaken for this call's blocks.
            """
            if self._older_blocks is not None:
                self.used_mb = self.peak_mb = 0.0
            for other in tracker.meters:
                other._overlap_with(self, usage)
            if not self.shared and initialised_torch():
                allocator.torch_cuda().reset_peak_memory_stats(index)
            tracker.cap.budget = _to_bytes(budget_mb)
            tracker.meters.append(self)
        try:
            self._set_up()
        except BaseException:
            with contextlib.suppress(Exception):
                self.close()
            raise

    @property
    def is_capped(self) -> bool:
        """Whether the allocator itself fails any allocation that would take this call over its limit."""
        return self._tracker.cap.call_cap is not None

    @property
    def may_be_over_by_a_workspace(self) -> bool:
        """Whether a convolution's temporary workspace may be all that puts the call over its limit."""
        return not self.shared or not self._is_over((self.used_mb or 0) - self._workspace_mb)

    def sample(self, at_once: bool = False) -> None:
        tracker = self._tracker
        if not initialised_torch():
            return
        with tracker.lock:
            tracker.set_up_new_calls()
            if not self.shared:
                self._read_alone(read_usage(tracker.index))
            elif at_once or self is tracker.meters[0]:  # One snapshot updates every call.
                tracker.sample_overlapping(at_once)

    def hit_cap(self, error: BaseException | None) -> bool:
        """Return whether the call's cap has made an allocation fail.

        `error` is the out-of-memory error that the call raised, if any.
        """
        with self._tracker.lock:
            return self._has_hit_cap or self._failed_at_cap(self._tracker.cap.call_cap, error)

    def hit_budget(self, error: BaseException | None) -> bool:
        """Return whether the `max_memory_gb` cap has made one of the call's allocations fail."""
        with self._tracker.lock:
            return self._failed_at_cap(self._tracker.cap.budget, error)

    def close(self) -> None:
        tracker = self._tracker
        with tracker.lock:
            tracker.meters.remove(self)
            if not tracker.meters and (self.is_capped or initialised_torch()):
                tracker.clear()

    def _set_up(self) -> None:
        """Set up this call now if CUDA is initialised, or else as soon as it is."""
        tracker = self._tracker
        if initialised_torch():
            with tracker.lock:
                tracker.set_up_new_calls()
        elif allocator.torch_cuda() is not None and not tracker.is_waiting_for_cuda:
            tracker.is_waiting_for_cuda = True
            torch_internals.call_when_cuda_starts(tracker.on_cuda_start)

    def _begin_alone(self) -> None:
        tracker = self._tracker
        limit = _to_bytes(self._limit_mb) if self._limit_mb and tracker.cap.raises_oom_error() else None
        if limit is not None:
            tracker.cache.make_unavailable(limit)
        self._start_usage = read_usage(tracker.index)
        tracker.cap.call_cap = None if limit is None else self._cap_bytes(self._start_usage)
        tracker.cap.apply()

    def _cap_bytes(self, usage: Usage) -> int:
        """Return the allocator cap, in bytes, that lets the call allocate up to its limit.

        The allocator counts the gaps between tensors toward the cap, but they are not the call's memory. So
        the cap is raised by the size of any new gaps.
        """
        start = self._start_usage
        base = start.reserved - (start.allocated - self._before_bytes) + max(0, usage.gaps - start.gaps)
        return base + int(((self._limit_mb or 0) + ALLOWANCE_MB) * MB)

    def _read_alone(self, usage: Usage) -> None:
        """Update the memory use from the allocator's counters, and raise the cap if the gaps have grown."""
        self.used_mb = max(0, usage.allocated - self._before_bytes) / MB
        self.peak_mb = max(self.peak_mb or 0, (usage.peak - self._before_bytes) / MB)
        self._count_reading()
        cap = self._tracker.cap
        if cap.call_cap is not None and (wanted := self._cap_bytes(usage)) > cap.call_cap:
            cap.call_cap = wanted
            cap.apply()

    def _read_blocks(self, blocks: Mapping[Tag | None, set[Block]] | None) -> None:
        """Update the memory use from a snapshot.

        `used_mb` becomes `None` if the call's blocks cannot be identified.
        """
        if blocks is None or self._shares_its_tag:
            self.used_mb = None
        else:
            tagged = set().union(*(blocks[tag] for tag in self._tags))
            self._workspace_mb = block_owners.largest_convolution_bytes(tagged) / MB
            # With `profile` off, no stacks are recorded while a call runs alone, so its blocks have no tag.
            # That amount is the size of the older blocks minus what was allocated before the call.
            older = tagged | blocks[None] if self._began_alone else tagged
            self._older_blocks = older = older if self._older_blocks is None else older & self._older_blocks
            grown = max(0, block_owners.total_bytes(older) - self._before_bytes) if self._began_alone else 0
            self.used_mb = (grown + block_owners.total_bytes(tagged - older)) / MB
            self.peak_mb = max(self.peak_mb or 0, self.used_mb)
        self._count_reading()

    def _overlap_with(self, new_meter: CudaMeter, usage: Usage) -> None:
        """Mark this call as overlapping a new call. If it ran alone so far, take a last exact reading."""
        if not self.shared and self.total_mb is not None:
            self._read_alone(usage)
            self._has_hit_cap = self._failed_at_cap(self._tracker.cap.call_cap, None)
        self.shared = True
        if not set(self._tags).isdisjoint(new_meter._tags):  # Both calls are in the same `with` block.
            self._shares_its_tag = new_meter._shares_its_tag = True

    def _count_reading(self) -> None:
        self.readings_over = self.readings_over + 1 if self._is_over(self.used_mb or 0) else 0

    def _is_over(self, used_mb: float) -> bool:
        return self._limit_mb is not None and used_mb > self._limit_mb + ALLOWANCE_MB

    def _failed_at_cap(self, bound: int | None, error: BaseException | None) -> bool:
        """Return whether an allocation failed because of the cap `bound`, rather than another limit."""
        if bound is None:
            return False
        # Native code can replace the out-of-memory error with another error, but the allocator's `oom_count`
        # still rises.
        was_counted = (
            not self.shared and read_usage(self._tracker.index).oom_count > self._start_usage.oom_count
        )
        return (error is not None or was_counted) and self._tracker.cap.is_tightest(bound)
