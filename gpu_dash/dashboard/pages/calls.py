"""The Calls page, which searches, filters and sorts all stored calls."""

from __future__ import annotations

from ...core import call_ids
from ...core.records import SOURCES
from ...history import StoredCall, search
from ...history.kinds import kind_of
from ..rendering import Unavailable, render
from ..view import View

PAGE_SIZE = 25


def draw(view: View) -> str:
    return render(
        "pages/calls.html", view=view, find=_find, unstored=_unstored, sources=SOURCES, place_of=_place_of
    )


def _place_of(call: StoredCall) -> str:
    return kind_of(call).place


def calls_with_id(view: View, text: str) -> list[StoredCall]:
    """Return the calls whose id begins with `text`, from all of history, whatever is selected."""
    start = call_ids.id_in(text) or text
    calls = search.calls_with_id(view.store, start, PAGE_SIZE)
    calls = calls or [call for call in _unstored(view) if call.id.startswith(start)]
    return list(map(view.source.messages().restore, calls))


def _find(view: View) -> tuple[list[StoredCall], str | None, bool]:
    """Return one page of calls, the cursor of the next page, and whether the calls were found by their id."""
    query = view.query
    if query.search and call_ids.id_in(query.search) and (calls := calls_with_id(view, query.search)):
        return calls, None, True
    try:
        calls, after = search.find_calls(view.store, view.call_filter, query.sort, query.after, PAGE_SIZE)
    except ValueError:
        raise Unavailable("This link's place in the list is not valid. Search again.") from None
    return list(map(view.source.messages().restore, calls)), after, False


def _unstored(view: View) -> list[StoredCall]:
    """Return the latest calls that are only in memory, because the store cannot be written."""
    engine = view.source.engine
    if engine is None or engine.history.local.problem is None:
        return []
    records = engine.history.recent(PAGE_SIZE)
    stored = {call.id for call in view.store.calls_by_id(record.id for record in records)}
    return [StoredCall.from_record(record) for record in records if record.id not in stored]
