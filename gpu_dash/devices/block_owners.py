"""Tells which of several overlapping calls holds each block of VRAM.

While calls overlap, torch records the Python stack of each allocation. Every call runs under a frame with a
name of its own, so a snapshot of the allocator shows whose each block is.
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

_numbers = itertools.count()


class Tag(NamedTuple):
    """Matches the frames that stand for one call."""

    filename: str
    name: str
    lines: range = _ALL_LINES


Block = tuple[int, int, bool]
"""Its address, its size, and whether a convolution took it.

The garbage collector ignores plain tuples of numbers. Thousands of named ones would set off full collections.
"""


def size_of(blocks: Iterable[Block]) -> int:
    return sum(size for _, size, _ in blocks)


def largest_from_a_convolution(blocks: Iterable[Block]) -> int:
    return max((size for _, size, is_from_convolution in blocks if is_from_convolution), default=0)


def call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def tagged_call() -> tuple[Callable[..., Any], Tag]:
    """Make a copy of `call` with a name that no other frame has."""
    code = call.__code__.replace(co_name=f"gpu_dash_call_{next(_numbers)}")
    return types.FunctionType(code, {}), Tag(code.co_filename, code.co_name)


def tag_of_block(frame: types.FrameType) -> Tag:
    """Make the tag of the `with` block that this frame is entering: its function, and its lines there."""
    code, first = frame.f_code, frame.f_lineno
    lines = [line for _, end, line in code.co_lines() if end > frame.f_lasti and line]
    # The code that leaves the block has the first line's number again. With an `ExitStack` there is none.
    body = itertools.takewhile(first.__ne__, itertools.dropwhile(first.__eq__, lines))
    return Tag(code.co_filename, code.co_name, range(first, max(body, default=first) + 1))


def blocks_by_tag(index: int, tags: Collection[Tag]) -> defaultdict[Tag | None, set[Block]]:
    """Sort a device's live blocks by the innermost tag on their stacks. The rest are under `None`."""
    blocks: defaultdict[Tag | None, set[Block]] = defaultdict(set)
    by_name: defaultdict[str, list[Tag]] = defaultdict(list)
    for each in sorted(tags, key=lambda tag: len(tag.lines)):
        by_name[each.name].append(each)
    # A snapshot makes thousands of short-lived objects. They would set off full collections, which stall
    # every thread for a tenth of a second or more.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        for block in (block for segment in allocator.segments(index) for block in segment["blocks"]):
            if block["state"] == "active_allocated":
                frames = block["frames"]
                tag = next(_tags_on(frames, by_name), None) if frames else None
                is_from_convolution = bool(frames) and frames[0]["filename"].endswith(CONVOLUTION_FILE)
                blocks[tag].add((block["address"], block["size"], is_from_convolution))
    finally:
        if was_collecting:
            gc.enable()
    return blocks


def _tags_on(frames: list[dict[str, Any]], by_name: dict[str, list[Tag]]) -> Iterator[Tag]:
    for frame in frames:
        for tag in by_name.get(frame["name"], ()):
            if tag.filename == frame["filename"] and frame["line"] in tag.lines:
                yield tag


class _Recording:
    """torch's recording of stacks, which is on or off for all devices at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._devices: set[int] = set()
        self._is_ours = False

    def start(self, index: int) -> None:
        with self._lock:
            # An app that records for itself keeps its own settings, and its stacks serve as well.
            if not torch_internals.is_recording_stacks():
                torch_internals.start_recording_stacks()
                self._is_ours = True
            self._devices.add(index)

    def stop(self, index: int) -> None:
        with self._lock:
            self._devices.discard(index)
            if self._is_ours and not self._devices:
                self._is_ours = False
                torch_internals.stop_recording_stacks()


recording = _Recording()


def reset_after_fork() -> None:
    global recording
    recording = _Recording()
