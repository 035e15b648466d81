"""The Failures page, which groups failed calls by cause and by line of code."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Collection
from typing import NamedTuple

from ...core.failures import subtype_of
from ...core.records import CAUSED_BY_VISITOR
from ...history import StoredCall
from ...insights import visitors
from ...insights.deploys import origins
from ...insights.explain.inputs import SharedInputs
from ...insights.failure_groups import FailureGroup, failure_groups
from ..charts import over_time
from ..rendering import render
from ..view import View

_MAX_BARS = 24
_MAX_FAULTS = 50
_MAX_REFUSALS = 15


class Row(NamedTuple):
    """A group of failures as it is listed. For a public viewer, it has no error type, place or call."""

    group: FailureGroup
    error_type: str
    place: str
    latest: StoredCall | None
    bars: list[int]
    link: str


def draw(view: View) -> str:
    return render(
        "pages/failures.html",
        view=view,
        charts=over_time,
        failure_rows=rows,
        count_callers=_callers,
        shared_inputs=SharedInputs,
        find_deploys=origins.began_in,
    )


def _callers(view: View) -> dict[str, int]:
    return visitors.visitors_by_group(view.store, view.selection) if view.is_maintainer else {}


def rows(view: View, limit: int | None = None) -> tuple[list[Row], int]:
    """Return the rows to list, with the app's own faults first, and how many more groups there are."""
    view.require_totals()
    groups = failure_groups(view.store, view.selection, view.steps.edges)
    if not view.is_maintainer:
        groups = _without_details(groups)
    faults = [group for group in groups if group.outcome not in CAUSED_BY_VISITOR]
    refusals = [group for group in groups if group.outcome in CAUSED_BY_VISITOR]
    listed = (faults[:_MAX_FAULTS] + refusals[:_MAX_REFUSALS])[:limit]
    messages, places = view.source.messages(), {group.place for group in groups}
    latest = {call.id: messages.restore(call) for call in view.store.calls_by_id(g.last_id for g in listed)}
    found = [_row(view, group, latest.get(group.last_id), places) for group in listed]
    return found, len(groups) - len(listed)


def _row(view: View, group: FailureGroup, latest: StoredCall | None, places: Collection[str]) -> Row:
    # For most outcomes, the error's type would only repeat the outcome.
    has_own_type = group.outcome in ("error", "rejected") or subtype_of(group.error_type)
    per_bar = math.ceil(len(group.trend) / _MAX_BARS)
    # A public viewer's group has no key. It is all the calls of one function and outcome.
    calls = {"group": group.key} if group.key else {"function": group.function, "outcome": group.outcome}
    return Row(
        group,
        group.error_type if has_own_type else "",
        shorten_place(group.place, places),
        latest,
        [sum(group.trend[start : start + per_bar]) for start in range(0, len(group.trend), per_bar)],
        view.query.link_to("calls", **calls),
    )


def shorten_place(place: str, places: Collection[str]) -> str:
    """Return a place in the code with as few folders as tell its file from the other places' files."""

    def file_of(each: str) -> list[str]:
        return re.split(r"[/\\]", each.rpartition(":")[0])

    own, depth = file_of(place), 1
    others = [other for other in map(file_of, places) if other != own]
    while depth < len(own) and any(other[-depth:] == own[-depth:] for other in others):
        depth += 1
    return place and f"{'/'.join(own[-depth:])}:{place.rpartition(':')[2]}"


def _without_details(groups: list[FailureGroup]) -> list[FailureGroup]:
    """Merge the groups by function and outcome, and drop everything that is only for maintainers."""
    merged: dict[tuple[str, str], FailureGroup] = {}
    for group in groups:
        key = group.function, group.outcome
        group = group._replace(key="", error_type="", place="", cause="", last_id="")
        if (other := merged.get(key)) is not None:
            group = group._replace(
                calls=group.calls + other.calls,
                first_at=min(group.first_at, other.first_at),
                last_at=max(group.last_at, other.last_at),
                trend=list(map(operator.add, group.trend, other.trend)),
            )
        merged[key] = group
    return list(merged.values())
