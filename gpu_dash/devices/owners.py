"""Tells which of several overlapping calls holds each block of VRAM.

While calls overlap, torch records the Python stack of each allocation. Every call runs under a frame with a
name of its own, so a snapshot of the allocator shows whose each block is.
"""

from __future__ import annotations

import gc
import inspect
import itertools
import os
import sys
import threading
import types
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from . import allocator

Tag = tuple[str, str]
"""The file and the function name of a frame that stands for one call."""
Block = tuple[int, int]
"""An address and a size in bytes."""

_GLOBAL = "global_record_annotations"

_numbers = itertools.count()


def call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def tagged_call() -> tuple[Callable[..., Any], Tag]:
    """Make a copy of `call` with a name that no other frame has."""
    code = call.__code__.replace(co_name=f"gpu_dash_call_{next(_numbers)}")
    return types.FunctionType(code, {}), (code.co_filename, code.co_name)


def is_unique(tag: Tag) -> bool:
    """False for the frame of a `with` block, whose name is its function's."""
    return tag[0] == call.__code__.co_filename


def blocks_by_tag(index: int, tags: Collection[Tag]) -> defaultdict[Tag | None, set[Block]]:
    """Sort a device's live blocks by the innermost tag on their stacks. The rest are under `None`."""
    blocks: defaultdict[Tag | None, set[Block]] = defaultdict(set)
    # A snapshot makes thousands of short-lived objects. They would set off full collections, which stall
    # every thread for a tenth of a second or more.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        for block in (block for segment in allocator.segments(index) for block in segment["blocks"]):
            if block["state"] == "active_allocated":
                stack = ((frame["filename"], frame["name"]) for frame in block["frames"])
                blocks[next(filter(tags.__contains__, stack), None)].add((block["address"], block["size"]))
    finally:
        if was_collecting:
            gc.enable()
    return blocks


class _Recording:
    """torch's recording of stacks, which is on or off for all devices at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._devices: set[int] = set()
        self._is_ours = False

    def start(self, index: int) -> None:
        torch = sys.modules["torch"]
        with self._lock:
            # An app that records for itself keeps its own settings, and its stacks serve as well.
            if not torch._C._cuda_isHistoryEnabled():
                record = torch.cuda.memory._record_memory_history
                # Or newer versions leave a callback on this thread, which no other thread can remove.
                on_all_threads = {_GLOBAL: True} if _GLOBAL in inspect.signature(record).parameters else {}
                record("state", context="state", stacks="python", **on_all_threads)
                self._is_ours = True
            self._devices.add(index)

    def stop(self, index: int) -> None:
        with self._lock:
            self._devices.discard(index)
            if self._is_ours and not self._devices:
                self._is_ours = False
                allocator.torch_cuda().memory._record_memory_history(None)


recording = _Recording()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=recording.__init__)  # type: ignore[misc]
