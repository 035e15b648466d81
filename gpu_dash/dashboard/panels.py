"""The tab's HTML. Any text that an app or a visitor could have chosen goes through `escape`."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from html import escape

from .. import environment as where
from ..calls import Call
from ..devices.base import Reading
from ..engine import Engine
from ..insights.summaries import Count
from ..records import CallRecord
from . import labels
from .labels import DASH, megabytes, seconds

BROKEN = '<p class="gd-empty">This could not be drawn. The app\'s log says why.</p>'

_STATES = {
    "waiting": "waiting for a slot",
    "starting": "getting a GPU",
    "running": "running",
    "overdue": "stopped, but not ended",
}


def environment(engine: Engine, readings: list[Reading], maintainer: bool) -> str:
    gpus = [reading.name for reading in readings if reading.device != "cpu"]
    if engine.settings.disable:
        title, firmness = where.label(), "No limits"
        how = "GPU_DASH_DISABLE is set, so calls are neither limited nor recorded."
    elif engine.on_zerogpu:
        title, firmness = where.label(), "Hard limits"
        how = "A call that runs too long is interrupted, then its worker is killed. " + (
            "This CPU stands in for the GPU, so memory is sampled RAM and times are not a GPU's."
            if where.is_emulated()
            else "The allocator refuses VRAM over a call's cap."
        )
    else:
        title, firmness = f"{where.label()} · {', '.join(gpus) or 'CPU'}", "Best-effort limits"
        how = "The caller is released on time, and the function stops at its next Python step. " + (
            "The allocator caps VRAM for each call, or for their sum while calls overlap."
            if gpus
            else "RAM is sampled, and is not capped while calls overlap."
        )
    return (
        f'<div class="gd-title"><h2>{escape(title)}</h2><span class="gd-badge">{firmness}</span></div>'
        f'<p class="gd-note">{how}</p>{_history_warning(engine, maintainer)}'
    )


def _history_warning(engine: Engine, maintainer: bool) -> str:
    history, sentences = engine.history, []
    if history.problem is not None:
        sentences.append(history.problem if maintainer else "History is not being saved.")
    if history.dropped:
        sentences.append(f"{history.dropped:,} calls are missing from the charts.")
    return f'<p class="gd-warning">{escape(" ".join(sentences))}</p>' if sentences else ""


def tiles(counts: list[Count], span: str, calls: list[Call], max_concurrent: int | None) -> str:
    def total(*outcomes: str) -> int:
        return sum(count.calls for count in counts if not outcomes or count.outcome in outcomes)

    states = [call.state for call in calls]
    running = states.count("running") + sum(call.admitted and call.settled for call in calls)
    # Rounded down, so that it reads 100 % only when no call failed.
    succeeded = f"{math.floor(1000 * total('ok') / total()) / 10:g} %" if counts else DASH
    figures = [
        ("Calls", f"{total():,}", f"last {span}"),
        ("Succeeded", succeeded, f"{total('ok'):,} of {total():,}"),
        ("Stopped at a limit", f"{total('time_limit', 'memory_limit'):,}", "time or memory"),
        ("Running", str(running), f"of {max_concurrent} at once" if max_concurrent else "now"),
        ("Waiting", str(states.count("waiting") + states.count("starting")), "now"),
    ]
    return "".join(
        f'<div class="gd-tile"><span>{name}</span><b>{value}</b><small>{note}</small></div>'
        for name, value, note in figures
    )


def live(calls: list[Call]) -> str:
    now = time.monotonic()
    shown = sorted(
        (call for call in calls if call.admitted or not call.settled), key=lambda c: not c.admitted
    )
    if not shown:
        return '<p class="gd-empty">Nothing is running. Calls appear here while they run or wait.</p>'
    head = ["Function", "Priority", "State", "Time", "Memory"]
    return _table(head, "".join(_live_row(call, now) for call in shown))


def _live_row(call: Call, now: float) -> str:
    terms, status = call.terms, call.status
    if (started := status.started_at) is None:
        spent, memory = f"waited {seconds(now - call.made_at)}", DASH
    else:
        spent = _against(now - started, terms.time_limit, seconds)
        memory = _against(status.used_mb, terms.memory_mb or math.inf, megabytes)
    state = f'<span class="gd-state gd-{call.state}">{_STATES[call.state]}</span>'
    return f"<tr>{_cells(_name(terms.name), terms.priority, state, spent, memory)}</tr>"


def _against(value: float | None, limit: float, spell: Callable[[float | None], str]) -> str:
    if limit == math.inf:
        return f"{spell(value)}, no limit"
    return f"{spell(value)} of {spell(limit)}{_bar((value or 0) / limit)}"


def devices(readings: list[Reading], reserved_mb: Callable[[str], float]) -> str:
    return "".join(_device(reading, reserved_mb(reading.device)) for reading in readings)


def _device(reading: Reading, reserved_mb: float) -> str:
    total, on_cpu = reading.total_mb, reading.device == "cpu"

    def line(name: str, value: float | None, kind: str) -> str:
        bar = _bar(value / total, kind) if total and value is not None else "<span></span>"
        return f"<span>{name}</span>{bar}<b>{megabytes(value)}</b>"

    title = reading.name if on_cpu else f"{reading.device} · {reading.name}"
    size = "" if total is None else f"{megabytes(total)} in all"
    return (
        f'<div class="gd-device"><h4>{escape(title)}<small>{size}</small></h4>'
        f"{line('This app' if on_cpu else 'Used', reading.used_mb, 'used')}"
        f"{line('Reserved', reserved_mb, 'reserved')}</div>"
    )


def recent(records: list[CallRecord], maintainer: bool) -> str:
    if not records:
        return '<p class="gd-empty">No calls yet. Each one is listed here when it ends.</p>'
    head = ["Started", "Function", "Outcome", "Priority", "Wait", "Cold start", "Run", "Peak memory"]
    return _table(head, "".join(_recent_row(record, maintainer) for record in records))


def _recent_row(record: CallRecord, maintainer: bool) -> str:
    dot = f'<i class="gd-dot" style="background:{labels.colour(record.outcome)}"></i>'
    peak = megabytes(record.peak_memory_mb)
    if record.memory_shared:
        peak = "overlapped" if (record.peak_memory_mb or 0) < 1 else f"≥ {peak}"
        peak = (
            f'<abbr title="It ran beside another call, so its own memory cannot be told apart">{peak}</abbr>'
        )
    cells = _cells(
        f'<time data-at="{record.started_at:.3f}"></time>',
        _name(record.function),
        dot + escape(labels.outcome(record.outcome)) + _fallback_note(record),
        escape(record.priority),
        seconds(record.wait_s),
        seconds(record.startup_s if record.cold else None),
        seconds(record.run_s),
        peak,
    )
    return f'<tr class="gd-call">{cells}</tr>{_error_row(record) if maintainer else ""}'


def _fallback_note(record: CallRecord) -> str:
    reason = record.fallback_reason
    return "" if reason is None else f" <small>on the CPU: {escape(labels.outcome(reason))}</small>"


def _error_row(record: CallRecord) -> str:
    if record.error_type is None:
        return ""
    text = escape(": ".join(filter(None, [record.error_type, record.error])))
    if record.traceback:
        frames = f"<pre>{escape(record.traceback)}</pre>"
        text = f'<details data-key="{escape(record.id)}"><summary>{text}</summary>{frames}</details>'
    return f'<tr class="gd-error"><td></td><td colspan="7"><div>{text}</div></td></tr>'


def _name(function: str) -> str:
    return f'<span class="gd-name" title="{escape(function)}">{escape(function)}</span>'


def _bar(fraction: float, kind: str = "used") -> str:
    return f'<span class="gd-bar gd-{kind}"><i style="width:{100 * min(1, fraction):.1f}%"></i></span>'


def _cells(*cells: str) -> str:
    return "".join(f"<td>{cell}</td>" for cell in cells)


def _table(head: list[str], rows: str) -> str:
    titles = "".join(f"<th>{title}</th>" for title in head)
    return f"<table><thead><tr>{titles}</tr></thead><tbody>{rows}</tbody></table>"
