"""Puts the allocator's cache out of a capped call's reach, so that a warm process acts as a cold one does.

The allocator checks its cap only when it asks the card for more. Through memory that is cached already, a
call could go over its limit with no refusal, or split a large segment and be refused below its limit.
"""

from __future__ import annotations

import contextlib
import sys

from . import allocator
from .allocator import Usage
from .base import MB

_HARMLESS = 32 * MB
"""More than the gap that rounding leaves in any one segment."""
_HARMLESS_SHARE = 0.05
"""A cache that is this small beside the limit is kept, as handing it back takes time."""


class Cache:
    """The cache of one device."""

    def __init__(self, index: int) -> None:
        self.filled = 0
        """The bytes of the placeholders. The allocator counts them as allocated."""
        self._index = index
        self._placeholders: list[object] = []
        self._had_no_large_gaps: tuple[int, int] | None = None

    def set_aside(self, limit: int) -> None:
        """Hand free segments back to the card, and fill each large gap in the others with a placeholder."""
        harmless = max(_HARMLESS, _HARMLESS_SHARE * limit)
        usage = allocator.usage(self._index)
        if usage.reserved - usage.allocated - usage.gaps > harmless:
            allocator.torch_cuda().empty_cache()
            usage = allocator.usage(self._index)
        if usage.gaps > harmless and (usage.gaps, usage.reserved) != self._had_no_large_gaps:
            self._fill_gaps(usage, limit)

    def give_back(self) -> None:
        self._placeholders.clear()
        self.filled = 0

    def _fill_gaps(self, usage: Usage, limit: int) -> None:
        torch = sys.modules["torch"]
        stream = torch.cuda.current_stream(self._index).cuda_stream
        sizes = [
            block["size"]
            for segment in allocator.segments(self._index)
            if segment["stream"] == stream and not any(segment["segment_pool_id"])
            for block in segment["blocks"]
            if block["state"] == "inactive" and _HARMLESS < block["size"] < segment["total_size"]
        ]
        if not sizes:
            self._had_no_large_gaps = usage.gaps, usage.reserved
        elif torch.cuda.mem_get_info(self._index)[0] > limit + 2 * _HARMLESS:  # A full card needs them.
            with contextlib.suppress(RuntimeError):  # Another thread has taken a gap, and the card is full.
                for size in sizes:
                    self._placeholders.append(torch.empty(size, dtype=torch.uint8, device=self._index))
                    self.filled += size
