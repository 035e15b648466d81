"""The panels and the chart about quota: the advice, and what `duration="auto"` has learned."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from html import escape

from ...durations.bounds import CUT_SHORT, MIN_CALLS
from ...durations.learner import Learner
from ...history import Store, StoredCall
from ...insights.advice import Advice, App, Report, items, report
from .. import formatting, markup
from . import charts

PLOTTED_CALLS = 300
_FRESH_S = 2, 60
"""A report is reused for 1,000 times as long as it took to make, within these bounds in seconds."""


class Adviser:
    """Draws the advice. It caches one report for all time ranges and viewers."""

    def __init__(self, app: Callable[[], App], learners: Callable[[], dict[str, Learner]]) -> None:
        self._app, self._learners = app, learners
        self._report = Report([], [])
        self._stale_at = -math.inf

    def advice(self, store: Store, function: str | None) -> str:
        if time.monotonic() >= self._stale_at:
            began = time.thread_time()
            self._report = report(store, self._app())
            cost_s = time.thread_time() - began
            self._stale_at = time.monotonic() + max(_FRESH_S[0], min(_FRESH_S[1], 1000 * cost_s))
        shown = [item for item in self._report.advice if function is None or item.function == function]
        notes = "".join(f'<p class="gd-note">{escape(note)}</p>' for note in self._report.notes)
        return "".join(map(_item, shown)) + notes or markup.empty("The calls so far suggest no change.")

    def learned(self, function: str | None) -> str:
        rows = [
            f'<div class="gd-learned">{markup.name(name)}<p>{escape(_state(own))}</p></div>'
            for name, own in sorted(self._learners().items())
            if function in (None, name)
        ]
        return "".join(rows) or markup.empty(
            'The model that duration="auto" learns for each function will appear here.'
        )


def _item(item: Advice) -> str:
    who = markup.name(item.function) if item.function else "<span>The app</span>"
    gain, paste = "", escape(item.paste or "")
    where = paste and f"<p>In {escape(item.paste_in)}:</p><pre>{paste}</pre>"
    if item.runs_a_day:
        before, after = map(items.runs, item.runs_a_day["anonymous"])
        gain = f"about {before} \N{RIGHTWARDS ARROW} {after} runs a day, if anonymous"
    return (
        f'<details class="gd-advice" data-key="{escape(f"{item.kind} {item.function}")}"><summary>{who}'
        f"<b>{escape(item.title)}</b><code>{paste}</code><small>{gain}</small></summary>"
        f"<p>{escape(item.evidence)}</p>{where}"
        f"<p><b>Estimate.</b> {escape(item.effect)}</p>{_tiers(item)}</details>"
    )


def _tiers(item: Advice) -> str:
    if not item.runs_a_day:
        return ""
    head = ["Estimated runs a day", *(items.TIER_NAMES[tier] for tier in item.runs_a_day)]
    sides = zip(("now", "after"), zip(*item.runs_a_day.values(), strict=True), strict=True)
    return markup.table(head, (markup.row(side, [side, *map(items.runs, counts)]) for side, counts in sides))


def _state(learner: Learner) -> str:
    model = learner.model
    if model is None:
        return f"It asks for its default until it has {MIN_CALLS} completed calls. It has {learner.calls}."
    backoff = ""
    if learner.backoff > 1:
        backoff = f" A call was cut short, so for now it asks for {learner.backoff} times that."
    return f"{model.describe()} From its last {model.calls:,} calls.{backoff}"


def figure(calls: list[StoredCall]) -> charts.Figure:
    """Plot actual against predicted times.

    Calls that were cut short get a different marker, because they needed more time than is shown.
    """
    whole = [call for call in calls if call.outcome == "ok"]
    names = sorted({call.function for call in whole})[: len(formatting.SERIES)]
    traces = [
        _points(charts.text(name, 24), [call for call in whole if call.function == name], colour, "circle")
        for name, colour in zip(names, formatting.SERIES, strict=False)
    ]
    if cut := [call for call in calls if call.outcome in CUT_SHORT]:
        traces.append(_points("cut short: at least", cut, formatting.colour("error"), "triangle-up"))
    if traces:
        ends = [0, max(value for trace in traces for value in trace["x"])]
        line = {"color": charts.WAIT, "width": 1, "dash": "dot"}
        traces.append(
            {"name": "as predicted", "mode": "lines", "x": ends, "y": ends, "line": line, "hoverinfo": "skip"}
        )
    axis = {
        "type": "linear",
        "title": {"text": "predicted seconds"},
        "rangemode": "tozero",
        "fixedrange": True,
    }
    empty = 'Calls with duration="auto" will be plotted here, once it makes predictions.'
    return charts.figure(traces, "actual seconds", empty, xaxis=axis, hovermode="closest")


def _points(name: str, calls: list[StoredCall], colour: str, symbol: str) -> charts.Figure:
    return {
        "name": name,
        "mode": "markers",
        "x": [float(f"{call.predicted_s or 0:.4g}") for call in calls],
        "y": [float(f"{call.work_s:.4g}") for call in calls],
        "marker": {"color": colour, "size": 5 if symbol == "circle" else 8, "opacity": 0.7, "symbol": symbol},
        "hovertemplate": "%{fullData.name}: %{y:.3~r} s, predicted %{x:.3~r} s<extra></extra>",
    }
