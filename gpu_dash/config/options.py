"""The decorator's options: checked once, at decoration, and turned into each call's limits."""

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

_LONGEST_S = 86_399
"""`spaces` reads `timedelta.seconds`, which wraps round to 0 at one day."""


def read(option: str, value: object, reader: Callable[[Any], T]) -> T:
    try:
        return reader(value)
    except ValueError as error:
        raise SettingsError(f"{option} {error}, not {value!r}.") from None


def priority(value: object) -> Priority:
    for known in PRIORITIES:
        if value == known:
            return known
    raise ValueError('must be "high", "normal" or "low"')


def duration(value: object) -> int:
    """Rounded up, as `spaces` rounds down and would ask for 0 s in place of 0.5."""
    seconds = parsers.seconds(value)
    if seconds == math.inf:
        raise ValueError("must be finite")
    return min(math.ceil(seconds), _LONGEST_S)


def _duration_option(value: object) -> object:
    if callable(value) or (isinstance(value, str) and value == "auto"):
        return value
    try:
        return duration(value)
    except ValueError as error:
        raise ValueError(f'{error}, or a function, or "auto"') from None


def _size(value: object) -> str:
    if value not in ("large", "xlarge"):
        raise ValueError('must be "large" or "xlarge"')
    return str(value)


def _device(value: object) -> object:
    if (isinstance(value, str) and value == "auto") or (type(value) is int and value >= 0):
        return value
    raise ValueError('must be the index of a GPU, such as 0, or "auto"')


def _name(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("must be some text")
    return value


def _function(value: object) -> Callable[..., Any]:
    if not callable(value):
        raise ValueError("must be a function of the same arguments")
    return value


def _check(value: object) -> Callable[..., Any]:
    """Calling any other kind would run none of its code, so every input would pass."""
    kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(is_kind(value) for is_kind in kinds):
        raise ValueError("must be a plain function, with no async or yield")
    return _function(value)


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("must be True or False")
    return value


def check_ceiling(option: str, memory_mb: float | None, priority: Priority, settings: Settings) -> None:
    ceiling = settings._memory_ceiling(priority)
    if memory_mb is not None and ceiling is not None and memory_mb > ceiling and not settings.disable:
        raise SettingsError(
            f"{option}={memory_mb:g} is above the {ceiling:g} MB ceiling of {priority} priority. "
            f"Ask for less, use a higher priority, or raise {priority}_memory_mb in the settings."
        )


@dataclass(frozen=True)
class Options:
    priority: Priority
    time_limit: float | None
    memory_mb: float | None
    duration: int | Callable[..., Seconds | None] | Literal["auto"] | None
    size: str | None
    device: int | Literal["auto"] | None
    check: Callable[..., Any] | None
    fallback: Callable[..., Any] | None
    isolate: bool | None
    name: str | None

    @classmethod
    def checked(cls, **given: Any) -> Options:
        readers: dict[str, Callable[[Any], Any]] = {
            "time_limit": parsers.seconds,
            "memory_mb": parsers.megabytes,
            "duration": _duration_option,
            "size": _size,
            "device": _device,
            "check": _check,
            "fallback": _function,
            "isolate": _flag,
            "name": _name,
        }
        values = {key: None if given[key] is None else read(key, given[key], readers[key]) for key in readers}
        return cls(read("priority", given["priority"], priority), **values)

    def under(self, settings: Settings, name: str) -> Options:
        """With what the settings say of this function."""
        changes: dict[str, Any] = dict(per_function.overrides_for(settings.functions, name))
        if "duration" in changes:
            changes["duration"] = _duration_option(changes["duration"])
        return replace(self, **changes) if changes else self

    def limit_s(self, settings: Settings, duration_s: int | None) -> float:
        if self.time_limit is not None:
            return self.time_limit
        return max(settings._time_limit(self.priority), 2 * (duration_s or 0))

    def limit_mb(self, settings: Settings) -> float | None:
        return self.memory_mb or settings._memory_ceiling(self.priority)

    def reservation_s(self, duration_s: int | None) -> int | None:
        """`None` leaves it to the platform."""
        if duration_s is None and self.time_limit is not None and self.time_limit < math.inf:
            return duration(self.time_limit + COLD_START_S)
        return duration_s
