"""Parses and builds the dashboard's query strings, which say what page to show and for which calls."""

from __future__ import annotations

import contextlib
import math
import zoneinfo
from datetime import timezone, tzinfo
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

from ..core.clock import DAY_S
from ..history.search import SORTS


class Range(NamedTuple):
    label: str
    span_s: float


RANGES = {
    "15m": Range("15 min", 900),
    "1h": Range("1 hour", 3600),
    "6h": Range("6 hours", 21_600),
    "24h": Range("24 hours", DAY_S),
    "7d": Range("7 days", 7 * DAY_S),
    "30d": Range("30 days", 30 * DAY_S),
    "90d": Range("90 days", 90 * DAY_S),
    "all": Range("All", math.inf),
}

_MAX_VALUE_CHARS = 300
_LAST_TIME = 2**33
"""The latest Unix time that a range may have, which is in the year 2242."""
_FIRST_PAGE = "0"
_PAGES_BACK = 8
_SELECTION = ("range", "since", "until", "function", "outcome")


class BadRequest(ValueError):
    """A request has a value that cannot be used. The message names it, and is shown to the viewer."""


class Query(NamedTuple):
    """What a viewer asks to see. Each field is a key of the query string, and `None` means no filter."""

    page: str = "overview"
    range: str | None = None
    since: float | None = None
    until: float | None = None
    """If `since` and `until` are given, they replace `range`, to which "Reset zoom" goes back."""
    function: str | None = None
    outcome: str | None = None
    deploy: str | None = None
    """On the Deploys page, the id of the deploy to show. "-" and a Unix time at which it ran may follow."""
    # The other fields are for the Calls page.
    source: str | None = None
    visitor: str | None = None
    group: str | None = None
    search: str | None = None
    sort: str = "newest"
    after: str | None = None
    """The cursor of a page of calls."""
    earlier: str | None = None
    """The cursors of the last few pages before that one, with a dot between them. The first page's is "0"."""
    call: str | None = None
    """The id of a call, or its first digits. That call is shown in place of the page."""

    @classmethod
    def parse(cls, text: object) -> Query:
        """Return the query in a query string. Unknown keys are ignored, since the Hub adds its own."""
        if not isinstance(text, str):
            raise BadRequest("query must be a query string.")
        pairs = parse_qsl(text.encode(errors="replace").decode().removeprefix("?"))
        values: dict[str, Any] = {key: value for key, value in pairs if key in cls._fields and value.strip()}
        for key, value in values.items():
            if len(value) > _MAX_VALUE_CHARS:
                raise BadRequest(f"{key} is longer than {_MAX_VALUE_CHARS} characters.")
        for key, allowed in (("range", RANGES), ("sort", SORTS)):
            if key in values and values[key] not in allowed:
                raise BadRequest(f"{key} must be one of {', '.join(allowed)}.")
        values |= {key: values[key].strip() for key in ("visitor", "search", "call") if key in values}
        if "deploy" in values:
            values.setdefault("page", "deploys")
        if "since" in values or "until" in values:
            values |= {key: _parse_time(key, values.get(key, "")) for key in ("since", "until")}
            if values["since"] >= values["until"]:
                raise BadRequest("The range must begin before it ends.")
        return cls(**values)

    @property
    def is_about_private_details(self) -> bool:
        """Whether the answer would tell something about one call, one visitor or an error's text."""
        return any((self.call, self.visitor, self.search, self.group))

    def link(self, **changes: Any) -> str:
        """Return the link to this query with some fields changed. It leads to the first page of results."""
        return self._replace(after=None, earlier=None, call=None)._replace(**changes)._as_link()

    def link_to_call(self, call_id: str | None) -> str:
        """Return the link that opens a call, or with `None` closes it. The place in the list is kept."""
        return self._replace(call=call_id)._as_link()

    def link_to_next(self, cursor: str) -> str:
        earlier = [*self._earlier_cursors(), self.after or _FIRST_PAGE][-_PAGES_BACK:]
        return self.link(after=cursor, earlier=".".join(earlier))

    def link_to_previous(self) -> str | None:
        if not (cursors := self._earlier_cursors()):
            return None
        cursor = cursors.pop()
        return self.link(after=None if cursor == _FIRST_PAGE else cursor, earlier=".".join(cursors) or None)

    def _earlier_cursors(self) -> list[str]:
        return self.earlier.split(".") if self.earlier else []

    def link_to(self, page: str, **changes: Any) -> str:
        """Return the link to another page. Only the time range, the function and the outcome are kept."""
        return Query(page, **{key: getattr(self, key) for key in _SELECTION}).link(**changes)

    def _as_link(self) -> str:
        given = {key: value for key, value in self._asdict().items() if value != self._field_defaults[key]}
        return "?" + urlencode(given)


def _parse_time(key: str, text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (at := float(text)) <= _LAST_TIME:
            return int(at) if at.is_integer() else at
    raise BadRequest(f"{key} must be a time from 1970 to 2241, in Unix seconds.")


def parse_zone(name: object) -> tzinfo:
    """Return the time zone that a browser has named, or UTC if there is no such zone."""
    try:
        return zoneinfo.ZoneInfo(str(name))
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        return timezone.utc
