"""Reads a file that should be small, without waiting or filling the memory if it is something else."""

from __future__ import annotations

import codecs
import errno
import stat
from pathlib import Path


class TooLarge(Exception):
    """A file is over its limit."""


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Return the contents of a regular file. Raises TooLarge or OSError."""
    if not stat.S_ISREG(path.stat().st_mode):  # Opening a FIFO would wait for a writer.
        raise OSError(errno.EINVAL, "it is not a regular file")
    with path.open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise TooLarge
    return data


def encoding_of(data: bytes) -> str:
    """Return UTF-16 for text with its byte order mark, which PowerShell writes, and else UTF-8."""
    return "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
