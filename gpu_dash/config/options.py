"""Validates the decorator's options once, at decoration, and computes each call's limits from them."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal, TypeVar

from ..core.quota import COLD_START_S
from ..core.records import PRIORITIES, Priority
from ..errors import SettingsError
from . import parsers, per_function
from .settings import Settings

T = TypeVar("T")

Seconds = float | timedelta
Duration = Seconds | Callable[..., Seconds | None] | Literal["auto"]

_MAX_DURATION_S = 86_399
"""The longest `duration`. `spaces` reads `timedelta.seconds`, which wraps around to 0 at one day."""


def read(option: str, value: object, parse: Callable[[Any], T]) -> T:
    """Return the parsed value of an option. A bad value raises a SettingsError that names the option."""
    try:
        return parse(value)
    except ValueError as error:
        raise SettingsError(f"{option} {error}, not {value!r}.") from None


def priority(value: object) -> Priority:
    for known in PRIORITIES:
        if value == known:
            return known
    raise ValueError('must be "high", "normal" or "low"')


def duration(value: object) -> int:
    """Parse a duration into whole seconds.

    It is rounded up, because `spaces` rounds down and would ask for 0 s instead of 0.5 s.
    """
    return min(math.ceil(parsers.finite_seconds(value)), _MAX_DURATION_S)


def _parse_duration_option(value: object) -> object:
    if callable(value) or (isinstance(value, str) and value == "auto"):
        return value
    try:
        return duration(value)
    except ValueError as error:
        raise ValueError(f'{error}, or a function, or "auto"') from None


def _parse_size(value: object) -> str:
    if value not in ("large", "xlarge"):
        raise ValueError('must be "large" or "xlarge"')
    return str(value)


def _parse_device(value: object) -> object:
    if (isinstance(value, str) and value == "auto") or (type(value) is int and value >= 0):
        return value
    raise ValueError('must be the index of a GPU, such as 0, or "auto"')


def _parse_name(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("must be some text")
    return value


def _parse_function(value: object) -> Callable[..., Any]:
    if not callable(value):
        raise ValueError("must be a function of the same arguments")
    return value


def _parse_check(value: object) -> Callable[..., Any]:
    """Validate the `check` option, which must be a plain function.

    Calling an async function or a generator function runs none of its code, so the check would accept every
    input.
    """
    kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(is_kind(value) for is_kind in kinds):
        raise ValueError("must be a plain function, with no async or yield")
    return _parse_function(value)


def _parse_flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("must be True or False")
    return value


def _no_duration() -> None:
    """Stand in for the callable that an app gave as `duration`."""


def check_ceiling(option: str, memory_mb: float | None, priority: Priority, settings: Settings) -> None:
    """Raise SettingsError if `memory_mb` is above this priority's ceiling, such as `low_memory_mb`."""
    ceiling = settings._memory_ceiling(priority)
    if memory_mb is not None and ceiling is not None and memory_mb > ceiling and not settings.disable:
        raise SettingsError(
            f"{option}={memory_mb:g} is above the {ceiling:g} MB ceiling of {priority} priority. "
            f"Ask for less, use a higher priority, or raise {priority}_memory_mb in the settings."
        )


@dataclass(frozen=True)
class Options:
    """The validated options of one decorated function. `None` means that an option was not given."""

    priority: Priority
    time_limit: float | None = None
    memory_mb: float | None = None
    duration: int | Callable[..., Seconds | None] | Literal["auto"] | None = None
    size: str | None = None
    device: int | Literal["auto"] | None = None
    check: Callable[..., Any] | None = None
    fallback: Callable[..., Any] | None = None
    isolate: bool | None = None
    name: str | None = None
    in_verdict: bool = True

    @classmethod
    def validated(cls, **given: Any) -> Options:
        """Validate the decorator's keyword arguments and return them as Options."""
        parser_by_option: dict[str, Callable[[Any], Any]] = {
            "time_limit": parsers.seconds,
            "memory_mb": parsers.megabytes,
            "duration": _parse_duration_option,
            "size": _parse_size,
            "device": _parse_device,
            "check": _parse_check,
            "fallback": _parse_function,
            "isolate": _parse_flag,
            "name": _parse_name,
        }
        values = {
            key: None if given[key] is None else read(key, given[key], parser_by_option[key])
            for key in parser_by_option
        }
        in_verdict = read("in_verdict", given["in_verdict"], _parse_flag)
        return cls(read("priority", given["priority"], priority), **values, in_verdict=in_verdict)

    def without_callables(self) -> Options:
        """Return a copy that keeps none of the app's functions alive. `duration` stays a callable."""
        duration = _no_duration if callable(self.duration) else self.duration
        return replace(self, check=None, fallback=None, duration=duration)

    @property
    def fixed_s(self) -> int | None:
        """The `duration`, if it is a number."""
        return self.duration if isinstance(self.duration, int) else None

    def with_overrides(self, settings: Settings, name: str) -> Options:
        """Return these options, with the `functions` setting's overrides for the function `name` applied."""
        changes: dict[str, Any] = dict(per_function.overrides_for(settings.functions, name))
        if "duration" in changes:
            changes["duration"] = _parse_duration_option(changes["duration"])
        return replace(self, **changes) if changes else self

    def limit_s(self, settings: Settings, duration_s: int | None) -> float:
        """Return a call's time limit.

        Without a `time_limit` option, it is the priority's time limit or twice `duration_s`, whichever is
        larger.
        """
        if self.time_limit is not None:
            return self.time_limit
        return max(settings._time_limit(self.priority), 2 * (duration_s or 0))

    def limit_mb(self, settings: Settings) -> float | None:
        """Return a call's memory limit: `memory_mb`, or else the priority's ceiling, if there is one."""
        return self.memory_mb or settings._memory_ceiling(self.priority)

    def reservation_s(self, duration_s: int | None) -> int | None:
        """Return the `duration` to ask ZeroGPU for, or `None` to use the platform's default.

        If `time_limit` is given but no duration, the result is the time limit plus the time to start a new
        worker (a cold start).
        """
        if duration_s is None and self.time_limit is not None and self.time_limit < math.inf:
            return duration(self.time_limit + COLD_START_S)
        return duration_s
