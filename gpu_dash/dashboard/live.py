"""Draws the panels that show the app right now. None of them waits for a disk."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from ..core import clock, environment
from ..core.call import Call
from ..core.profile import Frame, Profile
from ..devices.base import Reading
from ..insights import memory_breakdown
from ..runtime.engine import Engine
from . import formatting
from .formatting import megabytes
from .rendering import render
from .sources import DataSource, StoredHistory

SLOW_WRITE_S = 3
_LOADED, *_CALLS, _OTHERS = formatting.SERIES
_FREE = "#8883"


def verdict(source: DataSource, is_maintainer: bool) -> str:
    if source.engine is None:
        return render("parts/stored.html", source=source)
    now = source.engine.verdict()
    return render("parts/verdict.html", verdict=now, success_at=now.last_success_at or source.last_success_at)


def running(source: DataSource, is_maintainer: bool) -> str:
    """Draw the calls that run or wait, and then each function's visitors in Gradio's queue."""
    engine = _engine_of(source)
    waits_s = collections.defaultdict(list)
    for visitor in engine.queued_visitors():
        waits_s[visitor.function].append(visitor.waited_s)
    return render(
        "parts/running.html",
        calls=sorted(engine.calls_in_progress(), key=lambda call: not call.admitted),
        waits_s=waits_s,
        now=clock.now(),
        line_of=_current_line,
        is_maintainer=is_maintainer,
    )


def _current_line(call: Call) -> Frame | None:
    shared = call.status.profile()
    profile = Profile.from_json(shared) if isinstance(shared, bytes) else shared
    return None if profile is None else profile.last_line


def warnings(source: DataSource, is_maintainer: bool) -> str:
    """Draw what is wrong with the stored history and the webhook. Only maintainers see paths and errors."""
    if isinstance(source, StoredHistory):
        return render("parts/warnings.html", problems=source.problems)
    history = _engine_of(source).history
    local, archiver = history.local, history.archiver
    problems = [local.problem, *([archiver.problem, *archiver.warnings] if archiver else [])]
    if local.set_aside:
        problems.append(f"A damaged store was set aside in {local.path.parent}: {local.set_aside[-1]}.")
    if (waited_s := clock.now() - (history.writing_since or math.inf)) > SLOW_WRITE_S:
        problems.append(f"{local.path} has kept a write waiting for {waited_s:,.0f} s. Calls wait in memory.")
    if not is_maintainer and any(problems):
        problems = ["History has a problem, which maintainers can read here."]
    outbox = _engine_of(source).outbox
    if is_maintainer and outbox and outbox.last_delivery and not outbox.last_delivery.has_arrived:
        problems.append(f"The last alert was not delivered. {outbox.last_delivery.describe()}")
    if history.dropped:
        problems.append(f"{history.dropped:,} calls are missing from the history.")
    if archiver is not None and archiver.left_to_restore:
        problems.append(
            "Older history is being restored, so figures and exports are partial. "
            f"Files to go: {archiver.left_to_restore:,}."
        )
    return render("parts/warnings.html", problems=filter(None, problems))


def storage(source: DataSource, is_maintainer: bool) -> str:
    archiver = _engine_of(source).history.archiver
    return render(
        "parts/storage.html", archiver=archiver, is_space=environment.is_space(), is_maintainer=is_maintainer
    )


PANELS: dict[str, Callable[[DataSource, bool], str]] = {
    "verdict": verdict,
    "warnings": warnings,
    "running": running,
    "storage": storage,
}
"""The panels that do not read a GPU either, by name."""


class Meter(NamedTuple):
    """A bar that shows what uses a device's memory, or the disk."""

    title: str
    facts: list[str]
    parts: list[tuple[str, float, str]]
    """The name, the size in MB and the colour of each part."""
    note: str = ""
    size_mb: float = 0


def devices(source: DataSource) -> str:
    engine = _engine_of(source)
    calls, readings = engine.calls_in_progress(), engine.readings()
    meters = [_meter(engine, reading, calls) for reading in readings]
    if (disk := engine.history.disk_mb) is not None:
        used_mb, total_mb = disk
        parts = [("used", used_mb, _OTHERS), ("free", total_mb - used_mb, _FREE)]
        meters.append(Meter("Disk", [f"{megabytes(total_mb)} in all"], parts))
    return render(
        "parts/devices.html",
        meters=meters,
        engine=engine,
        platform=environment.label(),
        has_fake_gpu=environment.has_fake_gpu(),
        gpus=[reading.name for reading in readings if reading.device != "cpu"],
    )


def _meter(engine: Engine, reading: Reading, calls: list[Call]) -> Meter:
    title = reading.name if reading.device == "cpu" else f"{reading.device} · {reading.name}"
    is_in_use = any(
        call.display_state in ("running", "overdue") and call.spec.device != "cpu" for call in calls
    )
    if engine.on_zerogpu and reading.device != "cpu" and not is_in_use:
        return Meter(title, [], [], "No GPU is held. Figures come from the workers, while calls run.")
    found = memory_breakdown.for_device(reading, calls, engine.on_zerogpu)
    parts = [
        ("loaded", found.loaded, _LOADED),
        *((name, mb, colour) for (name, mb), colour in zip(found.calls, itertools.cycle(_CALLS))),
        ("other processes", found.others, _OTHERS),
        ("free", found.free, _FREE),
    ]
    sensors = ((reading.busy_percent, "% busy"), (reading.celsius, "°C"), (reading.watts, "W"))
    facts = [f"{value:.0f} {unit}" for value, unit in sensors if value is not None]
    facts.append("size unknown" if reading.total_mb is None else f"{megabytes(reading.total_mb)} in all")
    reserved_mb = engine.dispatcher.reserved_mb(reading.device)
    note = f"{megabytes(reserved_mb)} reserved" if reserved_mb else ""
    known = [(name, mb, colour) for name, mb, colour in parts if mb is not None]
    return Meter(title, facts, known, note, reading.total_mb or reserved_mb)


def _engine_of(source: DataSource) -> Engine:
    assert source.engine is not None, "Live panels are drawn only for a running app."
    return source.engine
