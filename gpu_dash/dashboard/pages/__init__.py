"""Lists the dashboard's pages. Each has a module here that gathers its data, and a template that shows it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..query import BadRequest, Query
from ..sources import DataSource
from ..view import View
from . import call, calls, deploys, failures, functions, overview, resources, settings, visitors


class Page(NamedTuple):
    title: str
    draw: Callable[[View], str]
    is_private: bool = False
    """Whether only maintainers may see it."""
    live_panels: tuple[str, ...] = ()
    """The panels of live.py that have a place in it. They are refreshed apart from the page."""
    shows_history: bool = True
    is_offered: Callable[[DataSource], bool] = lambda source: True
    """Returns whether the page can have anything to show in this environment."""


_LIVE_PANELS = ("running", "devices", "storage")

PAGES = {
    "overview": Page("Overview", overview.draw, live_panels=_LIVE_PANELS),
    "calls": Page("Calls", calls.draw),
    "failures": Page("Failures", failures.draw),
    "functions": Page("Functions", functions.draw),
    "resources": Page("Resources", resources.draw, live_panels=_LIVE_PANELS),
    "deploys": Page("Deploys", deploys.draw, is_private=True),
    "visitors": Page("Visitors", visitors.draw, is_private=True, is_offered=visitors.is_offered),
    "settings": Page(
        "Settings", settings.draw, is_private=True, shows_history=False, is_offered=settings.is_offered
    ),
}
_ONE_CALL = Page("Call", call.draw, is_private=True)


def page_for(query: Query) -> Page:
    if query.page not in PAGES:
        raise BadRequest(f"page must be one of {', '.join(PAGES)}.")
    return PAGES[query.page] if query.call is None else _ONE_CALL
