"""Keeps a call from using the CUDA allocator's cache, so that its VRAM limit works as in a new process.

The allocator checks its cap only when it asks the GPU for more memory. With memory that is already cached, a
call could go over its limit with no error. The call could also use a small part of a large cached segment
(`cudaMalloc` region). The whole segment then counts toward the cap, so the call could run out of memory below
its limit.
"""

from __future__ import annotations

import contextlib
import sys

from . import allocator
from .allocator import Usage
from .base import MB

_NEGLIGIBLE_BYTES = 32 * MB
"""A cache, or a gap between tensors, is ignored up to this size.

The allocator rounds up the size of each segment, and the gap that this leaves is below this size.
"""
_NEGLIGIBLE_FRACTION = 0.05
"""A cache up to this fraction of the call's memory limit is also ignored, because releasing it takes time."""


class Cache:
    """The allocator's cache on one GPU. Sizes are in bytes."""

    def __init__(self, index: int) -> None:
        self.placeholder_bytes = 0
        """The total size of the placeholder tensors that fill gaps. They count as allocated memory."""
        self._index = index
        self._placeholders: list[object] = []
        self._usage_without_large_gaps: tuple[int, int] | None = None
        """The `gaps` and `reserved` counters when a snapshot last found no large gap to fill."""

    def make_unavailable(self, limit: int) -> None:
        """Release the unused segments, and fill each large gap in used segments with a placeholder tensor."""
        negligible = max(_NEGLIGIBLE_BYTES, _NEGLIGIBLE_FRACTION * limit)
        usage = allocator.usage(self._index)
        if usage.reserved - usage.allocated - usage.gaps > negligible:
            allocator.torch_cuda().empty_cache()
            usage = allocator.usage(self._index)
        if usage.gaps > negligible and (usage.gaps, usage.reserved) != self._usage_without_large_gaps:
            self._fill_gaps(usage, limit)

    def free_placeholders(self) -> None:
        self._placeholders.clear()
        self.placeholder_bytes = 0

    def _fill_gaps(self, usage: Usage, limit: int) -> None:
        torch = sys.modules["torch"]
        stream = torch.cuda.current_stream(self._index).cuda_stream
        sizes = [
            block["size"]
            for segment in allocator.segments(self._index)
            if segment["stream"] == stream and not any(segment["segment_pool_id"])
            for block in segment["blocks"]
            if block["state"] == "inactive" and _NEGLIGIBLE_BYTES < block["size"] < segment["total_size"]
        ]
        if not sizes:
            self._usage_without_large_gaps = usage.gaps, usage.reserved
        # On a nearly full GPU the call needs the gaps, so they are not filled.
        elif torch.cuda.mem_get_info(self._index)[0] > limit + 2 * _NEGLIGIBLE_BYTES:
            with contextlib.suppress(RuntimeError):  # Another thread has taken a gap, and the GPU is full.
                for size in sizes:
                    self._placeholders.append(torch.empty(size, dtype=torch.uint8, device=self._index))
                    self.placeholder_bytes += size
