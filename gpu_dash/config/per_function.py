"""Parses the `functions` setting, which overrides the decorator's limits for individual functions."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Iterator, Mapping

from ..core.records import PRIORITIES
from ..errors import SettingsError
from . import parsers, sources

Overrides = dict[str, dict[str, object]]
"""Maps a function's name to its limits, as in `{"render": {"time_limit": 30}}`."""
Edits = dict[tuple[str, str], object]
"""Maps a function's name and a limit's key to the limit's new value, or to `None` to remove the limit."""

MAX_NAME = 200
_UNSHOWN_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")
"""Unicode's control characters, surrogates, and separators of lines and paragraphs."""
_DIRECTION_CONTROLS = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"


def _parse_priority(value: object) -> str:
    if (word := str(value).strip().lower()) not in PRIORITIES:
        raise ValueError("must be high, normal or low")
    return word


def _parse_duration(value: object) -> object:
    return "auto" if str(value).strip().lower() == "auto" else parsers.finite_seconds(value)


PARSERS: dict[str, Callable[[object], object]] = {
    "time_limit": parsers.seconds,
    "memory_mb": parsers.megabytes,
    "duration": _parse_duration,
    "priority": _parse_priority,
    "in_verdict": parsers.switch,
}


def read(value: object, where: str) -> Overrides:
    """Validate and return the `functions` table. `where` names its source in error messages.

    An environment variable holds the table as text: `{render = {time_limit = 30}}`.
    """
    return merge({}, read_edits(value, where))


def read_edits(value: object, where: str) -> Edits:
    """Validate a table of limits, and return each of them. A limit that is reset has the value `None`."""
    if isinstance(value, str):
        value = sources.parse(f"functions = {value}", where)["functions"]
    if not isinstance(value, Mapping):
        raise SettingsError(
            f"{where} must be a table for each function, as in {{render = {{time_limit = 30}}}}."
        )
    edits: Edits = {}
    for name, raw_key, limit in _flatten(value, ()):
        _check_name(name, where)
        key = sources.normalize_key(raw_key)
        location = f"{raw_key} of {name or 'no function'}, under {where},"
        if not name:
            raise SettingsError(f"{location} is not a function's limit. Put it below [functions.NAME].")
        if key not in PARSERS:
            hint = sources.suggest_name(key, list(PARSERS), "limits")
            raise SettingsError(f"{location} is not a function's limit. {hint}")
        if edits.get((name, key)) is not None:
            raise SettingsError(f"{location} is set twice.")
        try:
            edits[name, key] = None if sources.is_reset(limit) else PARSERS[key](limit)
        except ValueError as error:
            raise SettingsError(f"{location} {error}, not {limit!r}.") from None
    return edits


def merge(overrides: Overrides, edits: Edits) -> Overrides:
    """Return a copy of `overrides` with the edits made."""
    merged: Overrides = {}
    for (name, key), limit in (list_limits(overrides) | edits).items():
        if limit is not None:
            merged.setdefault(name, {})[key] = limit
    return merged


def list_limits(overrides: Overrides) -> Edits:
    return {(name, key): limit for name, limits in overrides.items() for key, limit in limits.items()}


def differences(old: Overrides, new: Overrides) -> Edits:
    """Return the edits that turn `old` into `new`."""
    before, after = list_limits(old), list_limits(new)
    return {limit: after.get(limit) for limit in before | after if before.get(limit) != after.get(limit)}


def _check_name(name: str, where: str) -> None:
    """Raise SettingsError if a function's name could not be shown on a page, or pasted from it."""
    if len(name) > MAX_NAME:
        raise SettingsError(f"A function's name under {where} is longer than {MAX_NAME} characters.")
    for letter in "" if name.isprintable() else name:
        if unicodedata.category(letter) in _UNSHOWN_CATEGORIES or letter in _DIRECTION_CONTROLS:
            raise SettingsError(
                f"The name {name!r}, under {where}, has a character that cannot be shown: {letter!a}."
            )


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


def matching_name(overrides: Overrides, name: str) -> str:
    """Return the name under which a function has its limits. If none matches exactly, case is ignored."""
    if (name := name.strip()) in overrides:
        return name
    return next((key for key in overrides if key.lower() == name.lower()), name)


def overrides_for(overrides: Overrides, name: str) -> dict[str, object]:
    return overrides.get(matching_name(overrides, name), {})
