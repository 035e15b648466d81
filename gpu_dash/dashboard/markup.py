"""Builds the Stats tab's HTML. Any text that an app or a visitor could have chosen goes through `escape`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from html import escape
from typing import Any

from ..core.records import Outcome
from . import formatting

log = logging.getLogger("gpu_dash")

_warned: set[str] = set()


def try_drawing(name: str, draw: Callable[[], Any]) -> Any:
    """Return what `draw` returns, or None if it raises, so that one broken part leaves the rest working."""
    try:
        return draw()
    except Exception:
        if name not in _warned:
            _warned.add(name)
            log.exception("The Stats tab could not draw its %s.", name)
        return None


def panels(parts: dict[str, Callable[[], str]]) -> dict[str, str]:
    drawn = {name: try_drawing(name, draw) for name, draw in parts.items()}
    broken = empty("This could not be drawn. The app's log says why.")
    return {name: broken if html is None else html for name, html in drawn.items()}


def empty(text: str) -> str:
    return f'<p class="gd-empty">{text}</p>'


def warning(text: str) -> str:
    return f'<p class="gd-warning">{escape(text)}</p>'


def name(function: str) -> str:
    return f'<span class="gd-name" title="{escape(function)}">{escape(function)}</span>'


def dot(colour: str) -> str:
    return f'<i class="gd-dot" style="background:{colour}"></i>'


def outcome(value: Outcome) -> str:
    return dot(formatting.colour(value)) + escape(formatting.outcome(value))


def moment(at: float) -> str:
    """Return an HTML element that shows this Unix time in the viewer's time zone."""
    return f'<time data-at="{at:.3f}"></time>'


def ago(at: float) -> str:
    return f'<time data-at="{at:.3f}" data-ago></time>'


def bar(fraction: float) -> str:
    return f'<span class="gd-bar"><i style="width:{100 * min(1, fraction):.1f}%"></i></span>'


def tile(title: str, value: str, note: str) -> str:
    return f'<div class="gd-tile"><span>{title}</span><b>{value}</b><small>{note}</small></div>'


def row(key: str, cells: Iterable[str], kind: str = "") -> str:
    """Return a table row. The page uses `key` to find the same row again after a refresh."""
    return f'<tr data-key="{escape(key)}" class="{kind}">{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>'


def table(head: Iterable[str], rows: Iterable[str]) -> str:
    titles = "".join(f"<th>{title}</th>" for title in head)
    return f"<table><thead><tr>{titles}</tr></thead><tbody>{''.join(rows)}</tbody></table>"
