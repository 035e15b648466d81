"""Reads torch's caching allocator: its counters, and the blocks that it holds."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from ..compat import torch_internals

Segment = dict[str, Any]
"""One `cudaMalloc`, as a snapshot gives it. Its `blocks` are the tensors in it and the gaps between them."""


class Usage(NamedTuple):
    """The allocator's counters for one device. Sizes are in bytes."""

    allocated: int = 0
    peak: int = 0
    reserved: int = 0
    gaps: int = 0
    """Free parts of segments that also hold a tensor. They cannot be handed back to the card."""
    refusals: int = 0
    """How many allocations have failed."""
    changes: int = 0
    """How many blocks have been allocated or freed."""


def initialised_torch() -> Any:
    """torch, if CUDA is already running in this process. Asking does not start it."""
    cuda = torch_cuda()
    return sys.modules["torch"] if cuda is not None and cuda.is_initialized() else None


def torch_cuda() -> Any:
    """`torch.cuda`, if the app has imported it."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if hasattr(cuda, "is_initialized") else None  # Another thread may be importing torch.


def usage(index: int) -> Usage:
    torch = initialised_torch()
    stats = torch and torch.cuda.memory_stats_as_nested_dict(index)
    if not stats:
        return Usage()
    allocated, blocks = stats["allocated_bytes"]["all"], stats["allocation"]["all"]
    return Usage(
        allocated["current"],
        allocated["peak"],
        stats["reserved_bytes"]["all"]["current"],
        stats["inactive_split_bytes"]["all"]["current"],
        stats["num_ooms"],
        blocks["allocated"] + blocks["freed"],
    )


def segments(index: int) -> list[Segment]:
    """Take a snapshot of one device. It costs milliseconds, where `usage` costs microseconds."""
    return [segment for segment in torch_internals.memory_snapshot() if segment["device"] == index]
