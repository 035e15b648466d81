"""Keeps the start and the end of what one call prints or logs."""

from __future__ import annotations

import threading

_FIRST_CHARS = 2000
_LAST_CHARS = 6000


class Output:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Hold this around `add`, since the call's threads may write at the same time."""
        self._text = ""
        self._left_out = 0

    def add(self, piece: str) -> str:
        """Add what the call has written, and return all that is kept."""
        text = self._text + piece
        if "\r" in piece or self._text.endswith("\r"):
            line_start = self._text.rfind("\n") + 1
            text = text[:line_start] + _without_overwritten(text[line_start:])
        if (excess := len(text) - _FIRST_CHARS - _LAST_CHARS) > 0:
            text, self._left_out = text[:_FIRST_CHARS] + text[-_LAST_CHARS:], self._left_out + excess
        self._text = text
        if not self._left_out:
            return text
        return f"{text[:_FIRST_CHARS]}\n[{self._left_out:,} characters left out]\n{text[_FIRST_CHARS:]}"


def _without_overwritten(text: str) -> str:
    """Drop what a carriage return overwrites on a terminal, so that a progress bar takes one line."""
    lines = text.replace("\r\n", "\n").split("\n")
    return "\n".join(line[line.rfind("\r", 0, -1) + 1 :] for line in lines)
