"""Reports the settings in force for the Settings page: each value, and where it comes from."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from ..config import paste, per_function, sources
from ..config.options import Options
from ..config.origins import DECORATOR, Origins
from ..core.quota import COLD_START_S, PLATFORM_DURATION_S
from ..core.text import clip
from .engine import Engine

_DISABLED = "disable is on"


class SettingRow(NamedTuple):
    name: str
    value: str
    """The value in force, as text that can be typed back. It is "" for none, and "set" for a secret."""
    source: str
    is_live: bool
    """Whether the value can be changed while the app runs."""


def setting_rows(engine: Engine) -> list[SettingRow]:
    """Return a row for each setting but `functions`. The live settings come first."""
    settings, rows = engine.settings, []
    for field in dataclasses.fields(settings):
        name, value = field.name, getattr(settings, field.name)
        source = settings._sources[name]
        if not field.repr:
            value = value and "set"
        elif name == "max_concurrent":
            value, source = engine.max_concurrent, _DISABLED if settings.disable else source
        elif name == "device_id" and engine.gpus and not engine.on_zerogpu:
            value = value or 0
        if name != "functions":
            rows.append(SettingRow(name, clip(paste.as_text(value)), source, settings._is_live(name)))
    return sorted(rows, key=lambda row: not row.is_live)


def function_rows(engine: Engine) -> dict[str, list[SettingRow]]:
    """Return the limits in force of each decorated function, in the order of `per_function.PARSERS`."""
    declared = sorted(engine.registry.options.copy().items())
    return {name: _limit_rows(engine, name, given) for name, given in declared}


def _limit_rows(engine: Engine, name: str, given: Options) -> list[SettingRow]:
    settings = engine.settings
    options, origins = given.with_overrides(settings, name), Origins(name, given, settings)
    limits: dict[str, tuple[object, str]] = {
        "time_limit": (options.limit_s(settings, options.fixed_s), origins.time_source()),
        "memory_mb": (options.limit_mb(settings), origins.memory_source()),
        "duration": _duration(options, origins, engine.on_zerogpu),
    }
    for key, default in (("priority", "normal"), ("in_verdict", True)):
        value, source = getattr(options, key), origins.source(key) or DECORATOR
        limits[key] = value, sources.DEFAULT if (value, source) == (default, DECORATOR) else source
    if settings.disable:
        limits |= {"time_limit": (math.inf, _DISABLED), "memory_mb": (None, _DISABLED)}
    return [
        SettingRow(key, paste.as_text(limits[key][0]), limits[key][1], True) for key in per_function.PARSERS
    ]


def _duration(options: Options, origins: Origins, on_zerogpu: bool) -> tuple[object, str]:
    """Return the `duration` in force and its source."""
    if callable(options.duration):
        return None, "a function on the decorator computes it for each call"
    if (source := origins.source("duration")) is not None:
        return options.duration, source
    if not on_zerogpu:
        return None, "needed only on ZeroGPU"
    if (seconds := options.reservation_s(None)) is not None:
        return seconds, f"time_limit ({origins.time_source()}) plus {COLD_START_S} s for a cold start"
    return PLATFORM_DURATION_S, "ZeroGPU's default"
