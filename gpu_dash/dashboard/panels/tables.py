"""The tiles and tables that summarise the calls in a time range."""

from __future__ import annotations

import math
from html import escape

from ...core.call_state import CallSpec
from ...core.records import CAUSED_BY_VISITOR
from ...history import StoredCall
from ...insights.summaries import Totals
from .. import formatting, markup
from ..formatting import DASH, megabytes, percent, seconds

_MAX_FUNCTIONS = 50


def tiles(whole: Totals, span: str) -> str:
    refused, (p50, p95, _) = int(whole.sums["quota_exceeded"]), whole.percentiles
    failed = f"{whole.faults:,} failed" + (f" · {refused:,} out of quota" if refused else "")
    return (
        markup.tile("Calls", f"{whole.call_count():,}", f"last {span}")
        + markup.tile("Success rate", percent(whole.success_share), failed)
        + markup.tile("p95 run time", seconds(p95), f"median {seconds(p50)}")
    )


def cost_tiles(whole: Totals, has_gpu: bool) -> str:
    sums = whole.sums
    kind = "gpu" if has_gpu or sums["gpu_s"] else "cpu"
    held, wasted = sums[f"{kind}_s"], sums[f"wasted_{kind}_s"]
    note = f"{sums['requested_s']:,.0f} requested" if sums["reservations"] else "time on the device"
    share = f"on failures: {percent(wasted / held)}" if held else "on failures"
    return markup.tile(f"{kind.upper()} seconds held", _amount(held), note) + markup.tile(
        f"{kind.upper()} seconds wasted", _amount(wasted), share
    )


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 or value < 0.05 else f"{value:.1f}"


def functions(by_function: dict[str, Totals], declared: dict[str, CallSpec]) -> str:
    calls = dict.fromkeys(declared, 0) | {name: totals.call_count() for name, totals in by_function.items()}
    if not calls:
        return markup.empty("Each decorated function gets a row here.")
    names = sorted(calls, key=lambda name: (-calls[name], name))
    head = ["Function", "Limits", "Calls", "Failed", "p50", "p95", "p99", "Peak memory", "Cold starts"]
    head += ['<abbr title="The mean time from the call to its first output">First output</abbr>', "Traffic"]
    rows = (
        markup.row(name, _function_cells(name, by_function.get(name), declared.get(name)), "gd-function")
        for name in names[:_MAX_FUNCTIONS]
    )
    more = len(names) - _MAX_FUNCTIONS
    return markup.table(head, rows) + (f'<p class="gd-note">And {more:,} less used.</p>' if more > 0 else "")


def _function_cells(name: str, totals: Totals | None, spec: CallSpec | None) -> list[str]:
    if totals is None:
        return [markup.name(name), _limits(spec, None), "0", *[DASH] * 8]
    failed = totals.faults
    return [
        markup.name(name),
        _limits(spec, totals),
        f"{totals.call_count():,}",
        f'<b class="gd-bad">{failed:,}</b>' if failed else "0",
        *map(seconds, totals.percentiles),
        megabytes(totals.maxima["peak_memory_mb"]),
        percent(totals.mean("cold", "in_worker")),
        seconds(totals.mean("first_output_s", "outputs")),
        _traffic(totals),
    ]


def _limits(spec: CallSpec | None, totals: Totals | None) -> str:
    """Return a function's current time and memory limits.

    If this process does not define the function, return the highest limits that its stored calls had.
    """
    limit_s, limit_mb = (None, None) if spec is None else (spec.time_limit, spec.memory_mb)
    if spec is None and totals is not None:
        limit_s, limit_mb = totals.maxima["time_limit_s"], totals.maxima["memory_limit_mb"]
    parts = [
        seconds(limit_s) if limit_s and limit_s < math.inf else "",
        megabytes(limit_mb) if limit_mb else "",
    ]
    return " · ".join(filter(None, parts)) or "none"


def _traffic(totals: Totals) -> str:
    sources = {"browser": "browser", "api": "API", "mcp": "MCP", "python": "Python"}
    counts = {label: totals.sums[source] for source, label in sources.items()}
    counts["other"] = totals.call_count() - sum(counts.values())  # Sources that only a later version knows.
    shares = {label: count / totals.call_count() for label, count in counts.items()}
    return " · ".join(f"{label} {max(1, round(100 * share))} %" for label, share in shares.items() if share)


def recent(calls: list[StoredCall], maintainer: bool) -> str:
    if not calls:
        return markup.empty("No calls in this range. Each one is listed here when it ends.")
    head = ["Started", "Function", "Outcome", "Priority", "Wait", "Cold start", "Run", "Peak memory"]
    return markup.table(
        head, (_recent_row(call) + (_error_row(call) if maintainer else "") for call in calls)
    )


def _recent_row(call: StoredCall) -> str:
    peak = megabytes(call.peak_memory_mb)
    if call.memory_shared and call.device != "cpu" and (call.peak_memory_mb or 0) >= 1:
        why = "It ran beside another call, so a short spike may have been missed"
        peak = f'{peak} <small><abbr title="{why}">sampled</abbr></small>'
    elif call.memory_shared:
        peak = "overlapped" if (call.peak_memory_mb or 0) < 1 else f"≥ {peak}"
        peak = (
            f'<abbr title="It ran beside another call, so its own memory cannot be told apart">{peak}</abbr>'
        )
    reason = call.fallback_reason
    fell_back = "" if reason is None else f" <small>on the CPU: {escape(formatting.outcome(reason))}</small>"
    cells = [
        markup.moment(call.started_at),
        markup.name(call.function),
        markup.outcome(call.outcome) + fell_back,
        escape(call.priority),
        seconds(call.wait_s),
        seconds(call.startup_s if call.cold else None),
        seconds(call.run_s),
        peak,
    ]
    return markup.row(call.id, cells, "gd-call")


def _error_row(call: StoredCall) -> str:
    if call.error_type is None or (call.outcome in CAUSED_BY_VISITOR and call.error is None):
        return ""
    text = escape(": ".join(filter(None, [call.error_type, call.error]))[:300])
    cells = f'<td></td><td colspan="7"><div title="{text}">{text}</div></td>'
    return f'<tr class="gd-error" data-key="{escape(call.id)} error">{cells}</tr>'
