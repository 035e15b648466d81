"""The maintainers' panel of settings: each value, where it comes from, and a way to change it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from html import escape

from ...config import per_function
from ...config.settings import CHANGED, Settings
from ...config.sources import FILE_NAME, PREFIX
from ...errors import SettingsError
from ...runtime import live_settings
from ...runtime.engine import Engine
from .. import markup

_MAX_FUNCTIONS = 50


def change(engine: Engine, asked: object) -> str | None:
    """Apply the settings that a maintainer's page sent. Return None, or the reason why nothing was changed.

    Per-function limits are merged into the current limits. If they replaced them, a stale page could undo
    someone else's change.
    """
    try:
        if not isinstance(asked, dict) or not isinstance(limits := asked.get("functions", {}), dict):
            raise SettingsError("A change is an object of settings.")
        if "functions" in asked:
            merged = dict(engine.settings.functions)
            for name, own in limits.items():
                if not isinstance(own, dict):
                    raise SettingsError(f"The limits of {name} must be an object.")
                own = per_function.overrides_for(merged, name) | own
                merged = {key: kept for key, kept in merged.items() if key.lower() != name.lower()} | {
                    name: own
                }
            asked = asked | {"functions": merged}
        live_settings.apply(engine, asked)
    except SettingsError as error:
        return str(error)
    return None


def panels(engine: Engine) -> dict[str, str]:
    return markup.panels(
        {"settings": lambda: _form(engine), "permanent": lambda: _permanent(engine.settings)}
    )


def _form(engine: Engine) -> str:
    settings = engine.settings
    fields = sorted(dataclasses.fields(settings), key=lambda field: not field.metadata["live"])
    rows = [_row(settings, field.name, not field.repr) for field in fields if field.name != "functions"]
    half, head = (len(rows) + 1) // 2, ["Setting", "Value", "From"]
    tables = "".join(
        f'<div class="gd-scroll">{markup.table(head, part)}</div>' for part in (rows[:half], rows[half:])
    )
    return f'<div class="gd-halves">{tables}</div>{_functions(engine)}'


def _row(settings: Settings, name: str, is_secret: bool) -> str:
    value = getattr(settings, name)
    if settings._is_live(name):
        cell = _input(name, _text(value), "unset", f'data-setting="{name}"')
    else:
        shown = "unset" if value is None else "set" if is_secret else escape(_text(value))
        cell = f'<span class="gd-fixed" title="{shown}: read only at the start">{shown}</span>'
    return markup.row(name, [markup.name(name), cell, f"<small>{escape(settings._sources[name])}</small>"])


def _input(label: str, value: str, hint: str, data: str) -> str:
    named = f'aria-label="{escape(label)}" {data}'
    return f'<input {named} value="{escape(value)}" placeholder="{hint}" autocomplete="off">'


def _functions(engine: Engine) -> str:
    settings, rows = engine.settings, []
    for name in sorted(engine.registry.specs.copy())[:_MAX_FUNCTIONS]:
        own, data = per_function.overrides_for(settings.functions, name), f'data-function="{escape(name)}"'
        cells = [
            _input(f"{key} of {name}", _text(own.get(key)), "as decorated", f'{data} data-setting="{key}"')
            for key in per_function.PARSERS
        ]
        source = escape(settings._sources["functions"]) if own else "the decorator"
        rows.append(markup.row(name, [markup.name(name), *cells, f"<small>{source}</small>"]))
    table = markup.table(["Function", *per_function.PARSERS, "From"], rows)
    return f'<div class="gd-scroll">{table}</div>' if rows else ""


def _permanent(settings: Settings) -> str:
    """Return the panel with the lines to paste, so that the changes survive a restart."""
    changed = [name for name, source in settings._sources.items() if source == CHANGED]
    if not changed:
        return ""
    file, variables = (
        escape("\n".join(file_lines(settings, changed))),
        escape("\n".join(variable_lines(settings, changed))),
    )
    return (
        '<p class="gd-note">Changes last until this process ends. To keep them, use either of these. '
        'A variable wins over the file.</p><div class="gd-halves">'
        f"<div><small>In {FILE_NAME}</small><pre>{file}</pre></div>"
        f"<div><small>As variables</small><pre>{variables}</pre></div></div>"
    )


def file_lines(settings: Settings, names: list[str]) -> Iterator[str]:
    for name in names:
        if name != "functions":
            value = getattr(settings, name)
            yield f"# Remove {name}." if value is None else f"{name} = {_toml(value)}"
    if "functions" in names:
        yield "" if settings.functions else "# Remove each [functions.NAME]."
        for function, limits in settings.functions.items():
            yield f"[functions.{_toml(function)}]"
            yield from (f"{key} = {_toml(value)}" for key, value in limits.items())


def variable_lines(settings: Settings, names: list[str]) -> Iterator[str]:
    for name in names:
        value, variable = getattr(settings, name), PREFIX + name.upper()
        yield f"# Remove {variable}." if value is None else f"{variable}={_text(value)}"


def _text(value: object) -> str:
    return "" if value is None else _toml(value) if isinstance(value, bool | float | dict) else str(value)


def _toml(value: object) -> str:
    if isinstance(value, dict):
        pairs = (
            f"{key if key in per_function.PARSERS else _toml(key)} = {_toml(own)}"
            for key, own in value.items()
        )
        return f"{{{', '.join(pairs)}}}"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
