"""The panels that show the app right now. None of them waits for a disk."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from html import escape

from ...core import clock, environment
from ...core.call import Call
from ...history import History
from ...insights.health import Verdict
from ...runtime.engine import Engine
from .. import markup
from ..formatting import DASH, megabytes, seconds
from . import devices

_MAX_ROWS = 50
_SLOW_WRITE_S = 3
_STATES = {
    "waiting": "waiting for a slot",
    "starting": "starting",
    "running": "running",
    "overdue": "stopped, but not ended",
}


def panels(engine: Engine, maintainer: bool, stored_success_at: float | None) -> dict[str, str]:
    calls = [call for call in engine.calls() if call.admitted or not call.has_result]
    readings = functools.cache(engine.readings)

    def gpus() -> list[str]:
        return [reading.name for reading in readings() if reading.device != "cpu"]

    return markup.panels(
        {
            "verdict": lambda: _verdict(engine.verdict(), stored_success_at),
            "environment": lambda: _environment(engine, gpus()),
            "now": lambda: _now_tile(calls),
            "live": lambda: _running(calls, maintainer),
            "devices": lambda: devices.panel(engine, readings(), calls),
            "storage": lambda: _storage(engine.history, maintainer),
        }
    )


def _verdict(verdict: Verdict, stored_success_at: float | None) -> str:
    success_at = verdict.last_success_at or stored_success_at
    last = "" if success_at is None else f" <span>Last success {markup.ago(success_at)}.</span>"
    return banner(verdict.word, verdict.word.capitalize(), escape(verdict.reason) + last)


def banner(kind: str, title: str, html: str) -> str:
    return f'<div class="gd-verdict gd-{kind}"><i></i><h2>{title}</h2><p>{html}</p></div>'


def _environment(engine: Engine, gpus: list[str]) -> str:
    if engine.settings.disable:
        title, strictness = environment.label(), "No limits"
        how = "GPU_DASH_DISABLE is set, so calls are neither limited nor recorded."
    elif engine.on_zerogpu:
        title, strictness = environment.label(), "Hard limits"
        how = "A call that runs too long is interrupted, then its worker is killed. " + (
            "This CPU stands in for the GPU, so memory is sampled RAM and times are not a GPU's."
            if environment.has_fake_gpu()
            else "VRAM is capped for each call."
        )
    else:
        title, strictness = f"{environment.label()} · {', '.join(gpus) or 'CPU'}", "Best-effort limits"
        how = "The caller is released on time, and the function stops at its next Python step. " + (
            "VRAM is capped for each call. It is sampled while calls overlap."
            if gpus
            else "RAM is sampled, and is not capped while calls overlap."
        )
    return (
        f'<p class="gd-note"><b class="gd-where">{escape(title)}</b>'
        f'<span class="gd-badge">{strictness}</span>{how}</p>'
    )


def _now_tile(calls: list[Call]) -> str:
    running = sum(call.display_state in ("running", "overdue") for call in calls)
    return markup.tile("Running", str(running), f"{len(calls) - running} waiting")


def _running(calls: list[Call], maintainer: bool) -> str:
    if not calls:
        return markup.empty("Nothing is running. Calls appear here while they run or wait.")
    now, shown = clock.now(), sorted(calls, key=lambda call: not call.admitted)[:_MAX_ROWS]
    head = ["Function", "Priority", "State", "Time", "Memory", ""]
    return markup.table(head, (_row(call, now, maintainer) for call in shown))


def _row(call: Call, now: float, maintainer: bool) -> str:
    spec, status = call.spec, call.status
    if (started := status.started_at) is None:
        spent, memory = f"waited {seconds(now - call.made_at)}", DASH
    else:
        spent = _value_of_limit(now - started, status.allowed_s(spec.time_limit), seconds)
        is_sampled = status.shared and spec.device != "cpu" and status.used_mb is not None
        memory = _value_of_limit(status.used_mb, spec.memory_mb or math.inf, megabytes)
        memory += " <small>sampled</small>" if is_sampled else ""
    words, detail = _STATES[call.display_state], ""
    if status.stuck_at is not None:
        words, detail = "stuck", " <small>slot given back</small>"
    state = f'<span class="gd-state gd-{call.display_state}">{words}</span>{detail}'
    may_cancel = maintainer and not call.has_result
    cancel = f'<button type="button" data-cancel="{call.id}">Cancel</button>' if may_cancel else ""
    return markup.row(call.id, [markup.name(spec.name), spec.priority, state, spent, memory, cancel])


def _value_of_limit(value: float | None, limit: float, format_value: Callable[[float | None], str]) -> str:
    if limit == math.inf:
        return f"{format_value(value)}, no limit"
    return f"{format_value(value)} of {format_value(limit)}{markup.bar((value or 0) / limit if limit else 1)}"


def _storage(history: History, maintainer: bool) -> str:
    """Return the notes on how history is stored. Only maintainers see paths and errors."""
    local, archiver = history.local, history.archiver
    problems = [local.problem, *([archiver.problem, *archiver.warnings] if archiver else [])]
    if local.set_aside:
        problems.append(f"A damaged store was set aside in {local.path.parent}: {local.set_aside[-1]}.")
    if (waited_s := clock.now() - (history.writing_since or math.inf)) > _SLOW_WRITE_S:
        problems.append(f"{local.path} has kept a write waiting for {waited_s:,.0f} s. Calls wait in memory.")
    if not maintainer and any(problems):
        problems = ["History has a problem, which maintainers can read here."]
    if history.dropped:
        problems.append(f"{history.dropped:,} calls are missing from the history.")
    return _durability(history, maintainer) + "".join(map(markup.warning, filter(None, problems)))


def _durability(history: History, maintainer: bool) -> str:
    archiver = history.archiver
    mount = "Mount a Storage Bucket in the Space's settings, and set GPU_DASH_ARCHIVE_DIR to a folder in it."
    if archiver is None and not environment.is_space():
        return (
            '<p class="gd-note">History is on this disk alone. On a Space it would not be durable: mount a '
            "bucket there, and set GPU_DASH_ARCHIVE_DIR to a folder in it.</p>"
        )
    if archiver is None or not archiver.is_mounted:
        where = "it" if archiver is None else "its archive"
        return markup.warning(
            f"History is not durable: {where} is on a disk that each restart wipes. {mount}"
        )
    folder = f" in <code>{escape(str(archiver.folder))}</code>" if maintainer else ""
    synced = (
        "Not synced yet" if archiver.synced_at is None else f"Last synced {markup.ago(archiver.synced_at)}"
    )
    left = archiver.left_to_restore
    restoring = f" Older history is being restored; files to go: {left:,}." if left else ""
    return f'<p class="gd-note">History is archived{folder}. {synced}.{restoring}</p>'
