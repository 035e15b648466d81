"""Finds the reservations that ZeroGPU refuses, and the calls that ask for a GPU more often than they need."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from .....config import per_function, settings_file
from .....config.options import Options
from .....config.settings import field_names
from .....config.sources import FILE_NAME
from .....core import quota
from .....core.clock import DAY_S
from .....errors import SettingsError
from .....insights.advice.items import TIER_NAMES
from ... import Finding, Level
from ..project import Project
from ..tracing.records import GpuCall, Trace
from ..tracing.values import NONE, Constant, Function, GpuFunction, Value, alternatives, constant, unwrap
from .wording import failure, finding

DURATION_FACTOR = 1.5
"""The `spaces` client multiplies `duration` by this on ZeroGPU's current GPU, unless the size is xlarge."""


def check(trace: Trace, project: Project) -> Iterator[Finding]:
    overrides, by_function = _overrides(project.folder), defaultdict[GpuFunction, list[GpuCall]](list)
    for call in trace.gpu_calls:
        if call.place.handler:  # A call at start, such as an ahead-of-time compile, uses no visitor's quota.
            by_function[call.function].append(call)
            yield from _in_a_loop(call)
        yield from _duration_signature(call)
    for function, calls in by_function.items():
        values = {each for call in calls for each in alternatives(call.duration or NONE)}
        durations = [_duration_s(function, value, overrides) for value in values]
        if None not in durations and function.options.rest is None:
            shortest_s = min(duration or 0 for duration in durations)
            yield from _lockout(function, shortest_s) if any(durations) else [_empty(function)]


def _overrides(folder: Path) -> per_function.Overrides:
    """Return the settings file's limits for single functions. Another check reports the file's errors."""
    with contextlib.suppress(SettingsError, KeyError):
        path = folder / FILE_NAME
        raw = settings_file.read_values(settings_file.read_text(path), path, field_names())["functions"]
        return per_function.read(raw.value, raw.where)
    return {}


def _duration_s(function: GpuFunction, given: Value, overrides: per_function.Overrides) -> int | None:
    """Return the whole seconds that the `spaces` client is given, or None if they are unknown."""
    limit = function.options.get(None, "time_limit") or NONE
    if not isinstance(given, Constant) or not isinstance(limit, Constant):
        return None
    if function.is_ours:
        chosen = {"duration": given.value, "time_limit": limit.value}
        return _our_duration_s(chosen | per_function.overrides_for(overrides, _label(function)))
    if isinstance(given.value, int | float):
        return int(given.value % DAY_S)  # The client drops whole days, and fractions of a second.
    return quota.PLATFORM_DURATION_S if given.value in (None, "large", "xlarge") else None


def _our_duration_s(chosen: dict[str, object]) -> int | None:
    defaults = dict.fromkeys(Options.__dataclass_fields__) | {"priority": "normal", "in_verdict": True}
    try:
        checked = Options.validated(**defaults | chosen)
    except SettingsError:
        return None
    return checked.reservation_s(checked.fixed_s) or quota.PLATFORM_DURATION_S


def _label(function: GpuFunction) -> str:
    """Return the function's name in the settings file."""
    target = unwrap(function)[0]
    prefix = f"{target.cls.node.name}." if isinstance(target, Function) and target.cls else ""
    return str(constant(function.options.get(None, "name")) or prefix + function.name)


def _empty(function: GpuFunction) -> Finding:
    text = f"spaces.GPU rounds the duration down, so {function.name} reserves 0 s and may be killed at once."
    cure = "Set duration to the seconds that a call takes, plus a cold start."
    return finding("warning", "empty-reservation", function, text, cure)


def _lockout(function: GpuFunction, duration_s: int) -> Iterator[Finding]:
    size = constant(function.options.get(None, "size") or function.options.get(0))
    scale = (1 if size == "xlarge" else DURATION_FACTOR) * quota.price(size)
    cost_s = round(duration_s * scale)
    if tiers := [f"{TIER_NAMES[tier]} ({s:,} s)" for tier, s in quota.TIERS.items() if cost_s > s]:
        listed = " and ".join(filter(None, (", ".join(tiers[:-1]), tiers[-1])))
        text = (
            f"{function.name} reserves {cost_s:,} s of quota for each call ({scale:g} times a duration of "
            f"{duration_s:,} s). That is more than the daily quota of {listed} visitors, so they are always "
            "refused."
        )
        cure = _shorten(function, int(min(quota.TIERS.values()) / scale))
        level: Level = "problem" if len(tiers) == len(quota.TIERS) else "warning"
        yield finding(level, "tier-lockout", function, text, cure)


def _shorten(function: GpuFunction, longest_s: int) -> str:
    given = function.options.keywords
    if "time_limit" in given and constant(given.get("duration", NONE), 0) in (None, "auto"):
        return (
            f"With no fixed duration, the time limit plus {quota.COLD_START_S} s is used. Lower time_limit "
            f"to {longest_s - quota.COLD_START_S} or less, or set a duration of {longest_s} or less."
        )
    return f"Set duration to {longest_s} or less, or to a function that gives short jobs a short duration."


def _in_a_loop(call: GpuCall) -> Iterator[Finding]:
    if loop := next((loop.place for loop in reversed(call.place.loops) if loop.repeats), None):
        text = (
            f"{call.function.name} is called in the loop at {loop.file}:{loop.line}. Each turn queues for a "
            "GPU again and needs a whole reservation of quota, so the job is slow and can be refused halfway."
        )
        cure = "Put the loop inside one decorated function."
        yield finding("warning", "gpu-call-in-loop", call.place, text, cure)


def _duration_signature(call: GpuCall) -> Iterator[Finding]:
    estimate, bound = unwrap(call.function.options.get(0, "duration") or NONE)
    if not isinstance(estimate, Function) or estimate.node.args.vararg:
        return
    given, taken = len(call.arguments.positional), len(estimate.parameters) - bound
    if given > taken:
        text = (
            f"{call.function.name} is called with {given} arguments, and its duration function gets them "
            f"all but takes {taken}. So each call fails with a TypeError."
        )
        cure = "Give it the same parameters, or end them with *args, **kwargs."
        yield failure("duration-arguments", call.at_decorator, text, cure)
