"""Groups failed calls by function, outcome, error type, line of code and known cause."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..history import Store, slot_reads
from ..history.kinds import Kind, selected_kinds
from ..history.selection import Selection
from .health import RECENT_S
from .totals import KindCounts

_FIRST_AND_LAST = """(
    SELECT value AS number, calls.id, started_at,
        (SELECT min(started_at) FROM calls WHERE kind = value AND started_at >= :counted_since) AS first_at
    FROM json_each(:numbers) LEFT JOIN calls ON calls.rowid = (
        SELECT rowid FROM calls WHERE kind = value AND started_at >= :since AND started_at < :until
        ORDER BY started_at DESC LIMIT 1
    )
)"""


class FailureGroup(NamedTuple):
    key: str
    """A short hash of the next five fields. It is the same in every process and store."""
    function: str
    outcome: str
    error_type: str
    place: str
    """The innermost line of the app's own code, such as "/app/app.py:41 in generate", or ""."""
    cause: str
    """The slug of a known error, or ""."""
    calls: int
    first_at: float
    """When the group's oldest stored call started, which may be before the selection."""
    last_at: float
    last_id: str
    trend: list[int]
    """The number of calls in each step."""


def failure_groups(
    store: Store, selection: Selection, edges: Sequence[float] | None = None
) -> list[FailureGroup]:
    """Return the groups of the selected calls. Groups with a recent call come first, then the most frequent.

    Cancelled calls are left out, unless the selection asks for them. `edges` is as in `summarise`.
    """
    edges = edges or (selection.since, selection.until)
    rows = slot_reads.read_totals(store, selection, edges, failure_counts_only=True)
    if not rows.steps:
        return []
    kinds = {
        number: kind
        for number, kind in selected_kinds(store, selection).items()
        if kind.outcome != "ok" and (kind.outcome != "cancelled" or selection.outcome == "cancelled")
    }
    key_of = {number: kind.group_key() for number, kind in kinds.items()}
    counts = KindCounts(rows)
    keys, labels = counts.label(key_of)
    table = counts.table(np.array(rows.steps), len(edges) - 1, labels, len(keys))
    trends = {key: trend for key, trend in zip(keys, table.T.tolist(), strict=True) if any(trend)}
    firsts: dict[str, float] = {}
    lasts: dict[str, tuple[float, str, Kind]] = {}
    for number, first_at, last_id, last_at in store.table(
        "number, quote(first_at), id, quote(started_at)",
        _FIRST_AND_LAST,
        numbers=json.dumps([number for number, key in key_of.items() if key in trends]),
        counted_since=store.rollups.complete_since(),
        since=selection.since,
        until=selection.until,
    ):
        key = key_of[number]
        if first_at != "NULL":
            firsts[key] = min(float(first_at), firsts.get(key, np.inf))
        if last_id is not None and (key not in lasts or float(last_at) > lasts[key][0]):
            lasts[key] = float(last_at), last_id, kinds[number]
    groups = [
        FailureGroup(key, *kind[:4], kind.cause, sum(trends[key]), firsts[key], last_at, last_id, trends[key])
        for key, (last_at, last_id, kind) in lasts.items()
    ]
    recent_since = time.time() - RECENT_S
    return sorted(groups, key=lambda group: (group.last_at < recent_since, -group.calls, -group.last_at))
