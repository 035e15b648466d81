"""The Visitors page: how many callers there are, what they met, and who uses the most GPU time."""

from __future__ import annotations

from datetime import datetime, timezone

from ...core.clock import DAY_S
from ...insights import visitors
from ..rendering import render
from ..sources import DataSource
from ..view import View


def is_offered(source: DataSource) -> bool:
    return source.engine is None or source.engine.settings.count_visitors


def draw(view: View) -> str:
    view.require_totals()
    found = visitors.count_visitors(view.store, view.selection)

    def link_to_day(day: float, page: str = "calls", **changes: object) -> str:
        since, until = max(day, view.selection.since), min(day + DAY_S, view.selection.until)
        return view.query.link_to(page, since=since, until=until, **changes)

    return render("pages/visitors.html", view=view, found=found, link_to_day=link_to_day, name_day=_name_day)


def _name_day(day: float) -> str:
    date = datetime.fromtimestamp(day, timezone.utc)
    return f"{date:%a} {date.day} {date:%b %Y}"
