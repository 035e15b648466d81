"""Plotly figures as plain dicts, which cost far less to build than `plotly.graph_objects`.

Times are Unix seconds. The page turns them into the viewer's time zone, and adds the theme's colours.
"""

from __future__ import annotations

import itertools
from html import escape
from typing import Any

from ..history.recorder import IDLE_SAMPLE_S
from ..insights.summaries import Count, Extreme, Level, Window
from ..records import OUTCOMES, Outcome
from . import labels

Figure = dict[str, Any]

_DEVICE_COLOURS = ("#7c6fe0", "#3d9bd1", "#b08a3e", "#7a8b99")
_SYMBOLS: dict[Outcome, str] = {"ok": "circle", "time_limit": "diamond", "memory_limit": "square"}


def calls(counts: list[Count], window: Window) -> Figure:
    traces = [
        {
            "type": "bar",
            "name": labels.outcome(outcome),
            "x": [count.at + window.bar_s / 2 for count in own],
            "y": [count.calls for count in own],
            "width": window.bar_s * 850,
            "marker": {"color": labels.colour(outcome), "line": {"width": 0}},
            "hovertemplate": "%{y} %{fullData.name}<extra></extra>",
        }
        for outcome in OUTCOMES
        if (own := [count for count in counts if count.outcome == outcome])
    ]
    figure = _figure(traces, window, f"calls per {_period(window.bar_s)}", "Calls will be counted here.")
    figure["layout"]["barmode"] = "stack"
    if sum(count.calls for count in counts) < 8 or max(count.calls for count in counts) < 4:
        figure["layout"]["yaxis"]["dtick"] = 1
    return figure


def _period(seconds: int) -> str:
    size, unit = next((size, unit) for size, unit in ((3600, "h"), (60, "min"), (1, "s")) if seconds >= size)
    return f"{seconds / size:g} {unit}"


def run_time(extremes: list[Extreme], window: Window) -> Figure:
    return _figure(_marks(extremes, "%{y:.3~f} s"), window, "seconds", "Each call's run time will show here.")


def peak_memory(extremes: list[Extreme], window: Window) -> Figure:
    return _figure(_marks(extremes, "%{y:,.0f} MB"), window, "MB", "Each call's peak memory will show here.")


def _marks(extremes: list[Extreme], value: str) -> list[Figure]:
    return [
        {
            "type": "scatter",
            "mode": "markers",
            "name": labels.outcome(outcome),
            "x": [point.at for point in own],
            "y": [round(point.value, 4) for point in own],
            "text": [_hover_text(point) for point in own],
            "marker": {"color": labels.colour(outcome), "size": 8, "symbol": _SYMBOLS.get(outcome, "x")},
            "cliponaxis": False,
            "hovertemplate": f"%{{text}}<br>{value}<extra></extra>",
        }
        for outcome in OUTCOMES
        if (own := [point for point in extremes if point.outcome == outcome])
    ]


def _hover_text(point: Extreme) -> str:
    name = escape(point.function, quote=False)  # Plotly renders links and other tags.
    return name if point.calls == 1 else f"{name} (highest of {point.calls})"


def device_memory(levels: list[Level], window: Window) -> Figure:
    traces = []
    devices = sorted({level.device for level in levels}, key=lambda device: (device == "cpu", device))
    for device, colour in zip(devices, itertools.cycle(_DEVICE_COLOURS)):
        own = _with_gaps([level for level in levels if level.device == device], window)
        for name, field, dash in (("used", "used_mb", "solid"), ("reserved", "reserved_mb", "dot")):
            values = [None if level is None else getattr(level, field) for _, level in own]
            if name == "used" or any(values):
                traces.append(
                    {
                        "type": "scatter",
                        "mode": "lines" if len(own) > 1 else "markers",
                        "name": f"{escape(labels.device(device))} {name}",
                        "x": [at for at, _ in own],
                        "y": [None if value is None else round(value, 1) for value in values],
                        "line": {"color": colour, "width": 2, "dash": dash, "shape": "hv"},
                        "hovertemplate": "%{fullData.name}: %{y:,.0f} MB<extra></extra>",
                    }
                )
    return _figure(traces, window, "MB", "Memory is sampled while the app runs.")


def _with_gaps(levels: list[Level], window: Window) -> list[tuple[float, Level | None]]:
    """Break the line where the app was not running."""
    longest_s = 2 * max(IDLE_SAMPLE_S, window.point_s)
    points: list[tuple[float, Level | None]] = []
    for level in levels:
        if points and level.at - points[-1][0] > longest_s:
            points.append((points[-1][0], None))
        points.append((level.at, level))
    return points


def _figure(traces: list[Figure], window: Window, unit: str, when_empty: str) -> Figure:
    note = {"text": when_empty, "showarrow": False, "xref": "paper", "yref": "paper", "x": 0.5, "y": 0.5}
    return {
        "data": traces,
        "layout": {
            "xaxis": {
                "type": "date",
                "range": [window.since, window.until + window.bar_s],
                "showgrid": False,
            },
            "yaxis": {"title": {"text": unit}, "rangemode": "tozero", "visible": bool(traces)},
            "annotations": [] if traces else [note],
        },
    }
