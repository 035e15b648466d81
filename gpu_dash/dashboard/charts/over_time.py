"""The charts whose x axis is the selected time range, in steps. A step with no value is drawn as a gap."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from ...core.records import OUTCOMES
from ...history.recorder import IDLE_SAMPLE_S
from ...history.rows import MemoryPeak
from ...insights import summaries
from .. import formatting
from ..formatting import PHASE_COLOURS, SERIES
from ..view import View
from . import Chart

_FUNCTIONS_IN_PEAKS = 4


def calls(view: View, leave_out: Sequence[str] = ()) -> Chart:
    found, steps = view.summary.whole.outcomes, view.summary.by_step
    outcomes = [name for name in (*OUTCOMES, *sorted(found.keys() - set(OUTCOMES))) if name in found]
    series = [
        _bars(formatting.outcome(name), [step.count_with(name) for step in steps], formatting.colour(name))
        for name in outcomes
        if name not in leave_out
    ]
    return _chart(view, series, f"calls per {formatting.period(view.steps.step_s)}", "count")


def failures(view: View) -> Chart:
    return calls(view, leave_out=("ok",) if view.query.outcome else ("ok", "cancelled"))


def percentiles(view: View) -> Chart:
    lines = zip(
        summaries.PERCENTILES, *(step.percentiles for step in view.summary.by_step), SERIES, strict=False
    )
    series = [_series(f"p{percent}", values, colour, "line") for percent, *values, colour in lines]
    return _chart(view, series, "seconds", "seconds")


def phases(view: View) -> Chart:
    means = {
        "run": ("run_s", "ran"),
        "cold start": ("startup_s", "ran"),
        "wait": ("wait_s", "ran"),
        "Gradio's queue": ("queue_s", "queued"),
    }
    series = [
        _bars(name, [step.mean(*mean) for step in view.summary.by_step], PHASE_COLOURS[name])
        for name, mean in means.items()
    ]
    return _chart(view, series, "mean seconds", "seconds")


def peaks(view: View) -> Chart:
    summary, series = view.summary, []
    highest = sorted(
        summary.memory, key=lambda name: -(summary.by_function[name].maxima["peak_memory_mb"] or 0)
    )
    for name, colour in zip(sorted(highest[:_FUNCTIONS_IN_PEAKS]), SERIES, strict=False):
        peaks_mb, limits_mb = zip(*summary.memory[name], strict=True)
        series.append(_series(name, peaks_mb, colour, "line"))
        series.append(_series(f"{name} limit", limits_mb, colour, "dotted") | {"shownWith": name})
    return _chart(view, series, "MB", "mb")


def seconds(view: View) -> Chart:
    sums, kind = [step.sums for step in view.summary.by_step], view.device_kind
    series = [
        _bars("reserved", [own["requested_s"] for own in sums], PHASE_COLOURS["wait"]),
        _bars("held", [own[f"{kind}_s"] for own in sums], PHASE_COLOURS["run"]),
        _bars("wasted", [own[f"wasted_{kind}_s"] for own in sums], formatting.colour("error")),
    ]
    unit = f"seconds per {formatting.period(view.steps.step_s)}"
    return _chart(view, series, unit, "seconds") | {"overlaid": True}


def memory(view: View, of_gpus: bool) -> Chart:
    """Chart the memory of the GPUs, or else the RAM. Its steps are those in which the readings are stored."""
    readings = [
        peak
        for peak in summaries.memory_peaks(view.store, view.selection, view.steps.step_s)
        if (peak.device != "cpu") == of_gpus
    ]
    edges, steps = _steps_with_gaps(readings, view.steps.step_s)
    devices = sorted({peak.device for peak in readings if peak.used_mb or peak.reserved_mb})
    series = []
    for device, colour in zip(devices, itertools.cycle(SERIES)):
        name, own = f"{device} " if of_gpus else "", [step.get(device) for step in steps]
        series.append(_series(f"{name}used", [peak and peak.used_mb for peak in own], colour, "line"))
        if any(reserved := [peak and peak.reserved_mb for peak in own]):
            series.append(_series(f"{name}reserved", reserved, colour, "dotted"))
    return _chart(view, series, "MB", "mb") | {"edges": edges, "fillsSpan": False}


def _steps_with_gaps(
    readings: list[MemoryPeak], step_s: int
) -> tuple[list[float], list[dict[str, MemoryPeak]]]:
    """Return the edges of the steps, and each step's readings by device. A step with none is a gap.

    An idle app stores a reading only now and then, so only a longer pause means that it was not running.
    """
    edges: list[float] = [peak.at for peak in readings[:1]]
    steps: list[dict[str, MemoryPeak]] = []
    for peak in readings:
        if not steps or peak.at >= edges[-1]:
            if peak.at - edges[-1] >= max(step_s, IDLE_SAMPLE_S + 2):
                steps.append({})
                edges.append(peak.at)
            edges[-1:] = [peak.at, peak.at]
            steps.append({})
        edges[-1] = max(edges[-1], peak.at + peak.width)
        steps[-1][peak.device] = peak
    return edges, steps


def _series(name: str, values: Iterable[float | None], colour: str, style: str) -> Chart:
    short = [value if value is None or isinstance(value, int) else float(f"{value:.5g}") for value in values]
    return {"name": name, "values": short, "colour": colour, "style": style}


def _bars(name: str, values: Iterable[float | None], colour: str) -> Chart:
    return _series(name, (value or None for value in values), colour, "bars")


def _chart(view: View, series: list[Chart], unit: str, value_format: str) -> Chart:
    edges, step_s = view.steps
    return {
        "series": [each for each in series if any(value is not None for value in each["values"])],
        "edges": [int(edge) if edge == int(edge) else edge for edge in edges],
        # The first and the last step are drawn at full width, or a call that has just ended would not show.
        "span": [min(edges[0], edges[1] - step_s), max(edges[-1], edges[-2] + step_s)],
        "fillsSpan": True,
        "starts": view.starts,
        "deploys": view.deploy_marks,
        "unit": unit,
        "format": value_format,
    }
