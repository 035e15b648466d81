"""One refresh of the tab: what this viewer may see, gathered into one answer."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable
from typing import Any

from ..engine import Engine
from ..history import Store
from ..insights import summaries
from ..records import CallRecord
from . import charts, panels
from .access import Access, Role

RANGES = {"15 min": 900, "1 hour": 3600, "24 hours": 86_400, "7 days": 604_800}
_RECENT_ROWS = 20

log = logging.getLogger("gpu_dash")


class View:
    def __init__(self, engine: Engine, access: Access) -> None:
        self._engine = engine
        self._access = access
        self._warned: set[str] = set()

    def answer(self, query: object, request: Any) -> dict[str, Any]:
        """`query` is whatever a client sent, so nothing in it is trusted."""
        asked = query if isinstance(query, dict) else {}
        role = self._access.role(asked.get("token"), request)
        answer: dict[str, Any] = {"role": role.value, "help": self._access.how_to_get_in()}
        if role is Role.STRANGER:
            return answer
        engine, maintainer = self._engine, role is Role.MAINTAINER
        span = asked["range"] if asked.get("range") in list(RANGES) else next(iter(RANGES))
        store, calls, readings = engine.history.store(), engine.calls(), functools.cache(engine.readings)
        window = functools.cache(lambda: summaries.window(store, RANGES[span], time.time()))
        counts = functools.cache(lambda: summaries.counts(store, window()))
        parts: dict[str, Callable[[], str]] = {
            "environment": lambda: panels.environment(engine, readings(), maintainer),
            "tiles": lambda: panels.tiles(counts(), span, calls, engine.max_concurrent),
            "live": lambda: panels.live(calls),
            "devices": lambda: panels.devices(readings(), engine.dispatcher.reserved_mb),
            "recent": lambda: panels.recent(self._recent(store), maintainer),
        }
        answer["panels"] = {name: self._safely(name, draw) or panels.BROKEN for name, draw in parts.items()}
        if asked.get("charts", True):
            figures: dict[str, Callable[[], charts.Figure]] = {
                "calls": lambda: charts.calls(counts(), window()),
                "time": lambda: charts.run_time(summaries.run_times(store, window()), window()),
                "peak": lambda: charts.peak_memory(summaries.peaks(store, window()), window()),
                "memory": lambda: charts.device_memory(summaries.levels(store, window()), window()),
            }
            answer["charts"] = {name: self._safely(f"{name} chart", draw) for name, draw in figures.items()}
        return answer

    def _recent(self, store: Store) -> list[CallRecord]:
        """The store has the calls from before a restart, and memory has the error text."""
        records = [*store.latest_calls(_RECENT_ROWS), *self._engine.history.recent(_RECENT_ROWS * 3)]
        unique = {record.id: record for record in records}
        return sorted(unique.values(), key=lambda record: -record.started_at)[:_RECENT_ROWS]

    def _safely(self, name: str, draw: Callable[[], Any]) -> Any:
        try:
            return draw()
        except Exception:
            if name not in self._warned:
                self._warned.add(name)
                log.exception("The Stats tab could not draw its %s.", name)
            return None
