"""Keeps the table `message_numbers`: an index of the numbers in stored error messages. It is a roll-up.

Messages of one kind differ mostly in their numbers, so a week's Bloom filter (see message_filters.py) passes
nearly any number. This index has every suffix of each number, and so also finds a part of a number.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from .database import Database
from .rows import StoredCall

_SUFFIXES = re.compile(r"(?=([0-9]{3,6}))")
"""Matches each suffix of three digits or more, and captures its first six."""
_MAX_PER_CALL = 40
_TOO_MANY = ""
"""A call with more than `_MAX_PER_CALL` suffixes gets only this entry, and every search reads that call."""
_RARE_CALLS = 1000
_MAX_TRIED = 4

TIMES_OF_CALLS = f"""
    SELECT at FROM message_numbers
    WHERE digits >= :digits AND digits < :digits || ':' AND at >= :since AND at < :until
    UNION ALL SELECT at FROM message_numbers WHERE digits = '{_TOO_MANY}' AND at >= :since AND at < :until"""
"""Selects the start times of the calls whose messages may have `:digits`. In ASCII, ":" follows "9"."""


def rows_for(calls: Iterable[StoredCall]) -> list[tuple[str, float]]:
    rows = []
    for call in calls:
        if call.error or call.chained_error:
            suffixes = set(_SUFFIXES.findall(f"{call.error} {call.chained_error}"))
            keys = suffixes if len(suffixes) <= _MAX_PER_CALL else {_TOO_MANY}
            rows += [(digits, call.started_at) for digits in keys]
    return rows


def add(database: Database, rows: Sequence[tuple[str, float]]) -> None:
    database.insert("INSERT OR IGNORE INTO message_numbers (digits, at)", rows)


def rare_digits(database: Database, text: str, span: tuple[float, float]) -> str | None:
    """Return digits from `text` that few of the messages in a time range have, if it has any."""
    is_common = f"{TIMES_OF_CALLS} LIMIT 1 OFFSET {_RARE_CALLS}"
    for digits in re.findall("[0-9]{3,6}", text)[:_MAX_TRIED]:
        if not database.query(is_common, digits=digits, since=span[0], until=span[1]):
            return str(digits)
    return None
