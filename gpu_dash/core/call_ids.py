"""Makes the ids of calls: 8 hex digits of a counter, and then 8 that are random for each process.

The counter starts at a random number, so the first 8 digits are a short id that visitors can quote. The
store finds a short id by prefix, and consecutive ids are cheap for it to index.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator

_SHORT_DIGITS = 8
_ID = re.compile(
    r"\(?(?:call\s+)?([0-9a-f]{6,16})\)?\.?|.*\(call ([0-9a-f]{8})\).*", re.IGNORECASE | re.DOTALL
)

_counter: Iterator[int]
_process: str


def restart() -> None:
    """Draw a new start for the counter, and new digits for the process. A forked child must call this."""
    global _counter, _process
    _counter = itertools.count(int.from_bytes(os.urandom(4), "big"))
    _process = os.urandom(4).hex()


restart()


def new_id() -> str:
    return f"{next(_counter) & 0xFFFFFFFF:08x}{_process}"


def this_process() -> str:
    return _process


def process_of(call_id: str) -> str:
    return call_id[_SHORT_DIGITS:]


def is_from_this_process(call_id: str) -> bool:
    return process_of(call_id) == _process


def id_in(text: str) -> str | None:
    """Return the id, or its first digits, that a person has typed or pasted with the words of a toast."""
    return None if (found := _ID.fullmatch(text)) is None else (found[1] or found[2]).lower()


def with_short_id(text: str, call_id: str) -> str:
    """Return the text of a toast or a log line, followed by the call's short id."""
    return f"{text} (call {call_id[:_SHORT_DIGITS]})"
