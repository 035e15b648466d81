"""Finds the values in force under which every call of a function, or of a tier of visitors, fails."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..compat import spaces_internals
from ..config.options import Options
from ..config.origins import Origins
from ..core import quota
from ..core.records import CallRecord
from ..devices import cuda
from ..devices.base import Reading
from ..insights.advice.items import TIER_NAMES
from .engine import Engine

_CALLS_READ = 1000
_TINY_TIME_LIMIT_S = 0.1
_TINY_MEMORY_MB = 16
"""With no successful call to judge by, a limit below these is taken for a mistake, such as a missing unit."""


def lockout_warnings(engine: Engine) -> list[str]:
    """Return a sentence or two for each value in force that refuses or stops every call."""
    settings, readings = engine.settings, engine.readings()
    successes = [r for r in engine.history.recent(_CALLS_READ) if r.outcome == "ok" and not r.fallback_reason]
    warnings = [] if settings.disable or engine.on_zerogpu else list(_device_warnings(engine))
    for name, given in sorted(engine.registry.options.copy().items()):
        options, own = given.with_overrides(settings, name), [r for r in successes if r.function == name]
        if engine.on_zerogpu:
            warnings += _reservation_warnings(engine, name, options, Origins(name, given, settings), own)
        if not settings.disable:
            if options.time_limit is not None or not callable(options.duration):
                warnings += _time_warnings(name, options.limit_s(settings, options.fixed_s), own)
            if (limit_mb := options.limit_mb(settings)) is not None:
                warnings += _memory_warnings(name, limit_mb, own)
                warnings += _room_warnings(engine, name, options, readings)
    return warnings


def _device_warnings(engine: Engine) -> Iterator[str]:
    settings, gpus = engine.settings, engine.gpus
    index, budget_mb = settings.device_id or 0, settings._budget_mb()
    if gpus and index >= len(gpus):
        yield f"device_id is {index}, but there is no such GPU, so every call that uses it fails."
    elif gpus and budget_mb and (loaded_mb := cuda.allocated_mb(cuda.index_of(gpus[index]))) >= budget_mb:
        yield (
            f"max_memory_gb is {settings.max_memory_gb:g}, but the app already holds "
            f"{loaded_mb / 1024:.1f} GB, so every call that needs more GPU memory is stopped."
        )


def _reservation_warnings(
    engine: Engine, name: str, options: Options, origins: Origins, successes: Sequence[CallRecord]
) -> Iterator[str]:
    is_learned = options.duration == "auto" and not engine.settings.disable
    size = options.size or spaces_internals.default_size()
    requested_s = spaces_internals.requested_seconds(options.reservation_s(options.fixed_s), size)
    if requested_s is None or callable(options.duration):
        return
    if is_learned and successes:  # The latest call shows what the function asks for now.
        requested_s = min(requested_s, successes[0].requested_s or requested_s)
    cost_s = requested_s * quota.price(size)
    if locked := [tier for tier, daily_s in quota.TIERS.items() if cost_s > daily_s]:
        tiers = [f"{TIER_NAMES[tier]} ({quota.TIERS[tier]:,} s)" for tier in locked]
        listed = " and ".join(filter(None, (", ".join(tiers[:-1]), tiers[-1])))
        until = " until it has learned its run time" if is_learned else ""
        yield (
            f"{name} reserves {cost_s:,} s of quota for each call{until}. That is more than the daily "
            f"quota of {listed} visitors, so they are always refused. "
            f"{_reservation_cause(options, origins, size)}"
        )
    elif not is_learned and (fastest_s := _fastest_s(successes)) is not None and fastest_s > requested_s:
        yield (
            f"{name} reserves {requested_s:,} s, but its fastest recent call took {fastest_s:.3g} s, so "
            "ZeroGPU is likely to stop every call."
        )


def _reservation_cause(options: Options, origins: Origins, size: str | None) -> str:
    if options.fixed_s is not None:
        cause = f"duration ({origins.source('duration')})"
    elif options.reservation_s(None) is not None:
        cause = f"time_limit ({origins.time_source()}), as it has no fixed duration"
    else:
        cause = "ZeroGPU's default duration"
    doubled = f", and a GPU of size {size} costs double" if quota.price(size) > 1 else ""
    return f"The reservation comes from {cause}{doubled}."


def _fastest_s(successes: Sequence[CallRecord]) -> float | None:
    return min((record.run_s for record in successes if record.run_s is not None), default=None)


def _time_warnings(name: str, limit_s: float, successes: Sequence[CallRecord]) -> Iterator[str]:
    fastest_s = _fastest_s(successes)
    if limit_s < (_TINY_TIME_LIMIT_S if fastest_s is None else fastest_s):
        evidence = "" if fastest_s is None else f", and its fastest recent call took {fastest_s:.3g} s"
        yield f"{name} has a time limit of {limit_s:g} s{evidence}. It is likely to stop every call."


def _memory_warnings(name: str, limit_mb: float, successes: Sequence[CallRecord]) -> Iterator[str]:
    peaks = (r.peak_memory_mb for r in successes if r.peak_memory_mb is not None and not r.memory_shared)
    least_mb = min(peaks, default=None)
    if limit_mb < (_TINY_MEMORY_MB if least_mb is None else least_mb):
        evidence = "" if least_mb is None else f", and its smallest recent call used {least_mb:,.0f} MB"
        yield f"{name} has a memory limit of {limit_mb:g} MB{evidence}. It is likely to stop every call."


def _room_warnings(engine: Engine, name: str, options: Options, readings: Sequence[Reading]) -> Iterator[str]:
    """Yield a warning if the queue can never admit the function, because it reserves too much memory."""
    if engine.on_zerogpu:
        return
    *gpus, ram = readings
    index = options.device if isinstance(options.device, int) else engine.settings.device_id or 0
    devices = [ram] if not gpus else gpus if options.device == "auto" else gpus[index : index + 1]
    if not devices or any(device.total_mb is None for device in devices):
        return
    largest = max(devices, key=lambda device: device.total_mb or 0)
    room_mb, holder = largest.total_mb or 0, f"{largest.name} has"
    if gpus and options.device == "auto" and (budget_mb := engine.settings._budget_mb() or room_mb) < room_mb:
        room_mb, holder = budget_mb, "max_memory_gb allows"
    if (limit_mb := options.limit_mb(engine.settings) or 0) > room_mb:
        yield f"{name} reserves {limit_mb:,.0f} MB, but {holder} {room_mb:,.0f} MB, so every call is refused."
