"""The charts of one call's memory over its run, and of a function's calls against an argument."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from ...history import StoredCall
from ...insights.explain import inputs
from ...insights.explain.call import Explanation
from .. import formatting
from ..formatting import SERIES, megabytes, seconds
from ..view import View
from . import Chart
from .of_calls import about_call

_LANE_SHARE = 0.07
"""The height of a phase's lane beneath the curve, as a share of the curve's height."""
_PHASE_COLOURS = (*SERIES[1:], "#999933", "#aa4499", "#8c6d4f")
_MAX_LANES = 8
_SMALLEST_SPREAD_MB = 4


def phase_colours(found: Explanation) -> dict[str, str]:
    return dict(zip(found.phases, itertools.cycle(_PHASE_COLOURS)))


def memory_curve(found: Explanation) -> Chart:
    """Plot a call's memory under its limit, with its phases in lanes beneath."""
    profile, limit_mb = found.profile, found.call.memory_limit_mb
    if profile is None or len(profile.curve) < 2:
        return {"series": []}
    points: list[Chart] = [{"x": 0, "y": 0}]
    points += [
        {"x": at_s, "y": mb, "title": f"After {seconds(at_s)}", "text": megabytes(mb)}
        for at_s, mb in profile.curve
    ]
    series: list[Chart] = [{"name": "memory", "colour": SERIES[0], "style": "curve", "points": points}]
    if limit_mb:
        line = [{"x": 0, "y": limit_mb}, {"x": profile.curve[-1][0], "y": limit_mb}]
        series.append(
            {"name": "limit", "colour": formatting.colour("memory_limit"), "style": "dotted", "points": line}
        )
    if profile.vram is not None and profile.vram.requested_mb is not None:
        series.append(_failed_allocation(profile.vram.at_s, profile.vram.used_mb, profile.vram.requested_mb))
    top_mb = max(1, *(point["y"] for each in series for point in each["points"]))
    for lane, (name, colour) in enumerate([*phase_colours(found).items()][:_MAX_LANES], start=1):
        y = round(-lane * _LANE_SHARE * top_mb, 2)
        spans = [
            {
                "x": since_s,
                "xEnd": until_s,
                "y": y,
                "title": name,
                "text": f"{seconds(since_s)} to {seconds(until_s)}",
            }
            for since_s, until_s in profile.phases[name].spans
        ]
        series.append({"name": name, "colour": colour, "width": 5, "points": spans})
    return {"series": series, "unit": "MB", "xUnit": "seconds into the run", "stopsAre": "reading"}


def _failed_allocation(at_s: float, used_mb: float, requested_mb: float) -> Chart:
    """Mark where the curve would have risen to."""
    text = f"Asked for {megabytes(requested_mb)} on top of {megabytes(used_mb)}"
    point = {"x": at_s, "y": used_mb + requested_mb, "title": f"After {seconds(at_s)}", "text": text}
    colour = formatting.colour("out_of_memory")
    return {"name": "failed allocation", "colour": colour, "symbol": "triangle-up", "points": [point]}


def time_by_input(view: View, calls: Sequence[StoredCall]) -> Chart:
    return _by_input(view, calls, lambda call: call.run_s, seconds, "run seconds")


def memory_by_input(view: View, calls: Sequence[StoredCall]) -> Chart:
    alone = [call for call in calls if not call.memory_shared and call.peak_memory_mb is not None]
    peaks = [call.peak_memory_mb or 0 for call in alone]
    if not peaks or max(peaks) - min(peaks) < _SMALLEST_SPREAD_MB:
        return {"series": []}
    return _by_input(view, alone, lambda call: call.peak_memory_mb, megabytes, "peak MB")


def _by_input(
    view: View,
    calls: Sequence[StoredCall],
    measure: Callable[[StoredCall], float | None],
    as_text: Callable[[float], str],
    unit: str,
) -> Chart:
    """Plot a measure against the figure that explains it best in the successful calls."""
    known = [
        (call, figures, value)
        for call in calls
        if (value := measure(call)) is not None
        and call.fallback_reason is None
        and (figures := inputs.read_figures(call.figures))
    ]
    # Failed calls ended early, so they choose the figure only if no successful call is selected.
    whole = [each for each in known if each[0].outcome == "ok"] or known
    name = inputs.best_explanation([figures for _, figures, _ in whole], [value for _, _, value in whole])
    if name is None:
        return {"series": []}
    by_outcome: dict[str, list[Chart]] = {}
    for call, figures, value in known:
        x = figures.get(name, 0)
        about = about_call(view, call, f"{name} = {inputs.number(x)}: {as_text(value)}")
        by_outcome.setdefault(call.outcome, []).append({"x": x, "y": float(f"{value:.4g}")} | about)
    series = [
        {"name": formatting.outcome(outcome), "colour": formatting.colour(outcome), "points": points}
        | ({} if outcome == "ok" else {"symbol": "triangle-up"})
        for outcome, points in sorted(by_outcome.items())
    ]
    return {"series": series, "unit": unit, "xUnit": name}
