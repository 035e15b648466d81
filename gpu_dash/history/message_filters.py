"""Keeps a Bloom filter of the stored error messages of each kind of call in each week. It is a roll-up.

A filter has one bit set for every piece of up to three characters of every message. A text can be in a
message only if the bits of all its pieces are set. So a search reads only the messages that may have it.
"""

from __future__ import annotations

import collections
import functools
import json
import operator
import re
import zlib
from collections.abc import Iterable

from ..core.clock import DAY_S
from .database import Database
from .rows import StoredCall

WEEK_S = 7 * DAY_S

_BYTES = 896
"""A longer filter would not fit in a row's share of a page."""
_MAX_BITS_TESTED = 24
_BYTES_WITH_BIT = [bytes(byte for byte in range(256) if byte >> bit & 1) for bit in range(8)]

Filters = dict[tuple[int, int], int]
"""Maps the number of a kind and the number of a week to the bits of a filter."""


def _positions(text: str, lengths: Iterable[int]) -> list[int]:
    pieces = (text[start : start + n] for n in lengths for start in range(len(text) - n + 1))
    return [zlib.crc32(piece.encode(errors="replace")) % (8 * _BYTES) for piece in pieces]


@functools.lru_cache(maxsize=1024)
def _bits(part: str) -> int:
    bits = bytearray(_BYTES)
    for position in _positions(part, (1, 2, 3)):
        bits[position // 8] |= 1 << position % 8
    return int.from_bytes(bits, "little")


def filters_for(calls: Iterable[tuple[StoredCall, int]]) -> Filters:
    """Return the filters of these calls' messages. Each call comes with the number of its kind."""
    parts: dict[tuple[int, int], set[str]] = collections.defaultdict(set)
    for call, kind in calls:
        for message in filter(None, (call.error, call.chained_error)):
            parts[kind, int(call.started_at // WEEK_S)].update(_parts(message.casefold()))
    return {key: functools.reduce(operator.or_, map(_bits, each), 0) for key, each in parts.items()}


def _parts(message: str) -> list[str]:
    """Return the words, and the characters around each space. Unlike whole messages, these often repeat."""
    spaces = (match.start() for match in re.finditer(" ", message))
    return [*message.split(" "), *(message[max(0, at - 2) : at + 3] for at in spaces)]


def add(database: Database, filters: Filters) -> None:
    """Merge `filters` into the stored ones. Call this inside a transaction."""
    if not filters:
        return
    rows = database.table(
        "kind, week, hex(bits)",
        "json_each(:keys) CROSS JOIN message_filters"
        " ON kind = json_extract(value, '$[0]') AND week = json_extract(value, '$[1]')",
        keys=json.dumps([*filters]),
    )
    stored = {(kind, week): int.from_bytes(bytes.fromhex(bits), "little") for kind, week, bits in rows}
    merged = {key: bits | stored.get(key, 0) for key, bits in filters.items()}
    database.insert(
        "REPLACE INTO message_filters (kind, week, bits)",
        [(*key, bits.to_bytes(_BYTES, "little")) for key, bits in merged.items() if bits != stored.get(key)],
    )


def weeks_that_may_have(database: Database, text: str, kinds: Iterable[int]) -> list[tuple[int, int]]:
    """Return each kind and week, of those `kinds`, whose stored messages may have `text` in any case."""
    text = text.casefold()
    positions = _positions(text, [min(3, len(text))])
    tested = positions[:: 1 + len(positions) // _MAX_BITS_TESTED]
    tests = "".join(f" AND instr(:bit{at % 8}, substr(bits, {at // 8 + 1}, 1))" for at in tested)
    rows = database.table(
        "kind, week",
        f"message_filters WHERE kind IN (SELECT value FROM json_each(:kinds)){tests}",
        kinds=json.dumps([*kinds]),
        **{f"bit{bit}": values for bit, values in enumerate(_BYTES_WITH_BIT)},
    )
    return [(kind, week) for kind, week in rows]
