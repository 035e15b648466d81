"""Draws and caches an overview: the Stats tab's history panels and charts for one time range.

With the cache, many viewers cost no more than one viewer.
"""

from __future__ import annotations

import functools
import itertools
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from ..core.call_state import CallSpec
from ..core.records import CallRecord
from ..history import Store, StoredCall
from ..insights import summaries
from . import markup
from .panels import advice, failures, tables, timeline
from .panels.charts import Charts, figure


class Range(NamedTuple):
    span_s: int
    fresh_s: float
    """How long a cached overview of this range is reused, even if calls have ended since."""


RANGES = {
    "15 min": Range(900, 1),
    "1 hour": Range(3600, 5),
    "6 hours": Range(21_600, 10),
    "24 hours": Range(86_400, 10),
    "7 days": Range(7 * 86_400, 15),
    "30 days": Range(30 * 86_400, 15),
    "90 days": Range(90 * 86_400, 15),
}
_IDLE_FRESH_S = 5
_LONGEST_FRESH_S = 60
_VIEWED_WITHIN_S = 3
_JITTER_S = 0.05
_MAX_CACHED = 32
_WAIT_S = 2
_RECENT_ROWS = 15
_TIMELINE_CALLS = 60
_UPGRADING = "History is being upgraded. The figures for this range will appear when it is done."
_CHARTS_OF_ROLLUPS = ("calls", "percentiles", "phases", "peaks", "seconds")


class HistorySource(Protocol):
    revision: int

    def store(self) -> Store: ...
    def recent(self, limit: int) -> list[CallRecord]: ...
    def error_texts(self) -> dict[str, str | None]: ...


class Overview(NamedTuple):
    version: str
    made_at: float
    revision: int
    panels: dict[bool, dict[str, str]]
    """The HTML of each panel: under True for a maintainer, and under False for anyone else."""
    charts: dict[str, Any]


class Overviews:
    def __init__(
        self,
        history: HistorySource,
        declared: dict[str, CallSpec],
        has_gpu: Callable[[], bool],
        adviser: advice.Adviser,
    ) -> None:
        self._adviser = adviser
        self.names: list[str] = []
        self.last_success_at: float | None = None
        self._history, self._declared, self._has_gpu = history, declared, has_gpu
        self._cached: dict[tuple[str, str | None], Overview] = {}
        self._asked_at: dict[tuple[str, str | None], float] = {}
        self._drawing = threading.Lock()
        self._versions = itertools.count(int.from_bytes(os.urandom(4), "big"))

    def fresh(self, span: str, function: str | None) -> Overview | None:
        """Return the cached overview, unless it is too old to reuse."""
        if (cached := self._cached.get((span, function))) is None:
            return None
        self._asked_at[span, function] = now = time.monotonic()
        fresh_s = RANGES[span].fresh_s
        if fresh_s > 1:  # With more overviews in view, each is redrawn less often, for the same total cost.
            watched = sum(now - at < _VIEWED_WITHIN_S for at in self._asked_at.copy().values())
            fresh_s = min(_LONGEST_FRESH_S, fresh_s * watched)
        fresh_s = max(fresh_s, _IDLE_FRESH_S if cached.revision == self._history.revision else 0)
        return cached if now < cached.made_at + fresh_s - _JITTER_S else None

    def latest(self, span: str, function: str | None) -> Overview | None:
        return self._cached.get((span, function))

    def draw(self, span: str, function: str | None) -> None:
        """Draw an overview into the cache. If the disk hangs, one thread waits, and the others give up."""
        key = span, function
        if self.fresh(*key) is None and self._drawing.acquire(timeout=0 if key in self._cached else _WAIT_S):
            try:
                if self.fresh(*key) is None and (
                    drawn := markup.try_drawing("history", lambda: self._draw(*key))
                ):
                    if len(self._cached) >= _MAX_CACHED:
                        self._cached.clear()
                        self._asked_at.clear()
                    self._cached[key] = drawn
            finally:
                self._drawing.release()

    def _draw(self, span: str, function: str | None) -> Overview:
        made_at, revision, store = time.monotonic(), self._history.revision, self._history.store()
        window = summaries.window(store, RANGES[span].span_s, time.time())
        was_complete = summaries.is_complete(store, window)
        summary = summaries.summarise(store, window, function)
        groups = summaries.failures(store, window, function)
        # This is checked before and after reading, because a rebuild may end or begin in between.
        is_complete = was_complete and summaries.is_complete(store, window)
        texts = self._history.error_texts()
        latest = summaries.latest_call_of_each(store, failures.listed(groups))
        latest = {key: with_error_text(call, texts) for key, call in latest.items()}
        recent = [with_error_text(call, texts) for call in self._recent(store, function, window.since)]
        declared = {name: spec for name, spec in self._declared.copy().items() if function in (None, name)}
        self.names = sorted(store.function_names() | self._declared.copy().keys())[:500]
        self.last_success_at = summaries.last_success_at(store)
        shared = markup.panels(
            {
                "tiles": lambda: tables.tiles(summary.whole, span),
                "cost": lambda: tables.cost_tiles(summary.whole, self._has_gpu()),
                "functions": lambda: tables.functions(summary.by_function, declared),
                "learned": lambda: self._adviser.learned(function),
            }
        )
        panels = {
            maintainer: shared
            | markup.panels(
                {
                    "failures": functools.partial(failures.panel, groups, latest, maintainer),
                    "recent": functools.partial(tables.recent, recent[:_RECENT_ROWS], maintainer),
                }
            )
            for maintainer in (True, False)
        }
        # Advice quotes error types, places in the code and settings.
        panels[True] |= markup.panels({"advice": lambda: self._adviser.advice(store, function)})
        panels[False]["advice"] = markup.empty("Maintainers get advice here, on quota and memory.")
        peaks, starts = summaries.memory_peaks(store, window), summaries.starts(store, window)
        charts = Charts(window, summary, peaks, starts)
        names = (*_CHARTS_OF_ROLLUPS, "device", "host")
        figures = {name: markup.try_drawing(f"{name} chart", getattr(charts, name)) for name in names}
        figures["timeline"] = markup.try_drawing("timeline", lambda: timeline.figure(recent))
        predicted = store.predicted_calls(advice.PLOTTED_CALLS, function, window.since)
        figures["predicted"] = markup.try_drawing("predictions", lambda: advice.figure(predicted))
        if not is_complete:
            notes = dict.fromkeys(("tiles", "functions", "failures"), markup.empty(_UPGRADING)) | {"cost": ""}
            panels = {maintainer: drawn | notes for maintainer, drawn in panels.items()}
            figures |= dict.fromkeys(_CHARTS_OF_ROLLUPS, figure([], "", _UPGRADING))
        return Overview(str(next(self._versions)), made_at, revision, panels, figures)

    def _recent(self, store: Store, function: str | None, since: float) -> list[StoredCall]:
        """Return the latest calls, newest first, including any that a failing disk has left in memory."""
        in_memory = (r for r in self._history.recent(_TIMELINE_CALLS) if function in (None, r.function))
        calls = {
            record.id: StoredCall.from_record(record) for record in in_memory if record.started_at >= since
        }
        calls |= {call.id: call for call in store.latest_calls(_TIMELINE_CALLS, function, since)}
        return sorted(calls.values(), key=lambda call: -call.started_at)[:_TIMELINE_CALLS]


def with_error_text(call: StoredCall, texts: dict[str, str | None]) -> StoredCall:
    """Return the call with its error message, if that is still in memory.

    By default, error messages are not written to the store.
    """
    return call._replace(error=texts[call.id]) if call.id in texts else call
