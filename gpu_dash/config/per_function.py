"""The setting `functions`: limits for single functions, in place of their decorators'."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping

from ..core.records import PRIORITIES
from ..errors import SettingsError
from . import parsers, sources

Overrides = dict[str, dict[str, object]]


def _priority(value: object) -> str:
    if (word := str(value).strip().lower()) not in PRIORITIES:
        raise ValueError("must be high, normal or low")
    return word


def _duration(value: object) -> object:
    if str(value).strip().lower() == "auto":
        return "auto"
    if (seconds := parsers.seconds(value)) == math.inf:
        raise ValueError("must be finite")
    return seconds


READERS: dict[str, Callable[[object], object]] = {
    "time_limit": parsers.seconds,
    "memory_mb": parsers.megabytes,
    "duration": _duration,
    "priority": _priority,
}


def read(value: object, where: str) -> Overrides:
    """A variable holds the table as text: `{render = {time_limit = 30}}`."""
    if isinstance(value, str):
        value = sources.parse(f"functions = {value}", where)["functions"]
    if not isinstance(value, Mapping):
        raise SettingsError(
            f"{where} must be a table for each function, as in {{render = {{time_limit = 30}}}}."
        )
    overrides: Overrides = {}
    for name, written, limit in _leaves(value, ()):
        key, place = sources.key_of(written), f"{written} of {name or 'no function'}, under {where},"
        if key not in READERS or not name:
            hint = sources.nearest(key, list(READERS), "limits") if name else "Put it below [functions.NAME]."
            raise SettingsError(f"{place} is not a function's limit. {hint}")
        if key in overrides.get(name, ()):
            raise SettingsError(f"{place} is set twice.")
        if not sources.is_empty(limit):
            try:
                overrides.setdefault(name, {})[key] = READERS[key](limit)
            except ValueError as error:
                raise SettingsError(f"{place} {error}, not {limit!r}.") from None
    return overrides


def _leaves(table: Mapping[object, object], path: tuple[str, ...]) -> Iterator[tuple[str, str, object]]:
    """TOML reads the dot in `[functions.Model.run]` as one more table."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, (*path, str(key).strip()))
        else:
            yield ".".join(path), str(key), value


def overrides_for(overrides: Overrides, name: str) -> dict[str, object]:
    alike = (limits for written, limits in overrides.items() if written.lower() == name.lower())
    return overrides.get(name) or next(alike, {})
