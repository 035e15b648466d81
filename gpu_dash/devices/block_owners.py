"""Finds out which call owns each block of VRAM.

While calls overlap or are profiled, torch records the Python stack of each allocation. Every call runs under
a frame with a unique name, so the stacks in a memory snapshot show which call allocated each block.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import threading
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..compat import torch_internals
from . import allocator

CONVOLUTION_FILE = os.path.join("torch", "nn", "modules", "conv.py")
_CALL_PREFIX = "gpu_dash_call_"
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
    code = call.__code__.replace(co_name=f"{_CALL_PREFIX}{next(_call_numbers)}")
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
    with pausing_collector():
        for block in live_blocks(index):
            frames = block["frames"]
            tag = next(matching_tags(frames, by_name), None) if frames else None
            is_from_convolution = bool(frames) and frames[0]["filename"].endswith(CONVOLUTION_FILE)
            blocks[tag].add((block["address"], block["size"], is_from_convolution))
    return blocks


def live_blocks(index: int) -> Iterator[dict[str, Any]]:
    """Take a snapshot of a GPU's memory, and yield the blocks that tensors use."""
    for segment in allocator.segments(index):
        yield from (block for block in segment["blocks"] if block["state"] == "active_allocated")


@contextlib.contextmanager
def pausing_collector() -> Iterator[None]:
    """Pause the garbage collector while a snapshot is in use.

    A snapshot makes thousands of short-lived objects. They would trigger full collections, which stall every
    thread for a tenth of a second or more.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def call_of(frames: list[dict[str, Any]]) -> str | None:
    """Return the name of the `Tag` of the call that made an allocation, whether or not it has ended."""
    return next((frame["name"] for frame in reversed(frames) if frame["name"].startswith(_CALL_PREFIX)), None)


def matching_tags(frames: list[dict[str, Any]], by_name: Mapping[str, list[Tag]]) -> Iterator[Tag]:
    for frame in frames:
        for tag in by_name.get(frame["name"], ()):
            if tag.filename == frame["filename"] and frame["line"] in tag.lines:
                yield tag


class _StackRecording:
    """Turns torch's recording of allocation stacks on while any GPU or call needs it.

    torch has a single switch for all GPUs. If the app sets that switch, before a call or during one, its
    settings are left as they are.
    """

    def __init__(self) -> None:
        self.is_ours = False
        """Whether torch records stacks because we asked it to."""
        self._lock = threading.Lock()
        self._users: set[Hashable] = set()

    def start(self, user: Hashable) -> None:
        with self._lock:
            if not torch_internals.is_recording_stacks():
                torch_internals.on_apps_recording(_hand_over_recording)
                torch_internals.start_recording_stacks()
                self.is_ours = True
            self._users.add(user)

    def stop(self, user: Hashable) -> None:
        with self._lock:
            self._users.discard(user)
            if self.is_ours and not self._users:
                self.is_ours = False
                torch_internals.stop_recording_stacks()


recording = _StackRecording()


def _hand_over_recording() -> None:
    with recording._lock:
        if recording.is_ours:
            recording.is_ours = False
            torch_internals.stop_recording_stacks()


def reset_after_fork() -> None:
    global recording
    recording = _StackRecording()
