"""Formats calls as CSV or JSON Lines: one row for each call, with the fields of CallRecord."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence

from .rows import RECORD_FIELDS, StoredCall
from .store import Store

FORMATS = ("csv", "jsonl")
PAGE = 2000
"""How many calls are read from the store at a time."""

# A spreadsheet may split cells at a semicolon, a tab or a line break, whatever the quotes say.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[ "]*[=+\-@\uff1d\uff0b\uff0d\uff20])|^(?=[\t\r\n])""")


def header(kind: str) -> str:
    return ",".join(RECORD_FIELDS) + "\r\n" if kind == "csv" else ""


def rows(calls: Sequence[StoredCall], kind: str) -> str:
    if kind == "jsonl":
        return "".join(json.dumps(dict(zip(RECORD_FIELDS, call, strict=False))) + "\n" for call in calls)
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, call[: len(RECORD_FIELDS)]) for call in calls)
    return text.getvalue()


def all_calls(store: Store, kind: str) -> Iterator[str]:
    """Yield the text of an export of all the calls, oldest first, a page at a time."""
    yield header(kind)
    after = 0.0, ""
    while calls := store.calls_after(*after, PAGE):
        yield rows(calls, kind)
        after = calls[-1].started_at, calls[-1].id


def _cell(value: object) -> object:
    """Return a value for a CSV cell. An apostrophe is put before text that looks like a formula.

    Without it, a spreadsheet would run the text.
    """
    if isinstance(value, bool):
        return str(value).lower()
    return _FORMULA.sub("'", value.replace("\0", "")) if isinstance(value, str) else value
