"""Writes and lists files in the ways that also work on a mounted bucket."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path


def write_new(path: Path, data: bytes) -> None:
    """Write a file that does not exist yet, from start to end. After a failure, no part of it is left."""
    try:
        with path.open("xb") as file:
            file.write(data)
            file.flush()
            # Some mounts have no fsync. There, a failed upload shows when the file is closed.
            with contextlib.suppress(OSError):
                os.fsync(file.fileno())
    except FileExistsError:
        raise
    except OSError:
        with contextlib.suppress(OSError):
            path.unlink()
        raise


def sizes(folder: Path, pattern: re.Pattern[str]) -> dict[str, int]:
    """Return the size of each file whose name matches, by name. A missing folder has no files."""
    found = {}
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for name in filter(pattern.fullmatch, os.listdir(folder)):
            with contextlib.suppress(FileNotFoundError):  # Another process has just deleted it.
                found[name] = (folder / name).stat().st_size
    return found
