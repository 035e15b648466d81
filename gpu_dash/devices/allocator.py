"""Reads torch's caching allocator: its counters, and the blocks that it holds."""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any, NamedTuple

Segment = dict[str, Any]
"""One `cudaMalloc`, as a snapshot gives it. Its `blocks` are the tensors in it and the gaps between them."""

_in_snapshot = threading.local()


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
    torch = sys.modules["torch"]
    _skip_compiler_import(torch)
    _in_snapshot.active = True
    try:
        return [segment for segment in torch.cuda.memory_snapshot() if segment["device"] == index]
    finally:
        _in_snapshot.active = False


@functools.cache
def _skip_compiler_import(torch: Any) -> None:
    """Keep our snapshots from importing `torch._inductor`, which takes seconds.

    A snapshot asks torch for that module in order to name compiled frames, and torch imports it on request.
    """
    import_on_request = torch.__getattr__

    def get_attribute(name: str) -> Any:
        if name == "_inductor" and getattr(_in_snapshot, "active", False):
            raise AttributeError(name)
        return import_on_request(name)

    torch.__getattr__ = get_attribute
