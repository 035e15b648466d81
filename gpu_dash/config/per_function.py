"""Parses the `functions` setting, which overrides the decorator's limits for individual functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping

from ..core.records import PRIORITIES
from ..errors import SettingsError
from . import parsers, sources

Overrides = dict[str, dict[str, object]]
"""Maps a function's name to its limits, as in `{"render": {"time_limit": 30}}`."""


def _parse_priority(value: object) -> str:
    if (word := str(value).strip().lower()) not in PRIORITIES:
        raise ValueError("must be high, normal or low")
    return word


def _parse_duration(value: object) -> object:
    if str(value).strip().lower() == "auto":
        return "auto"
    if (seconds := parsers.seconds(value)) == math.inf:
        raise ValueError("must be finite")
    return seconds


PARSERS: dict[str, Callable[[object], object]] = {
    "time_limit": parsers.seconds,
    "memory_mb": parsers.megabytes,
    "duration": _parse_duration,
    "priority": _parse_priority,
}


def read(value: object, where: str) -> Overrides:
    """Validate and return the `functions` table. `where` names its source in error messages.

    An environment variable holds the table as text: `{render = {time_limit = 30}}`.
    """
    if isinstance(value, str):
        value = sources.parse(f"functions = {value}", where)["functions"]
    if not isinstance(value, Mapping):
        raise SettingsError(
            f"{where} must be a table for each function, as in {{render = {{time_limit = 30}}}}."
        )
    overrides: Overrides = {}
    for name, raw_key, limit in _flatten(value, ()):
        key, location = (
            sources.normalize_key(raw_key),
            f"{raw_key} of {name or 'no function'}, under {where},",
        )
        if key not in PARSERS or not name:
            hint = (
                sources.suggest_name(key, list(PARSERS), "limits")
                if name
                else "Put it below [functions.NAME]."
            )
            raise SettingsError(f"{location} is not a function's limit. {hint}")
        if key in overrides.get(name, ()):
            raise SettingsError(f"{location} is set twice.")
        if not sources.is_empty(limit):
            try:
                overrides.setdefault(name, {})[key] = PARSERS[key](limit)
            except ValueError as error:
                raise SettingsError(f"{location} {error}, not {limit!r}.") from None
    return overrides


def _flatten(table: Mapping[object, object], path: tuple[str, ...]) -> Iterator[tuple[str, str, object]]:
    """Yield the function name, key and value of every entry in the nested tables.

    TOML reads `[functions.Model.run]` as nested tables. Their keys are joined with dots, to restore the
    function name `Model.run`.
    """
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, (*path, str(key).strip()))
        else:
            yield ".".join(path), str(key), value


def overrides_for(overrides: Overrides, name: str) -> dict[str, object]:
    """Return one function's overrides. If no name matches exactly, match names case-insensitively."""
    ignoring_case = (limits for key, limits in overrides.items() if key.lower() == name.lower())
    return overrides.get(name) or next(ignoring_case, {})
