"""Splits a stored traceback into its frames, so that a page can make the app's own frames stand out."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..core.source_files import is_library_file

_FRAME = re.compile(r'(^  File "(.*)", line \d+, in .*(?:\n    .*)*)', re.MULTILINE)
_PACKAGES_FOLDER = re.compile(r'(?<=^  File ").*?-packages(?=[/\\])')


class Part(NamedTuple):
    text: str
    is_own: bool = False
    """Whether it is a frame of the app's own code."""


def parts(traceback: str) -> list[Part]:
    """Return the frames and the text between them. A library's path begins at its package."""
    first, *rest = _FRAME.split(traceback)
    found = [Part(first)]
    for frame, file, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        found += [Part(_PACKAGES_FOLDER.sub("…", frame), not is_library_file(file)), Part(after)]
    return found
