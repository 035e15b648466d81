"""The charts that show single calls as points. For a maintainer, each point links to its call."""

from __future__ import annotations

import collections

from ...durations.bounds import CUT_SHORT
from ...history import StoredCall, search
from ...history.rows import ended_at
from .. import formatting
from ..formatting import PHASE_COLOURS, SERIES, seconds
from ..view import View
from . import Chart

_PREDICTED_CALLS = 300
_TIMELINE_CALLS = 60
_MAX_BANDS = 8
_MAX_LANES = 4
_SHORTEST_PHASE_S = 0.05


def predictions(view: View) -> Chart:
    """Plot actual against predicted times.

    Calls that were cut short get a different marker, because they needed more time than is shown.
    """
    calls = view.store.predicted_calls(_PREDICTED_CALLS, view.selection)
    whole = [call for call in calls if call.outcome == "ok"]
    series: list[Chart] = [
        {
            "name": name,
            "colour": colour,
            "points": [_prediction(view, c) for c in whole if c.function == name],
        }
        for name, colour in zip(sorted({call.function for call in whole}), SERIES, strict=False)
    ]
    if cut := [_prediction(view, call) for call in calls if call.outcome in CUT_SHORT]:
        style = {"colour": formatting.colour("error"), "symbol": "triangle-up"}
        series.append({"name": "cut short: at least", "points": cut} | style)
    return {"series": series, "unit": "actual seconds", "xUnit": "predicted seconds", "hasDiagonal": True}


def _prediction(view: View, call: StoredCall) -> Chart:
    point = {"x": float(f"{call.predicted_s or 0:.4g}"), "y": float(f"{call.work_s:.4g}")}
    return point | about_call(
        view, call, f"took {seconds(call.work_s)}, predicted {seconds(call.predicted_s)}"
    )


def timeline(view: View) -> Chart:
    """Lay out the latest selected calls in time, with a band for each function and a line for each call."""
    calls = search.find_calls(view.store, search.CallFilter(view.selection), limit=_TIMELINE_CALLS).calls
    names = sorted(list(dict.fromkeys(call.function for call in calls))[:_MAX_BANDS])
    phases, runs = collections.defaultdict(list), collections.defaultdict(list)
    for band, name in enumerate(names):
        for call, offset in _in_lanes([call for call in reversed(calls) if call.function == name]):
            admitted_at = call.started_at + (call.wait_s or 0)
            run_at = admitted_at + (call.startup_s or 0)
            for phase, since, until in (
                ("Gradio's queue", _arrived_at(call), call.started_at),
                ("wait", call.started_at, admitted_at),
                ("cold start", admitted_at, run_at),
            ):
                if until - since >= _SHORTEST_PHASE_S:
                    phases[phase].append(_line(since, until, band + offset))
            about = about_call(view, call, f"{formatting.outcome(call.outcome)}, ran {seconds(call.run_s)}")
            runs[call.outcome].append(_line(run_at, ended_at(call), band + offset) | about)
    series = [{"name": k, "colour": PHASE_COLOURS[k], "width": 2, "points": v} for k, v in phases.items()]
    series += [
        {
            "name": formatting.outcome(outcome),
            "colour": formatting.colour(outcome),
            "width": 6,
            "points": points,
        }
        for outcome, points in sorted(runs.items())
    ]
    return {"series": series, "bands": names}


def _arrived_at(call: StoredCall) -> float:
    return call.started_at - (call.queue_s or 0)


def _line(since: float, until: float, y: float) -> Chart:
    return {"x": round(since, 3), "xEnd": round(until, 3), "y": round(y, 2)}


def about_call(view: View, call: StoredCall, text: str) -> Chart:
    link = {"link": view.query.link_to_call(call.id)} if view.is_maintainer else {}
    return {"title": call.function, "text": text} | link


def _in_lanes(calls: list[StoredCall]) -> list[tuple[StoredCall, float]]:
    """Return each call with a vertical offset, so that overlapping calls do not hide each other."""
    free_at: list[float] = []
    lanes = []
    for call in calls:
        since = _arrived_at(call)
        if len(free_at) < _MAX_LANES and all(at > since for at in free_at):
            free_at.append(0)
        lane = next((n for n, at in enumerate(free_at) if at <= since), free_at.index(min(free_at)))
        free_at[lane] = ended_at(call)
        lanes.append(lane)
    return [(call, (lane - (len(free_at) - 1) / 2) / 4.5) for call, lane in zip(calls, lanes, strict=True)]
