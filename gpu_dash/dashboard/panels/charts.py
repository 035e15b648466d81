"""Plotly figures as plain dicts, which cost far less to build than `plotly.graph_objects`.

Times are Unix seconds. The page turns them into the viewer's time zone, and adds the theme's colours.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from html import escape
from typing import Any

from ...core.records import OUTCOMES
from ...history.recorder import IDLE_SAMPLE_S
from ...history.rows import MemoryPeak
from ...insights.summaries import PERCENTILES, Summary, Window
from .. import formatting
from ..formatting import SERIES

Figure = dict[str, Any]

WAIT, COLD, RUN = "#a7b0bb", SERIES[1], SERIES[0]
_GREY = "#8a8f98"


def text(name: str, max_chars: int = 200) -> str:
    """Shorten and escape a name for a chart. Unescaped, Plotly would render any links and tags in it."""
    return escape(name if len(name) <= max_chars else f"{name[: max_chars - 1]}…", quote=False)


def figure(traces: list[Figure], unit: str, when_empty: str, **layout: Any) -> Figure:
    """Return a Plotly figure. If it has no traces, the page shows `when_empty` in its place."""
    frame = {
        "xaxis": {"type": "date", "showgrid": False},
        "yaxis": {"title": {"text": unit}, "rangemode": "tozero"},
        "meta": None if traces else when_empty,
    }
    return {"data": traces, "layout": frame | layout}


class Charts:
    """The charts that share one window of time. An interval with no calls is drawn as a gap."""

    def __init__(
        self, window: Window, summary: Summary, device_peaks: list[MemoryPeak], starts: list[float]
    ) -> None:
        self._window, self._summary, self._device_peaks, self._starts = window, summary, device_peaks, starts
        self._times = [window.since + (index + 0.5) * window.bar_s for index in range(window.bars)]
        self._per = formatting.period(window.bar_s)

    def calls(self) -> Figure:
        whole, bars = self._summary.whole, self._summary.by_bar
        traces = [
            self._bars(
                text(formatting.outcome(name)),
                [bar.count_with(name) for bar in bars],
                formatting.colour(name),
                "%{y:,}",
            )
            for name in (*OUTCOMES, *sorted(whole.unknown_outcomes))
            if whole.count_with(name)
        ]
        drawn = self._figure(traces, f"calls per {self._per}", "Calls will be counted here.", barmode="stack")
        if max(bar.call_count() for bar in bars) < 6:
            drawn["layout"]["yaxis"]["dtick"] = 1
        return drawn

    def percentiles(self) -> Figure:
        lines = zip(PERCENTILES, *(bar.percentiles for bar in self._summary.by_bar), SERIES, strict=False)
        traces = [
            self._line(f"p{percent}", values, colour, "%{y:.3~r} s") for percent, *values, colour in lines
        ]
        return self._figure(traces, "seconds", "The median and the slowest run times will show here.")

    def phases(self) -> Figure:
        traces = [
            self._bars(name, [bar.mean(total, "ran") for bar in self._summary.by_bar], colour, "%{y:.3~r} s")
            for name, total, colour in (
                ("run", "run_s", RUN),
                ("cold start", "startup_s", COLD),
                ("wait", "wait_s", WAIT),
            )
        ]
        return self._figure(
            traces, "mean seconds", "Wait, cold start and run will show here.", barmode="stack"
        )

    def peaks(self) -> Figure:
        summary, traces = self._summary, []
        highest = sorted(
            summary.memory, key=lambda name: -(summary.by_function[name].maxima["peak_memory_mb"] or 0)
        )
        for name, colour in zip(sorted(highest[:4]), SERIES, strict=False):
            peaks, caps = zip(*summary.memory[name], strict=True)
            own: Figure = {"legendgroup": name}
            traces.append(self._line(text(name, 24), peaks, colour, "%{y:,.0f} MB") | own)
            dotted: Figure = {"line": {"color": colour, "width": 1, "dash": "dot"}, "showlegend": False}
            dotted["marker"] = {"color": colour, "size": 2}
            traces.append(self._line(f"{text(name, 24)} cap", caps, colour, "%{y:,.0f} MB") | own | dotted)
        return self._figure(traces, "MB", "Each function's peak memory will show here, under its cap.")

    def seconds(self) -> Figure:
        sums = [bar.sums for bar in self._summary.by_bar]
        traces = [
            self._bars("requested", [own["requested_s"] for own in sums], WAIT, "%{y:,.0f} s"),
            self._bars("held on a GPU", [own["gpu_s"] for own in sums], RUN, "%{y:,.3~r} s"),
        ]
        if not self._summary.whole.sums["gpu_s"]:
            traces.append(self._bars("held on the CPU", [own["cpu_s"] for own in sums], RUN, "%{y:,.3~r} s"))
        empty = "Seconds that calls asked for and held will show here."
        return self._figure(traces, f"seconds per {self._per}", empty, barmode="overlay")

    def device(self) -> Figure:
        gpus = sorted(
            {peak.device for peak in self._device_peaks if peak.used_mb or peak.reserved_mb} - {"cpu"}
        )
        return self._figure(self._memory(gpus), "MB", "A GPU's memory will show here, once one is used.")

    def host(self) -> Figure:
        return self._figure(self._memory(["cpu"]), "MB", "RAM is sampled while the app runs.")

    def _memory(self, devices: list[str]) -> list[Figure]:
        traces = []
        for device, colour in zip(devices, itertools.cycle(SERIES)):
            times, own = self._with_gaps([peak for peak in self._device_peaks if peak.device == device])
            name = text(formatting.device(device))
            used = [peak and peak.used_mb for peak in own]
            traces.append(self._line(f"{name} used", used, colour, "%{y:,.0f} MB") | {"x": times})
            if any(reserved := [peak and peak.reserved_mb for peak in own]):
                traces.append(self._line(f"{name} reserved", reserved, colour, "%{y:,.0f} MB") | {"x": times})
                traces[-1] |= {"mode": "lines", "line": {"color": colour, "width": 1, "dash": "dot"}}
        return traces

    def _with_gaps(self, device_peaks: list[MemoryPeak]) -> tuple[list[float], list[MemoryPeak | None]]:
        """Return the times and points of a line, with a gap wherever the app was not running.

        An idle app stores few memory readings, so a narrow bar can be empty while the app runs. With narrow
        bars, it therefore takes several empty bars to make a gap.
        """
        times: list[float] = []
        points: list[MemoryPeak | None] = []
        for peak in device_peaks:
            at = peak.at + peak.width / 2
            if times and at - times[-1] > peak.width * math.ceil((IDLE_SAMPLE_S + 2) / peak.width):
                times.append(times[-1] + peak.width)
                points.append(None)
            times.append(at)
            points.append(peak)
        return times, points

    def _trace(self, name: str, values: Iterable[float | None], shown: str) -> Figure:
        y = [value if value is None or isinstance(value, int) else float(f"{value:.5g}") for value in values]
        return {
            "name": name,
            "x": self._times,
            "y": y,
            "hovertemplate": f"%{{fullData.name}}: {shown}<extra></extra>",
        }

    def _bars(self, name: str, values: Iterable[float | None], colour: str, shown: str) -> Figure:
        style = {"width": self._window.bar_s * 820, "marker": {"color": colour, "line": {"width": 0}}}
        return {"type": "bar"} | self._trace(name, (value or None for value in values), shown) | style

    def _line(self, name: str, values: Iterable[float | None], colour: str, shown: str) -> Figure:
        style = {"line": {"color": colour, "width": 1.6}, "marker": {"color": colour, "size": 3.5}}
        return (
            {"type": "scatter", "mode": "lines+markers", "cliponaxis": False}
            | self._trace(name, values, shown)
            | style
        )

    def _figure(self, traces: list[Figure], unit: str, when_empty: str, **layout: Any) -> Figure:
        traces = [trace for trace in traces if any(value is not None for value in trace["y"])]
        line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
        line["line"] = {"color": _GREY, "width": 1, "dash": "3px,3px"}
        marks = [line | {"x0": at, "x1": at} for at in self._starts]
        drawn = figure(
            traces, unit, when_empty, shapes=marks if traces else [], hovermode="x unified", **layout
        )
        drawn["layout"]["xaxis"]["range"] = [self._window.since, self._window.until]
        if unit == "MB":  # Leave some room above a flat line.
            highest = max((value or 0 for trace in traces for value in trace["y"]), default=0)
            drawn["layout"]["yaxis"]["autorangeoptions"] = {"include": max(1, 1.1 * highest)}
        return drawn
