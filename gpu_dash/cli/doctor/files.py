"""Reads a Space's text files, and refuses one that could not be checked quickly."""

from __future__ import annotations

from pathlib import Path

from ...config import small_files
from . import Finding


class Refused(Exception):
    """A file cannot be checked. `reason` continues a sentence that begins with the file's name."""

    def __init__(self, file: str, reason: str, cure: str, line: int = 1) -> None:
        text = f"{file} {reason}, so it was not checked."
        super().__init__(text)
        self.finding = Finding("problem", text, cure, "file-not-checked", file, line)


def read_text(folder: Path, file: str, max_mb: int) -> str:
    """Return a file's text, or "" if it is missing. Like pip, accept UTF-16, which PowerShell writes."""
    try:
        data = small_files.read_bytes(folder / file, max_mb * 2**20)
    except small_files.TooLarge:
        raise Refused(file, f"is over {max_mb} MB", "Make it smaller.") from None
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise Refused(file, f"cannot be read ({error.strerror})", "Make it a readable text file.") from None
    text = data.decode(small_files.encoding_of(data), errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def shorten(text: str) -> str:
    """Cut text from a file to a length that fits in a message."""
    return text if len(text) <= 100 else f"{text[:60]}…{text[-39:]}"
