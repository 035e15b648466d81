"""Collects all the advice for an app, the most urgent first."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

from ...config import origins
from ...config.settings import Settings
from ...core.clock import DAY_S
from ...durations.bounds import MIN_CALLS
from ...history import History, Store
from ...history.recovery import retry_if_replaced
from . import evidence, memory, profiles, reservations, waste
from .evidence import App
from .items import Advice, Report

KINDS = (
    "lockout",
    "cut_short",
    "queue",
    "leak",
    "duration",
    "size",
    "memory_mb",
    "loading",
    "writing",
    "freeing",
    "check",
    "cold_starts",
    "history",
)

_ABOUT_VISITORS = ("lockout", "duration", "cold_starts")
_MAX_FUNCTIONS = 50
_MAX_NAMED = 8
_LATEST_CALLS = 100
_IN_USE_S = 14 * DAY_S
"""A function counts as removed if its last call is this much older than the newest call of any function.

This applies only when no app is running.
"""
_RESTORE_WAIT_S = 15.0

log = logging.getLogger("gpu_dash")


def report(store: Store, app: App) -> Report:
    functions = dict.fromkeys(_functions_in_use(store)) if app.functions is None else app.functions
    advice, too_few = list(_app_advice(store, app)), []
    has_visitors = any(call.source != "python" for call in store.latest_calls(_LATEST_CALLS))
    for name, declared in list(functions.items())[:_MAX_FUNCTIONS]:
        if (usage := evidence.gather(store, name, declared, app.settings)) is None:
            continue
        own = [*reservations.advise(usage), *profiles.advise(usage), *memory.advise(usage)]
        if usage.has_enough_runs:
            own += waste.advise(usage)
        else:
            too_few.append((len(usage.runs), name))
        own = [_with_real_place(item, app.settings) for item in own]
        advice += own if usage.is_for_visitors(has_visitors) else _without_visitor_advice(own)
    advice.sort(key=lambda item: KINDS.index(item.kind))
    return Report(advice, list(_notes(too_few, len(functions))))


def _with_real_place(item: Advice, settings: Settings) -> Advice:
    """Send the reader to the settings if they override the option, since the decorator would be ignored."""
    key = (item.paste or "").partition("=")[0]
    if (source := origins.override_source(settings, item.function or "", key)) is None:
        return item
    return item._replace(
        paste_in=item.paste_in.replace(origins.DECORATOR, origins.place_of_limits(source), 1)
    )


def _without_visitor_advice(advice: list[Advice]) -> list[Advice]:
    return [item._replace(runs_a_day=None) for item in advice if item.kind not in _ABOUT_VISITORS]


def _functions_in_use(store: Store) -> list[str]:
    latest = f"(SELECT function, max(at) AS at FROM slots WHERE width = {DAY_S} GROUP BY 1)"
    rows = sorted(store.table("at, function", latest), key=lambda row: (-row[0], row[1]))
    return [name for at, name in rows if at >= rows[0][0] - _IN_USE_S]


def _notes(too_few: list[tuple[int, str]], functions: int) -> Iterator[str]:
    if not functions:
        yield "There are no calls to base advice on yet."
    if too_few:
        too_few.sort(key=lambda pair: -pair[0])
        named = ", ".join(f"{name} ({count})" for count, name in too_few[:_MAX_NAMED])
        more = f" and {len(too_few) - _MAX_NAMED} more" if len(too_few) > _MAX_NAMED else ""
        yield (
            f"Too few calls to advise on: {named}{more}. Most advice needs {MIN_CALLS} runs since the "
            "function's code or GPU last changed."
        )
    if functions > _MAX_FUNCTIONS:
        yield f"Only {_MAX_FUNCTIONS} of the {functions} functions were looked at."


def _app_advice(store: Store, app: App) -> Iterator[Advice]:
    queue_size = app.queue_size
    if app.functions is None:
        latest = store.latest_handled_calls(_LATEST_CALLS)
        last = next((call for call in latest if call.source != "python" and call.setup is not None), None)
        queue_size = last.queue_size if last is not None and last.duration_scale else None
    if queue_size == 1:
        yield Advice(
            "queue",
            None,
            "Gradio's queue holds one visitor",
            "That is its default on ZeroGPU. While one event waits, every other is turned away before it "
            "reaches a function, and is recorded as queue_full.",
            "demo.queue(max_size=32)",
            "Up to 32 events would wait their turn.",
            paste_in="the app, before launch()",
        )
    if not app.is_durable:
        yield Advice(
            "history",
            None,
            "History is not durable",
            "It is on a disk that each restart of the Space wipes.",
            "GPU_DASH_ARCHIVE_DIR=/data/gpu-dash",
            'Charts, advice and what duration="auto" has learned would outlast restarts.',
            paste_in="the Space's variables, with a Storage Bucket mounted at /data",
        )


def log_soon(history: History, app: Callable[[], App]) -> None:
    """Log what `gpu-dash advise` would say. A new thread does it, after a short wait for old history."""

    def run() -> None:
        try:
            app()  # This also creates each `Learner`, so that it reads history before the first call.
            if history.archiver is not None:
                history.archiver.restored.wait(_RESTORE_WAIT_S)
            for item in retry_if_replaced(lambda: report(history.store(), app())).advice:
                log.warning("gpu_dash advises: %s", item.as_text())
        except Exception:
            log.debug("No advice could be given.", exc_info=True)

    with contextlib.suppress(RuntimeError):  # No thread can be started.
        threading.Thread(target=run, name="gpu-dash-advice", daemon=True).start()
