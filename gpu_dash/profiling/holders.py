"""Sums a GPU's live memory blocks by the line of the app that allocated them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection
from typing import Any

from ..core.profile import Frame, Holder
from ..core.source_files import is_app_file
from ..devices import block_owners
from ..devices.base import MB
from ..devices.block_owners import Tag
from . import stacks

_MAX_HOLDERS = 15
_SMALLEST_MB = 0.05

_Line = tuple[str, int, str]


def read_holders(
    index: int, own_tags: Collection[Tag], running_calls: Collection[str], default_line: Frame | None
) -> list[Holder]:
    """Return the lines that hold VRAM for one call, or for calls that have ended. The largest comes first.

    `running_calls` has the name of each running call's `Tag`. `default_line` gets the call's blocks whose
    stacks have none of the app's lines.
    """
    own_bytes, earlier_bytes = collections.Counter[_Line](), collections.Counter[_Line]()
    earlier_calls: dict[_Line, set[str]] = collections.defaultdict(set)
    tags_by_name = {tag.name: [tag] for tag in own_tags}
    with block_owners.pausing_collector():
        for block in block_owners.live_blocks(index):
            if not (frames := block["frames"]):
                continue  # It was allocated outside any call, as weights are.
            call = block_owners.call_of(frames)
            if any(block_owners.matching_tags(frames, tags_by_name)):
                own_bytes[_line_of(frames, default_line)] += block["size"]
            elif call is not None and call not in running_calls:
                earlier_bytes[line := _line_of(frames, None)] += block["size"]
                earlier_calls[line].add(call)
    return [
        Holder(
            stacks.line_frame(*line),
            round(size / MB, 2),
            round(earlier_bytes[line] / MB, 2),
            len(earlier_calls[line]),
        )
        for line, size in (own_bytes + earlier_bytes).most_common(_MAX_HOLDERS)
        if size >= _SMALLEST_MB * MB
    ]


def _line_of(frames: list[dict[str, Any]], default: Frame | None) -> _Line:
    """Return the app's innermost line among an allocation's frames, which come innermost first."""
    frame = next((frame for frame in frames if _is_app_file(frame["filename"])), None)
    if frame is None and default is not None:
        return default.file, default.line, default.name
    frame = frame or frames[0]
    return frame["filename"], frame["line"], frame["name"]


@functools.lru_cache(maxsize=4096)
def _is_app_file(filename: str) -> bool:
    # If the app records stacks itself, they may have C++ frames too.
    return (filename.endswith(".py") or filename.startswith("<")) and is_app_file(filename)
