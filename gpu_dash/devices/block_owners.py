"""Finds out which of several overlapping calls owns each block of VRAM.

While calls overlap, torch records the Python stack of each allocation. Every call runs under a frame with a
unique name, so the stacks in a memory snapshot show which call allocated each block.
"""

from __future__ import annotations

import gc
import itertools
import os
import threading
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from ..compat import torch_internals
from . import allocator

CONVOLUTION_FILE = os.path.join("torch", "nn", "modules", "conv.py")
_ALL_LINES = range(2**31)

_call_numbers = itertools.count()


class Tag(NamedTuple):
    """Identifies the stack frames of one call, by file, function name and line numbers."""

    filename: str
    name: str
    lines: range = _ALL_LINES


Block = tuple[int, int, bool]
"""A block's address, its size in bytes, and whether a convolution allocated it.

This is a plain tuple because the garbage collector ignores plain tuples of numbers. It tracks named tuples,
and thousands of those would trigger slow, full garbage collections.
"""


def total_bytes(blocks: Iterable[Block]) -> int:
    return sum(size for _, size, _ in blocks)


def largest_convolution_bytes(blocks: Iterable[Block]) -> int:
    return max((size for _, size, is_from_convolution in blocks if is_from_convolution), default=0)


def call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def tagged_call() -> tuple[Callable[..., Any], Tag]:
    """Return a copy of `call` with a unique name, and the `Tag` that matches the copy's stack frame."""
    code = call.__code__.replace(co_name=f"gpu_dash_call_{next(_call_numbers)}")
    return types.FunctionType(code, {}), Tag(code.co_filename, code.co_name)


def tag_of_block(frame: types.FrameType) -> Tag:
    """Return a `Tag` that matches the lines of the `with` block that `frame` is entering."""
    code, first = frame.f_code, frame.f_lineno
    lines = [line for _, end, line in code.co_lines() if end > frame.f_lasti and line]
    # The block ends where the `with` line's number appears again, on the bytecode that exits the block.
    # With an `ExitStack` there is no such bytecode.
    body = itertools.takewhile(first.__ne__, itertools.dropwhile(first.__eq__, lines))
    return Tag(code.co_filename, code.co_name, range(first, max(body, default=first) + 1))


def blocks_by_tag(index: int, tags: Collection[Tag]) -> defaultdict[Tag | None, set[Block]]:
    """Group a GPU's allocated blocks by the innermost `Tag` that matches each block's allocation stack.

    Blocks that match no tag go under the key `None`.
    """
    blocks: defaultdict[Tag | None, set[Block]] = defaultdict(set)
    by_name: defaultdict[str, list[Tag]] = defaultdict(list)
    for each in sorted(tags, key=lambda tag: len(tag.lines)):
        by_name[each.name].append(each)
    # A snapshot makes thousands of short-lived objects. Pause the garbage collector, or they would trigger
    # full collections, which stall every thread for a tenth of a second or more.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        for block in (block for segment in allocator.segments(index) for block in segment["blocks"]):
            if block["state"] == "active_allocated":
                frames = block["frames"]
                tag = next(_matching_tags(frames, by_name), None) if frames else None
                is_from_convolution = bool(frames) and frames[0]["filename"].endswith(CONVOLUTION_FILE)
                blocks[tag].add((block["address"], block["size"], is_from_convolution))
    finally:
        if was_collecting:
            gc.enable()
    return blocks


def _matching_tags(frames: list[dict[str, Any]], by_name: dict[str, list[Tag]]) -> Iterator[Tag]:
    for frame in frames:
        for tag in by_name.get(frame["name"], ()):
            if tag.filename == frame["filename"] and frame["line"] in tag.lines:
                yield tag


class _StackRecording:
    """Turns torch's recording of allocation stacks on while any GPU needs it.

    torch has a single switch for all GPUs.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._devices: set[int] = set()
        self._started_here = False

    def start(self, index: int) -> None:
        with self._lock:
            # If the app already records stacks, keep its settings and use its stacks.
            if not torch_internals.is_recording_stacks():
                torch_internals.start_recording_stacks()
                self._started_here = True
            self._devices.add(index)

    def stop(self, index: int) -> None:
        with self._lock:
            self._devices.discard(index)
            if self._started_here and not self._devices:
                self._started_here = False
                torch_internals.stop_recording_stacks()


recording = _StackRecording()


def reset_after_fork() -> None:
    global recording
    recording = _StackRecording()
