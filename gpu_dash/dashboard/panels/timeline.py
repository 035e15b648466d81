"""The chart of recent calls: a band for each function, and in it a line for each call."""

from __future__ import annotations

import collections

from ...core.records import OUTCOMES
from ...history import StoredCall
from ...history.rows import ended_at
from .. import formatting
from . import charts
from .charts import Figure

_MAX_FUNCTIONS = 8
_MAX_LANES = 4

_Span = tuple[float, float, float, str]
"""The start, end, height and tooltip of one line."""


def figure(calls: list[StoredCall]) -> Figure:
    """Return the timeline of these calls, which come newest first."""
    names = sorted(list(dict.fromkeys(call.function for call in calls))[:_MAX_FUNCTIONS])
    phases: dict[str, list[_Span]] = collections.defaultdict(list)
    runs: dict[str, list[_Span]] = collections.defaultdict(list)
    for band, name in enumerate(names):
        for call, offset in _in_lanes([call for call in reversed(calls) if call.function == name]):
            admitted_at = call.started_at + (call.wait_s or 0)
            run_at = admitted_at + (call.startup_s or 0)
            about = f"{charts.text(name)}<br>{charts.text(formatting.outcome(call.outcome))}"
            about += f": waited {formatting.seconds(call.wait_s)}"
            about += f", cold start {formatting.seconds(call.startup_s)}" if call.cold else ""
            about += "" if call.run_s is None else f", ran {formatting.seconds(call.run_s)}"
            for kind, since, until in (
                ("wait", call.started_at, admitted_at),
                ("cold start", admitted_at, run_at),
            ):
                if until - since >= 0.05:
                    phases[kind].append((since, until, band + offset, about))
            runs[call.outcome].append((run_at, ended_at(call), band + offset, about))
    styles = [("wait", charts.WAIT, 2), ("cold start", charts.COLD, 3)]
    traces = [_trace(kind, phases[kind], colour, width) for kind, colour, width in styles if kind in phases]
    outcomes = [*(outcome for outcome in OUTCOMES if outcome in runs), *sorted(runs.keys() - set(OUTCOMES))]
    traces += [_trace(outcome, runs[outcome], formatting.colour(outcome), 6) for outcome in outcomes]
    drawn = charts.figure(traces, "", "Recent calls will be laid out in time here.", hovermode="closest")
    bands = {"tickvals": list(range(len(names))), "ticktext": [charts.text(name, 18) for name in names]}
    drawn["layout"]["yaxis"] |= bands | {"range": [len(names) - 0.5, -0.5], "zeroline": False}
    if calls:
        since, until = min(call.started_at for call in calls), max(ended_at(call) for call in calls)
        margin_s = max(5, (until - since) / 50)
        drawn["layout"]["xaxis"]["range"] = [since - margin_s, until + margin_s]
    return drawn


def _in_lanes(calls: list[StoredCall]) -> list[tuple[StoredCall, float]]:
    """Return each call with a vertical offset, so that overlapping calls do not hide each other."""
    free_at: list[float] = []
    lanes = []
    for call in calls:
        if len(free_at) < _MAX_LANES and all(at > call.started_at for at in free_at):
            free_at.append(0)
        lane = next((n for n, at in enumerate(free_at) if at <= call.started_at), free_at.index(min(free_at)))
        free_at[lane] = ended_at(call)
        lanes.append(lane)
    return [(call, (lane - (len(free_at) - 1) / 2) / 4.5) for call, lane in zip(calls, lanes, strict=True)]


def _trace(kind: str, spans: list[_Span], colour: str, width: int) -> Figure:
    return {
        "type": "scatter",
        "mode": "lines+markers",  # The markers keep a very short call visible.
        "name": charts.text(formatting.outcome(kind)),
        "x": [round(at, 3) for since, until, _, _ in spans for at in (since, until, until)],
        "y": [point for _, _, y, _ in spans for point in (round(y, 2), round(y, 2), None)],
        "text": [point for *_, about in spans for point in (about, about, "")],
        "line": {"color": colour, "width": width},
        "marker": {"color": colour, "size": width},
        "hovertemplate": "%{text}<extra></extra>",
    }
