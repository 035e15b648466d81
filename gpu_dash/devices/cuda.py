"""Each call's VRAM, from torch's caching allocator.

The allocator's cap and peak counter belong to the whole process. So a call that runs alone gets an exact
peak, and a cap at which the allocator refuses. While calls overlap that cap is lifted, since it would refuse
whichever call asked last. Each call's own blocks are then sampled.
"""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

from ..compat import torch_internals
from . import allocator, block_owners
from .allocator import Usage
from .allocator import initialised_torch as initialised_torch
from .allocator_cache import Cache
from .allocator_cap import Cap
from .base import MB
from .block_owners import Block, Tag

ALLOWANCE_MB = 64
"""What a call may hold over its limit. The allocator rounds up to segments, and cuBLAS takes a workspace on
a thread's first call, which must not fail a call that passes on a warm worker."""

_REST_FACTOR = 10
"""A snapshot holds the GIL, so the next one waits this many times as long as the last one took."""
_URGENT_REST_FACTOR = 1

log = logging.getLogger("gpu_dash")


def free_cache() -> None:
    if (torch := initialised_torch()) is not None:
        torch.cuda.empty_cache()


def index_of(device: str) -> int:
    return int(device.partition(":")[2])


def first_allocation(device: str) -> str | None:
    """Why torch cannot allocate there, if it cannot. Without torch there is nothing to try."""
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "empty") and allocator.torch_cuda() is not None:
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
    """Apply the budget to each device that has had a call. The others get it at their first call."""
    for ledger in _ledgers.copy().values():
        with ledger.lock:
            ledger.cap.budget = _bytes(budget_mb)
            if initialised_torch():
                ledger.cap.apply()


def cached_mb(index: int) -> float:
    """VRAM that this process holds but could use again."""
    usage = _usage(index)
    return (usage.reserved - usage.allocated) / MB


def held_mb(index: int) -> float:
    """VRAM that torch holds in this process, in use or cached."""
    return _usage(index).reserved / MB


def _bytes(megabytes: float | None) -> int | None:
    return None if megabytes is None else int(megabytes * MB)


def _usage(index: int) -> Usage:
    """The allocator's counters, without our placeholders."""
    usage = allocator.usage(index)
    if (ledger := _ledgers.get(index)) is not None and (filled := ledger.cache.filled):
        return usage._replace(allocated=usage.allocated - filled, peak=usage.peak - filled)
    return usage


class _Ledger:
    """The calls on one device. Its methods need its lock, and CUDA running."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.lock = threading.Lock()
        self.meters: list[CudaMeter] = []
        self.cap = Cap(index)
        self.cache = Cache(index)
        self.is_waiting_for_cuda = False
        self._is_recording = self._has_warned = False
        self._sampled = Usage()
        self._sampled_at = self._sample_s = 0.0

    def arrange(self) -> None:
        """Cap a new call that runs alone, or begin to tell it apart from the others."""
        new = [meter for meter in self.meters if meter.total_mb is None]
        for meter in new:
            meter.total_mb = allocator.torch_cuda().get_device_properties(self.index).total_memory / MB
        if new and not new[0].shared:
            new[0]._begin_alone()
        elif new:
            self.cap.of_call = None
            self.cache.give_back()
            self.cap.apply()
            if any(meter._older is None for meter in self.meters):
                self._take_snapshot(_usage(self.index))

    def sample_each(self, at_once: bool) -> None:
        """Update the figures of calls that overlap, unless the last snapshot is too recent."""
        usage = _usage(self.index)
        if usage.changes != self._sampled.changes:
            growth_mb = max(0, usage.allocated - self._sampled.allocated) / MB
            is_urgent = any(meter._is_over((meter.used_mb or 0) + growth_mb) for meter in self.meters)
            rest_s = self._sample_s * (_URGENT_REST_FACTOR if is_urgent else _REST_FACTOR)
            if at_once or time.monotonic() >= self._sampled_at + rest_s:
                self._take_snapshot(usage)
        else:
            for meter in self.meters:
                meter._count_reading()

    def clear(self) -> None:
        """Undo all that the calls needed, as the last one has ended."""
        self.cap.of_call = None
        self.cache.give_back()
        if self._is_recording:
            self._is_recording = False
            block_owners.recording.stop(self.index)
        self.cap.apply()

    def on_cuda_start(self) -> None:
        """Cap a call that starts CUDA itself, before its first allocation. An error would stop CUDA."""
        with self.lock, contextlib.suppress(Exception):
            self.arrange()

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
        self._sampled, self._sampled_at = usage, time.monotonic()
        self._sample_s = time.thread_time() - began_s


_ledgers: dict[int, _Ledger] = {}


def reset_after_fork() -> None:
    _ledgers.clear()


class CudaMeter:
    """One call's VRAM. The first tag is the call's alone. A `with` block has a second, for its lines."""

    def __init__(
        self,
        index: int,
        tags: tuple[Tag, ...],
        limit_mb: float | None,
        budget_mb: float | None = None,
        isolated: bool = False,
    ) -> None:
        """Setting a cap starts CUDA. Unless this is an `isolated` worker, that is left to the app."""
        self.used_mb: float | None = None
        self.peak_mb: float | None = None
        self.total_mb: float | None = None
        self.readings_over = 0
        """How many readings in a row were over the limit."""
        self._tags = tags
        self._workspace_mb = 0.0
        self._limit_mb = limit_mb
        self._start = Usage()
        self._was_refused = self._shares_its_tag = False
        if isolated and (limit_mb or budget_mb) and (cuda := allocator.torch_cuda()) is not None:
            cuda.init()
        self._ledger = ledger = _ledgers.get(index) or _ledgers.setdefault(index, _Ledger(index))
        with ledger.lock:
            usage = _usage(index)
            self._before = usage.allocated
            self.before_mb = usage.allocated / MB
            self.loaded_mb: float | None = self.before_mb
            self.shared = bool(ledger.meters)
            self._began_alone = not self.shared
            self._older: set[Block] | None = set() if self.shared and len(tags) == 1 else None
            """The blocks that were there before the call's first snapshot, and may pass for the call's."""
            if self._older is not None:
                self.used_mb = self.peak_mb = 0.0
            for other in ledger.meters:
                other._share_with(self, usage)
            if not self.shared and initialised_torch():
                allocator.torch_cuda().reset_peak_memory_stats(index)
            ledger.cap.budget = _bytes(budget_mb)
            ledger.meters.append(self)
        try:
            self._arrange()
        except BaseException:
            with contextlib.suppress(Exception):
                self.close()
            raise

    @property
    def is_capped(self) -> bool:
        """Whether the allocator itself refuses what would take this call over its limit."""
        return self._ledger.cap.of_call is not None

    @property
    def may_be_over_by_a_workspace(self) -> bool:
        """Whether the call could be within its limit without the largest block that a convolution took."""
        return not self.shared or not self._is_over((self.used_mb or 0) - self._workspace_mb)

    def sample(self, at_once: bool = False) -> None:
        ledger = self._ledger
        if not initialised_torch():
            return
        with ledger.lock:
            ledger.arrange()
            if not self.shared:
                self._read_alone(_usage(ledger.index))
            elif at_once or self is ledger.meters[0]:  # One reading serves them all.
                ledger.sample_each(at_once)

    def refused(self, error: BaseException | None) -> bool:
        """Whether our cap has refused the call an allocation. `error` is its out-of-memory error, if any."""
        with self._ledger.lock:
            return self._was_refused or self._met(self._ledger.cap.of_call, error)

    def met_budget(self, error: BaseException | None) -> bool:
        """Whether the process's budget has refused the call an allocation."""
        with self._ledger.lock:
            return self._met(self._ledger.cap.budget, error)

    def close(self) -> None:
        ledger = self._ledger
        with ledger.lock:
            ledger.meters.remove(self)
            if not ledger.meters and (self.is_capped or initialised_torch()):
                ledger.clear()

    def _arrange(self) -> None:
        ledger = self._ledger
        if initialised_torch():
            with ledger.lock:
                ledger.arrange()
        elif allocator.torch_cuda() is not None and not ledger.is_waiting_for_cuda:
            ledger.is_waiting_for_cuda = True
            torch_internals.call_when_cuda_starts(ledger.on_cuda_start)

    def _begin_alone(self) -> None:
        ledger = self._ledger
        limit = _bytes(self._limit_mb) if self._limit_mb and ledger.cap.refuses_cleanly() else None
        if limit is not None:
            ledger.cache.set_aside(limit)
        self._start = _usage(ledger.index)
        ledger.cap.of_call = None if limit is None else self._cap_at(self._start)
        ledger.cap.apply()

    def _cap_at(self, usage: Usage) -> int:
        """The gaps that the call has left between its tensors are added, as they are not its memory."""
        start = self._start
        base = start.reserved - (start.allocated - self._before) + max(0, usage.gaps - start.gaps)
        return base + int(((self._limit_mb or 0) + ALLOWANCE_MB) * MB)

    def _read_alone(self, usage: Usage) -> None:
        self.used_mb = max(0, usage.allocated - self._before) / MB
        self.peak_mb = max(self.peak_mb or 0, (usage.peak - self._before) / MB)
        self._count_reading()
        cap = self._ledger.cap
        if cap.of_call is not None and (wanted := self._cap_at(usage)) > cap.of_call:
            cap.of_call = wanted
            cap.apply()

    def _read_blocks(self, blocks: Mapping[Tag | None, set[Block]] | None) -> None:
        if blocks is None or self._shares_its_tag:
            self.used_mb = None
        else:
            tagged = set().union(*(blocks[tag] for tag in self._tags))
            self._workspace_mb = block_owners.largest_from_a_convolution(tagged) / MB
            # What a call took while it ran alone has no tag. It is the growth in the older blocks.
            older = tagged | blocks[None] if self._began_alone else tagged
            self._older = older = older if self._older is None else older & self._older
            grown = max(0, block_owners.size_of(older) - self._before) if self._began_alone else 0
            self.used_mb = (grown + block_owners.size_of(tagged - older)) / MB
            self.peak_mb = max(self.peak_mb or 0, self.used_mb)
        self._count_reading()

    def _share_with(self, newcomer: CudaMeter, usage: Usage) -> None:
        if not self.shared and self.total_mb is not None:
            self._read_alone(usage)
            self._was_refused = self._met(self._ledger.cap.of_call, None)
        self.shared = True
        if not set(self._tags).isdisjoint(newcomer._tags):  # One `with` block, run twice at once.
            self._shares_its_tag = newcomer._shares_its_tag = True

    def _count_reading(self) -> None:
        self.readings_over = self.readings_over + 1 if self._is_over(self.used_mb or 0) else 0

    def _is_over(self, used_mb: float) -> bool:
        return self._limit_mb is not None and used_mb > self._limit_mb + ALLOWANCE_MB

    def _met(self, bound: int | None, error: BaseException | None) -> bool:
        if bound is None:
            return False
        # Native code can hide the refusal behind an error of its own, but the allocator has counted it.
        was_counted = not self.shared and _usage(self._ledger.index).refusals > self._start.refusals
        return (error is not None or was_counted) and self._ledger.cap.is_nearest(bound)
