"""Computes the numbers for the dashboard's tiles, tables and charts, for exactly the selected calls.

The numbers come from roll-ups (stored totals for each time slot), so the cost does not grow with the number
of calls. While the roll-ups are being rebuilt, older calls are missing from them. `is_complete` checks this.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from ..history import Store, slot_reads
from ..history.kinds import selected_kinds
from ..history.rows import SLOT_RETENTION_S, MemoryPeak
from ..history.selection import Selection
from .totals import PERCENTILES, RowArrays, Totals

__all__ = [
    "PERCENTILES",
    "Summary",
    "Totals",
    "is_complete",
    "last_success_at",
    "memory_peaks",
    "starts",
    "summarise",
]


class Summary(NamedTuple):
    whole: Totals
    by_step: list[Totals]
    by_function: dict[str, Totals]
    memory: dict[str, list[tuple[float | None, float | None]]]
    """For each function, the peak memory and the memory limit in each step."""


def summarise(store: Store, selection: Selection, edges: Sequence[float] | None = None) -> Summary:
    """Return the totals of the selected calls: for all of them, for each step and for each function.

    `edges` are the bounds of the steps, from `selection.since` to `selection.until`. `None` is one step.
    """
    edges = edges or (selection.since, selection.until)
    rows = slot_reads.read_totals(store, selection, edges)
    # The kinds are read last, so that they include that of a call that was stored meanwhile.
    arrays = RowArrays(rows, len(edges) - 1, selected_kinds(store, selection))
    (by_step, whole), by_function = arrays.by_step_and_whole(), arrays.by_function()
    return Summary(whole, by_step, by_function, arrays.memory([*by_function]))


def is_complete(store: Store, selection: Selection) -> bool:
    """Return whether the roll-ups count every call in the selection."""
    return store.rollups.complete_since() <= selection.since


def memory_peaks(store: Store, selection: Selection, step_s: float) -> list[MemoryPeak]:
    """Return each device's highest memory use in slots of about `step_s` seconds, oldest first.

    Older readings are kept only in wide slots. The first and last slot may reach beyond the selection.
    """
    now = time.time()
    narrowest = max(width for width in SLOT_RETENTION_S if width <= max(step_s, min(SLOT_RETENTION_S)))
    widths = [width for width in SLOT_RETENTION_S if width >= narrowest]
    peaks: list[MemoryPeak] = []
    until = selection.until
    for width, wider in zip(widths, [*widths[1:], None], strict=True):
        since = selection.since
        if wider is not None and since < now - SLOT_RETENTION_S[width]:
            since = math.ceil((now - SLOT_RETENTION_S[width]) / wider) * wider
        if since < until:
            peaks += _merged_peaks(store, width, max(1, int(step_s // width)) * width, since, until)
            until = since
    return sorted(peaks, key=lambda peak: (peak.at, peak.device))


def _merged_peaks(store: Store, width: int, merged_s: int, since: float, until: float) -> list[MemoryPeak]:
    merged = (
        "(SELECT max(at) + :width - min(at) AS span, min(at) AS first, device, max(used_mb) AS used,"
        " max(reserved_mb) AS reserved FROM levels WHERE width = :width AND at > :since - :width"
        " AND at < :until GROUP BY at / :merged, device)"
    )
    bounds = {"width": width, "merged": merged_s, "since": since, "until": until}
    return [*map(MemoryPeak._make, store.table("span, first, device, used, reserved", merged, **bounds))]


def starts(store: Store, selection: Selection, step_s: float) -> list[float]:
    """Return the times at which the app started, at most one for each `step_s` seconds."""
    first = (
        "SELECT min(at) FROM starts WHERE at >= :since AND at < :until"
        " GROUP BY CAST(at / :step AS INTEGER) ORDER BY 1"
    )
    return [at for (at,) in store.query(first, since=selection.since, until=selection.until, step=step_s)]


def last_success_at(store: Store) -> float | None:
    """Return when the latest successful call started. A rebuild may not have reached it yet."""
    latest = "SELECT max(started_at) FROM calls WHERE kind = number"
    ((at,),) = store.query(f"SELECT max(({latest})) FROM kinds WHERE outcome = 'ok'")
    return None if at is None else float(at)
