"""Defines `View`, which gives a page the figures of one viewer's selection."""

from __future__ import annotations

import math
import time
from datetime import tzinfo
from functools import cached_property

from ..history import Store, StoredCall
from ..history.search import CallFilter
from ..history.selection import Selection
from ..insights import steps, summaries
from ..insights.advice import Advice
from ..insights.deploys import timeline
from .query import RANGES, Query
from .rendering import Unavailable
from .sources import DataSource

_SHORTEST_CHART_S = 120


class View:
    """One drawing of a page. A figure is read on first use, so a page reads only what it shows."""

    def __init__(self, source: DataSource, query: Query, zone: tzinfo, is_maintainer: bool) -> None:
        self.source, self.query, self.zone, self.is_maintainer = source, query, zone, is_maintainer
        self.range = RANGES[query.range or source.default_range]

    @cached_property
    def store(self) -> Store:
        return self.source.store()

    @cached_property
    def selection(self) -> Selection:
        query = self.query
        if query.since is not None and query.until is not None:
            return Selection(query.since, query.until, query.function, query.outcome)
        # Leaving out the time before history began changes no figure, and lets a young app fill its charts.
        first_at, now = self.store.first_at(), time.time()
        since = max(now - self.range.span_s, min(first_at or now, now - _SHORTEST_CHART_S))
        return Selection(since, now, query.function, query.outcome)

    @cached_property
    def call_filter(self) -> CallFilter:
        query, text = self.query, self.query.search or ""
        in_memory = self.source.messages().search(text) if text else []
        return CallFilter(self.selection, query.source, query.visitor, query.group, text, in_memory)

    @cached_property
    def steps(self) -> steps.Steps:
        return steps.steps_for(self.store, self.selection, self.zone)

    @cached_property
    def summary(self) -> summaries.Summary:
        # This is checked before and after reading, because a rebuild may end or begin in between.
        self.require_totals()
        summary = summaries.summarise(self.store, self.selection, self.steps.edges)
        self.require_totals()
        return summary

    @cached_property
    def starts(self) -> list[float]:
        """The times of the restarts, without those that share a step with a deploy."""
        step_s = self.steps.step_s
        deployed = {at // step_s for at, _ in self.deploy_marks}
        return [
            at for at in summaries.starts(self.store, self.selection, step_s) if at // step_s not in deployed
        ]

    @cached_property
    def deploys(self) -> list[timeline.Deploy]:
        return timeline.read(self.store)

    @cached_property
    def deploy_marks(self) -> list[tuple[float, str]]:
        """The time and id of the last deploy in each step. A public viewer gets no ids."""
        since, until = self.selection.since, self.selection.until
        found = [
            (each.started_at, each.id) for each in self.deploys[::-1] if since <= each.started_at < until
        ]
        marks = {at // self.steps.step_s: (at, deploy if self.is_maintainer else "") for at, deploy in found}
        return list(marks.values())

    def deploy_of(self, call: StoredCall) -> timeline.Deploy | None:
        return timeline.find(self.deploys, call.deploy, call.started_at)

    def link_to_deploy(self, deploy: timeline.Deploy | timeline.Mention) -> str:
        return self.query.link_to("deploys", deploy=deploy.key, function=None, outcome=None)

    @property
    def range_name(self) -> str:
        if self.query.since is not None:
            return "in the chosen range"
        return "in all of history" if self.range.span_s == math.inf else f"last {self.range.label}"

    @property
    def advice(self) -> list[Advice]:
        report = self.source.advice(self.store)
        return [item for item in report.advice if self.query.function in (None, item.function)]

    @property
    def has_gpu(self) -> bool:
        return self.source.engine is not None and bool(self.source.engine.gpus)

    @property
    def device_kind(self) -> str:
        """The kind of device whose seconds are shown as the cost: "gpu" or "cpu"."""
        return "gpu" if self.has_gpu or self.summary.whole.sums["gpu_s"] else "cpu"

    def require_totals(self) -> None:
        """Raise Unavailable if the roll-ups do not yet count every selected call."""
        if not summaries.is_complete(self.store, self.selection):
            raise Unavailable(
                "History is being upgraded. The figures for this range will appear when it is done."
            )
