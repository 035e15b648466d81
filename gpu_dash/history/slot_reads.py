"""Reads the roll-ups for exact time ranges.

A range is covered by the widest slots that fit inside it. The calls in what is left, at its two ends, are
read one by one. So are those in a slot that pruning has cut, because that slot still counts deleted calls.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from . import call_table, rollups
from .rollups import ANY_FAILURE, ANY_FAULT, SlotTotals
from .selection import FAULTS, Selection
from .store import Store

Span = tuple[float, float]

_FAR_S = 1e15
"""Infinite bounds are replaced with this many seconds before or after 1970."""
_RUNS_PER_READ = 100
"""The store is locked for one read at a time, which takes a few ms."""
_CALLS_PER_READ = 1000
_Call: Any = collections.namedtuple("_Call", (*rollups.FIELDS_READ, "kind"))  # type: ignore[misc]
_BLOBS = {
    "kinds": "kinds",
    "run_times": "run_times",
    "masks": f"substr(figures, 1, {rollups.MASK_BYTES})",
    "figures": f"substr(figures, {rollups.MASK_BYTES + 1})",
}
_RUNS = (
    "json_each(:runs) CROSS JOIN slots ON width = json_extract(value, '$[0]')"
    " AND outcome = json_extract(value, '$[1]')"
    " AND at >= json_extract(value, '$[2]') AND at < json_extract(value, '$[3]')"
    " AND (:function IS NULL OR function = :function)"
)


class Cover(NamedTuple):
    """The parts that together hold exactly the calls between some edges."""

    runs: list[tuple[int, int, int, int]]
    """The step, the width, the start and the end of each run of whole slots."""
    rest: list[Span]
    """The time ranges that no slot fits in."""


def cover(store: Store, edges: Sequence[float], widths: Sequence[int] = rollups.WIDTHS) -> Cover:
    """Return the cover of the steps between `edges`. It leaves out calls that a rebuild has not reached."""
    complete_since, usable_since = store.rollups.complete_since(), store.rollups.usable_since()
    result = Cover([], [])
    firsts = {width: math.ceil(max(usable_since[width], -_FAR_S)) for width in widths}

    def split(step: int, since: float, until: float, level: int) -> None:
        for width in widths[level::-1] if level >= 0 else ():
            level -= 1
            first = -(-max(math.ceil(since), firsts[width]) // width) * width
            if first + width <= until:
                result.runs.append((step, width, first, end := int(until // width) * width))
                if since < first:
                    split(step, since, first, level)
                if (since := end) == until:
                    return
        if since < until:
            joins_last = bool(result.rest) and result.rest[-1][1] == since
            result.rest.append((result.rest.pop()[0] if joins_last else since, until))

    for step, (since, until) in enumerate(itertools.pairwise(edges)):
        since, until = max(since, complete_since, -_FAR_S), min(until, _FAR_S)
        if since < until:
            split(step, since, until, len(widths) - 1)
    return result


def split_span(store: Store, span: Span, calls: int, backward: bool = False) -> Iterator[Span]:
    """Yield consecutive parts of a time range, each with about `calls` calls at most."""
    since, until = span
    next_cut = (
        "SELECT started_at FROM calls WHERE started_at > :since AND started_at < :until"
        f" ORDER BY 1 {'DESC' if backward else 'ASC'} LIMIT 1 OFFSET {calls}"
    )
    while rows := store.query(next_cut, since=since, until=until):
        ((cut,),) = rows
        yield (cut, until) if backward else (since, cut)
        since, until = (since, cut) if backward else (cut, until)
    yield since, until


class PackedRows(NamedTuple):
    """Rows of totals, column by column. `SlotTotals.pack` gives the formats."""

    steps: list[int]
    kind_bytes: list[int]
    """The length of each row's part of `kinds`."""
    run_time_bytes: list[int]
    kinds: bytearray
    masks: bytearray
    figures: bytearray
    """What follows each row's mask."""
    run_times: bytearray


def read_totals(
    store: Store, selection: Selection, edges: Sequence[float], failure_counts_only: bool = False
) -> PackedRows:
    """Return rows that count each selected call between `edges` once. A row has calls of one function.

    With `failure_counts_only`, successful calls are left out, and only the kinds are read.
    """
    rows, parts = PackedRows([], [], [], *(bytearray() for _ in range(4))), cover(store, edges)
    if parts.runs:
        _read_slots(store, selection, parts, failure_counts_only, rows)
    condition, parameters = selection.filters_as_sql()
    source = (
        "calls INDEXED BY calls_by_time WHERE started_at >= :since AND started_at < :until"
        f" AND kind IS NOT NULL AND {condition} AND NOT (:failed AND outcome = 'ok')"
    )
    for span in parts.rest:
        for since, until in split_span(store, span, _CALLS_PER_READ):
            found = call_table.select_fields(
                store,
                _Call._fields,
                source,
                since=since,
                until=until,
                failed=failure_counts_only,
                **parameters,
            )
            _count_calls([*map(_Call._make, found)], edges, failure_counts_only, rows)
    return rows


def _read_slots(
    store: Store, selection: Selection, parts: Cover, counts_only: bool, rows: PackedRows
) -> None:
    condition, parameters = selection.filters_as_sql()
    selected = f"(SELECT DISTINCT outcome FROM kinds WHERE {condition})"
    each = [outcome for (outcome,) in store.table("outcome", selected, **parameters)]
    combined = {None: ["ok", ANY_FAILURE], FAULTS: [ANY_FAULT]}.get(selection.outcome, each)
    runs = [
        (width, outcome, since, until, step)
        for step, width, since, until in parts.runs
        for outcome in (combined if width >= rollups.COMBINED_FROM_WIDTH else each)
        if not (counts_only and outcome == "ok")
    ]
    blobs = {"kinds": "kinds"} if counts_only else _BLOBS
    columns = ["json_group_array(key)", *(f"json_group_array(length({name}))" for name in [*blobs][:2])]
    columns += [f"coalesce(group_concat(hex({sql}), ''), '')" for sql in blobs.values()]
    # Another version that shares the store may have changed the layout since `cover` checked it.
    select = f"SELECT {', '.join(columns)} FROM {_RUNS} WHERE (SELECT layout FROM rollup_state) = :layout"
    for start in range(0, len(runs), _RUNS_PER_READ):
        some = runs[start : start + _RUNS_PER_READ]
        ((indexes, *texts),) = store.query(
            select, runs=json.dumps(some), function=selection.function, layout=rollups.LAYOUT
        )
        rows.steps.extend([some[index][-1] for index in json.loads(indexes)])
        for lengths, text in zip((rows.kind_bytes, rows.run_time_bytes), texts[: -len(blobs)], strict=False):
            lengths += json.loads(text)
        for name, text in zip(blobs, texts[-len(blobs) :], strict=True):
            getattr(rows, name).extend(bytes.fromhex(text))


def _count_calls(calls: list[Any], edges: Sequence[float], counts_only: bool, rows: PackedRows) -> None:
    groups = collections.defaultdict(list)
    for call in calls:
        step = bisect.bisect_right(edges, call.started_at, 1, len(edges) - 1) - 1
        groups[step, call.function].append((call, call.kind))
    for (step, _), group in groups.items():
        kinds, figures, run_times = SlotTotals.count(group).pack()
        rows.steps.append(step)
        rows.kind_bytes.append(len(kinds))
        rows.kinds.extend(kinds)
        if not counts_only:
            rows.run_time_bytes.append(len(run_times))
            rows.masks.extend(figures[: rollups.MASK_BYTES])
            rows.figures.extend(figures[rollups.MASK_BYTES :])
            rows.run_times.extend(run_times)
