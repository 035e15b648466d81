"""The panel that shows what uses each device's memory, and how full the disk is."""

from __future__ import annotations

import itertools
from html import escape

from ...core.call import Call
from ...devices.base import Reading
from ...insights import memory_breakdown
from ...runtime.engine import Engine
from .. import formatting, markup
from ..formatting import megabytes

_LOADED, *_CALLS, _OTHERS = formatting.SERIES
_FREE = "#8883"

_Part = tuple[str, float | None, str]
"""One part of a usage bar: its name, its size in MB and its colour."""


def panel(engine: Engine, readings: list[Reading], calls: list[Call]) -> str:
    drawn = [_device(engine, reading, calls) for reading in readings]
    if (disk := engine.history.disk_mb) is not None:
        used_mb, total_mb = disk
        parts: list[_Part] = [("used", used_mb, _OTHERS), ("free", total_mb - used_mb, _FREE)]
        drawn.append(_meter("Disk", [f"{megabytes(total_mb)} in all"], parts))
    return "".join(drawn)


def _device(engine: Engine, reading: Reading, calls: list[Call]) -> str:
    title = reading.name if reading.device == "cpu" else f"{reading.device} · {reading.name}"
    running = [
        call for call in calls if call.display_state in ("running", "overdue") and call.spec.device != "cpu"
    ]
    if engine.on_zerogpu and reading.device != "cpu" and not running:
        return _meter(title, [], [], "No GPU is held. Figures come from the workers, while calls run.")
    found = memory_breakdown.for_device(reading, calls, engine.on_zerogpu)
    parts: list[_Part] = [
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
    return _meter(title, facts, parts, note, least_mb=reading.total_mb or reserved_mb)


def _meter(title: str, facts: list[str], parts: list[_Part], note: str = "", least_mb: float = 0) -> str:
    known = [(escape(name), mb, colour) for name, mb, colour in parts if mb is not None]
    total_mb = max(least_mb, sum(mb for _, mb, _ in known)) or 1
    bar = "".join(
        f'<i style="width:{100 * mb / total_mb:.2f}%;background:{colour}" title="{name}"></i>'
        for name, mb, colour in known
    )
    legend = "".join(
        f"<span>{markup.dot(colour)}{name} <b>{megabytes(mb)}</b></span>" for name, mb, colour in known
    )
    return (
        f'<div class="gd-device"><h4>{escape(title)}<small>{" · ".join(facts)}</small></h4>'
        f'<span class="gd-bar">{bar}</span><p>{legend}<span>{note}</span></p></div>'
    )
