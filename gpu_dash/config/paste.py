"""Writes the settings that were changed while the app ran as lines that keep them after a restart."""

from __future__ import annotations

import contextlib
import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from ..core.text import clip
from ..errors import SettingsError
from . import per_function, settings_file, sources
from .per_function import Edits
from .settings import Settings, field_names, parse_value
from .sources import CHANGED, FILE_NAME, RawValue

_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")


class PasteLines(NamedTuple):
    """Three ways to keep the changes. Any one of them is enough."""

    file: str
    """The lines to add at the end of `gpu_dash.toml`."""
    file_note: str
    """What to know about those lines, as sentences. It may be empty."""
    shell: str
    variables: list[tuple[str, str]]
    """The name and value of each variable, as a Space's settings form takes them."""


def lines_for(settings: Settings) -> PasteLines | None:
    """Return the lines for these settings' changes, or `None` if there was no change.

    Only live settings can have changed, and no secret is live.
    """
    changed = {name: getattr(settings, name) for name in field_names() if settings._sources[name] == CHANGED}
    if not changed:
        return None
    variables = [(_variable(settings, name), _variable_value(value)) for name, value in changed.items()]
    shell = "".join(f"export {variable}={shlex.quote(value)}\n" for variable, value in variables)
    file, notes = _file_lines(settings, changed)
    notes += _notes_on_what_wins(settings, changed)
    return PasteLines(file, clip(" ".join(notes)), shell, variables)


def as_text(value: object) -> str:
    """Return a value as text that reads back as the same value. `None` gives ""."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple):
        return ", ".join(value)
    if isinstance(value, float) and math.isfinite(value):
        return format(Decimal(repr(value)), "f")  # The parsers take no exponent.
    return "" if value is None else str(value)


def _variable(settings: Settings, name: str) -> str:
    """Return the name of a setting's variable, spelled as it is already, if it is set."""
    source = settings._sources_at_start[name]
    return source if sources.is_variable(source) else sources.PREFIX + name.upper()


def _variable_value(value: object) -> str:
    # An empty variable counts as unset, which would let a value in the file apply again.
    return _toml(value) if isinstance(value, dict) else as_text(value) or sources.DEFAULT


def _notes_on_what_wins(settings: Settings, changed: Mapping[str, object]) -> Iterator[str]:
    for name in changed:
        source = settings._sources_at_start[name]
        if sources.is_variable(source):
            yield f"The variable {source} wins over the file, so remove it, or change it instead."
        elif source == sources.ARGUMENT:
            yield f"The app's code passes {name} as an argument, which wins over the file and any variable."


def _file_lines(settings: Settings, changed: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Return the lines for the file as it is on disk now, and notes about them.

    Plain lines are used if the file would then give the right values, and otherwise a `[[changes]]` block.
    """
    path = settings._file if settings._file and settings._file.exists() else settings_file.find()
    values = {name: value for name, value in changed.items() if name != "functions"}
    try:
        text = "" if path is None else settings_file.read_text(path)
        before = _values_in(text, path)
    except SettingsError as error:
        return "\n" + _block(values, _changed_limits(settings, {})), [f"Repair the file first: {error}"]
    limits = _changed_limits(settings, before["functions"])
    wanted = before | values | {"functions": per_function.merge(before["functions"], limits)}
    # The new line keeps the lines apart from a last line that has no line ending.
    start = "\n" if text and not text.endswith("\n") else ""
    with contextlib.suppress(SettingsError):
        if _values_in(text + (plain := start + _plain(values, limits)), path) == wanted:
            return plain, []
    return start + _block(values, limits), ["A [[changes]] block overrides the lines above it."]


def _values_in(text: str, path: Path | None) -> dict[str, Any]:
    """Return the value that a file with this text gives to each setting."""
    found = settings_file.read_values(text, path or Path(FILE_NAME), field_names())
    return {name: parse_value(name, found.get(name, RawValue(None, "", ""))) for name in field_names()}


def _changed_limits(settings: Settings, in_file: per_function.Overrides) -> Edits:
    """Return the functions' limits that the file needs."""
    source = settings._sources_at_start["functions"]
    in_force = per_function.list_limits(settings.functions)
    limits = {limit: in_force.get(limit) for limit, at in settings._limit_sources.items() if at == CHANGED}
    if limits and (source == sources.ARGUMENT or sources.is_variable(source)):
        # That source replaces the file's whole table. Once it is removed, the file needs its limits too.
        return per_function.differences(in_file, settings.functions) | limits
    return limits


def _plain(values: Mapping[str, object], limits: Edits) -> str:
    lines = [f"{name} = {_toml(value)}" for name, value in values.items()]
    for function in dict.fromkeys(function for function, _ in limits):
        lines.append(f"[functions.{_toml_key(function)}]")
        lines += [f"{key} = {_toml(value)}" for (owner, key), value in limits.items() if owner == function]
    return "\n".join(lines) + "\n"


def _block(values: Mapping[str, object], limits: Edits) -> str:
    dotted = {f"functions.{_toml_key(function)}.{key}": value for (function, key), value in limits.items()}
    return "[[changes]]\n" + _plain({**values, **dotted}, {})


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml_key(key)} = {_toml(own)}" for key, own in value.items()) + "}"
    if isinstance(value, tuple):
        return json.dumps(value)
    if value is None or isinstance(value, str):
        return json.dumps(value or sources.DEFAULT, ensure_ascii=False)
    return as_text(value)


def _toml_key(key: str) -> str:
    return key if _BARE_KEY.fullmatch(key) else _toml(key)
